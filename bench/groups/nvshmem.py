"""One kind of communication in a kernel's loop, beside NVSHMEM's own calls for a block."""

import atexit
import contextlib
from collections.abc import Callable
from functools import cache, partial

import torch
from torch.distributed import _symmetric_memory

import tilewire as ct
from bench import bare_flags, mode, nvshmem, nvshmem_kernels, processes, tensors
from bench.case import Case, Contender, close_to
from bench.groups import primitives
from bench.groups.primitives import ROUNDS, MakeLoop
from bench.partitions import MakeCase
from bench.row import Row, Unavailable
from tilewire import nvshmem as calls

FLOATS_IN_1_MIB = 1 << 18


@cache
def start_nvshmem() -> None:
    """One process builds the kernels, while the others wait."""
    reason = None
    try:
        if torch.distributed.get_rank() == 0:
            nvshmem_kernels.build(ct._core.gpu_properties(0).sm)
    except Unavailable as error:
        reason = str(error)
    if reason := processes.gathered(reason)[0]:
        raise Unavailable(reason)
    scopes = contextlib.ExitStack()
    scopes.enter_context(nvshmem.started())
    atexit.register(scopes.close)


@cache
def shared_flags() -> tuple[torch.Tensor, object]:
    """Zeros that all the processes map, and what keeps them alive."""
    shape = processes.COUNT, bare_flags.PITCH
    mine = _symmetric_memory.empty(shape, dtype=torch.int32, device="cuda").zero_()
    handle = _symmetric_memory.rendezvous(mine, torch.distributed.group.WORLD.group_name)
    return handle.get_buffer(0, shape, torch.int32), mine


def latency(make_loop: MakeLoop, target: float, measure: Callable[[MakeCase], Row]) -> Row:
    if not mode.REHEARSAL:
        start_nvshmem()

    def make_case(world: ct.comm.World) -> Case:
        tiles = primitives.tiles_of(world.n_pes)
        kernel, arrays, result, expected = make_loop(world, tiles)

        def ours() -> torch.Tensor:
            ct.launch(world.stream, (1,), kernel, (*arrays, ROUNDS))
            return result

        peers = []
        if not mode.REHEARSAL:
            theirs = nvshmem_kernels.launcher(make_loop.__name__, tiles[world.my_pe], ROUNDS)
            peers.append(Contender(f"NVSHMEM {nvshmem.version()}", theirs, target))
            place = shared_flags()[0].data_ptr(), world.my_pe, world.n_pes
            bare = bare_flags.launcher(world.stream, *place, ROUNDS)
            peers.append(Contender("a bare flag round", bare, scale=1))
        return Case(ours, close_to(lambda: expected, 0), *peers)

    row = measure(make_case)
    if not mode.REHEARSAL:
        bare_flags.check_counts(shared_flags()[0][:, : processes.COUNT].flatten().tolist(), ROUNDS)
    return row.per(ROUNDS)


@ct.kernel
def large_puts(source: ct.Array, inbox: ct.Array, rounds: int) -> None:
    for _ in range(rounds):
        calls.put_block(inbox, source, (calls.my_pe() + 1) % calls.n_pes())
        calls.quiet()
    calls.barrier_all_block()


def large_put() -> Row:
    """By one block."""
    rounds, length = mode.counted(50), 1024 if mode.REHEARSAL else FLOATS_IN_1_MIB
    if not mode.REHEARSAL:
        start_nvshmem()

    def make_case(world: ct.comm.World) -> Case:
        sources = tensors.noise(world.n_pes, length, dtype=torch.float32)
        mine, inbox = sources[world.my_pe], primitives.symmetric(world, length)

        def ours() -> torch.Tensor:
            ct.launch(world.stream, (1,), large_puts, (mine, inbox, rounds))
            return inbox

        peers = []
        if not mode.REHEARSAL:
            theirs = nvshmem_kernels.launcher("large_puts", mine, rounds, gives_inbox=True)
            peers.append(Contender(f"NVSHMEM {nvshmem.version()}", theirs, 1.0))
        return Case(ours, close_to(lambda: sources[world.my_pe - 1], 0), *peers)

    return processes.measure_loop(make_case).per(rounds)


LOOPS = [
    ("put + signal + wait, 4 KiB", primitives.signalled_puts, 1.0),
    ("barrier", primitives.barriers, 2.5),
    ("tile all_reduce, 4 KiB", primitives.all_reduces, 5.0),
]
BETWEEN_EVENTS = partial(processes.measure, calls=1, in_graph=False)

ROWS = {
    processes.label(name + suffix): partial(latency, make_loop, target, measure)
    for suffix, measure in [("", processes.measure_loop), (", between events", BETWEEN_EVENTS)]
    for name, make_loop, target in LOOPS
} | {processes.label("put_block, 1 MiB"): large_put}
