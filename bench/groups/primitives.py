"""One kind of communication in a kernel's loop, beside a bare round of flags; and large puts."""

from collections.abc import Callable
from functools import partial

import torch

import tilewire as ct
from bench import bare_flags, comm_kernels, mode, partitions, tensors
from bench.case import Case, Contender, close_to
from bench.comm_kernels import FLOATS_IN_4_KIB
from bench.row import Row

ROUNDS = mode.counted(10_000)
PUT_BYTES, PUT_TILE = 128 << 20, 4096

# From the world and every PE's tile: the kernel, its arrays, its result and what that should be.
Loop = tuple[ct.kernel, tuple[object, ...], torch.Tensor, torch.Tensor]
MakeLoop = Callable[[ct.comm.World, torch.Tensor], Loop]


def symmetric(world: ct.comm.World, length: int) -> torch.Tensor:
    return torch.from_dlpack(world.zeros(length, ct.float32))


def tiles_of(pes: int) -> torch.Tensor:
    """Integers so small that their sums stay exact through all the rounds."""
    return torch.randint(-16, 16, (pes, FLOATS_IN_4_KIB), device=mode.DEVICE).float()


def barriers(world: ct.comm.World, tiles: torch.Tensor) -> Loop:
    out = torch.empty_like(tiles[0])
    arrays = tiles[world.my_pe], symmetric(world, FLOATS_IN_4_KIB), out
    return comm_kernels.barriers, arrays, out, tiles[world.my_pe - 1]


def signalled_puts(world: ct.comm.World, tiles: torch.Tensor) -> Loop:
    inbox = symmetric(world, FLOATS_IN_4_KIB)
    arrays = tiles[world.my_pe], inbox, world.zeros(1, ct.int32)
    return comm_kernels.signalled_puts, arrays, inbox, tiles[world.my_pe - 1] + ROUNDS


def all_reduces(world: ct.comm.World, tiles: torch.Tensor) -> Loop:
    mine, out = tiles[world.my_pe], torch.empty_like(tiles[0])
    return comm_kernels.all_reduces, (mine, out), out, mine + ROUNDS * tiles.mean(0)


def latency(make_loop: MakeLoop, pes: int, most_rounds: float) -> Row:
    """It should take no longer than `most_rounds` bare rounds."""
    tiles = tiles_of(pes)
    flags = torch.zeros((pes, bare_flags.PITCH), dtype=torch.int32, device=mode.DEVICE)

    def make_case(world: ct.comm.World) -> Case:
        kernel, arrays, result, expected = make_loop(world, tiles)

        def ours() -> torch.Tensor:
            ct.launch(world.stream, (1,), kernel, (*arrays, ROUNDS))
            return result

        peers = []
        if not mode.REHEARSAL:
            bare = bare_flags.launcher(world.stream, flags.data_ptr(), world.my_pe, pes, ROUNDS)
            peers.append(Contender("a bare flag round", bare, 1 / most_rounds, scale=1))
        return Case(ours, close_to(lambda: expected, 0), *peers)

    row = partitions.measure_loop(pes, make_case)
    bare_flags.check_counts(flags[:, :pes].flatten().tolist(), ROUNDS)
    return row.per(ROUNDS)


def large_puts(pes: int) -> Row:
    sources = tensors.noise(pes, mode.sized(PUT_BYTES // 4), dtype=torch.float32)
    targets, length = torch.empty_like(sources), sources.shape[1]

    def make_case(world: ct.comm.World) -> Case:
        me, inbox = world.my_pe, symmetric(world, length)
        grid, args = (ct.cdiv(length, PUT_TILE),), (sources[me], inbox, PUT_TILE)

        def ours() -> torch.Tensor:
            ct.launch(world.stream, grid, comm_kernels.large_put, args)
            return inbox

        def theirs() -> torch.Tensor:
            tensors.copy(targets[(me + 1) % pes], sources[me])
            return targets[me]

        peer = Contender("a copy to the same neighbour", theirs, 0.9)
        return Case(ours, close_to(lambda: sources[me - 1], 0), peer)

    row = partitions.measure(pes, make_case, calls=10)
    return row.with_rate("TB/s in all", 2 * sources.nbytes / 1e12)


ROWS = {
    partitions.label(name, pes): measure
    for pes in (2, 4, 8)
    for name, measure in {
        "barrier": partial(latency, barriers, pes, 1.25),
        "put + signal + wait, 4 KiB": partial(latency, signalled_puts, pes, 1.6),
        "tile all_reduce, 4 KiB": partial(latency, all_reduces, pes, 2 if pes == 8 else 1.25),
        f"large put, {PUT_BYTES >> 20} MiB": partial(large_puts, pes),
    }.items()
}
