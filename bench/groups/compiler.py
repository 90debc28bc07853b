"""The host's time for a launch, an operation, a compile and a hit in the disk cache."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from unittest import mock

import torch

import tilewire as ct
from bench import kernels, mode, tensors
from bench.case import close_to
from bench.places import needed
from bench.row import Comparison, Row, Unavailable
from bench.tensors import empty, noise
from bench.timing import interleaved, seconds_of
from examples.all_gather_matmul import all_gather_matmul
from tilewire import _core, ops

TILE = 128, 256, 64
SIZE = 1024
LONGEST_CACHE_HIT_S = 0.02
LONGEST_LINK_S = 8.0

Launch = Callable[[int], object]


def triton_kernels() -> ModuleType:
    if mode.REHEARSAL:
        raise Unavailable("needs Triton, which needs a GPU")
    needed("triton")
    return needed("bench.triton_kernels")


def launch_time(calls: int = 500) -> Row:
    theirs, stream = triton_kernels().vector_add, torch.cuda.current_stream()
    a, b = (noise(1024, dtype=torch.float32) for _ in range(2))
    c, their_c = (torch.full_like(a, torch.nan) for _ in range(2))

    def ours() -> None:
        for _ in range(calls):
            ct.launch(stream, (1,), kernels.vector_add, (a, b, c, 1024))

    def triton() -> None:
        for _ in range(calls):
            theirs[(1,)](a, b, their_c, 1024, 1024)

    def measure(contender: Callable[[], None]) -> float:
        torch.cuda.synchronize()  # A full queue would make a launch wait for the GPU.
        return seconds_of(contender) / calls

    mine, peer = interleaved(measure, [ours, triton], rounds=7)
    for result in c, their_c:
        tensors.assert_close(result, a + b, 0)
    return Row(mine.median, [Comparison("Triton", peer.median, 2.0)], mine.note())


def operation_time(name: str, calls: int = 200) -> Row:
    """The arrays are so small that the GPU keeps up. Each call allocates its result."""
    a, b, heads = noise(128, 128), noise(128, 128), noise(1, 2, 128, 64)
    args = {"matmul": (a, b), "rms_norm": (a, b[0]), "attention": (heads,) * 3, "all_reduce": (a,)}
    contenders = partial(getattr(ops, name), *args[name]), partial(torch.mm, a, b)

    def measure(contender: Callable[[], object]) -> float:
        if not mode.REHEARSAL:
            torch.cuda.synchronize()
        count = mode.counted(calls)
        return seconds_of(lambda: all(contender() is not None for _ in range(count))) / count

    def main(_: object) -> Row:
        planned = contenders[0]()
        mine, peer = interleaved(measure, contenders, rounds=7)
        tensors.assert_close(contenders[0](), planned.float(), 0)
        return Row(mine.median, [Comparison("torch.mm", peer.median, 1 / 1.25)], mine.note())

    return ct.comm.run(main, 1, mode.DEVICE)[0] if name == "all_reduce" else main(None)


def first_launches(
    contenders: Sequence[Launch],
    constants: Sequence[int],
    out: torch.Tensor,
    check: Callable[[torch.Tensor], None],
    target: float | None,
) -> Row:
    """Each launches with the `constants` in turn. Our disk cache starts empty, as Triton's does."""
    remaining = {contender: iter(constants) for contender in contenders}

    def measure(contender: Launch) -> float:
        tensors.poison(out)
        torch.cuda.synchronize()
        seconds = seconds_of(partial(contender, next(remaining[contender])))
        check(out)
        return seconds

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, CUDA_TILE_CACHE_DIR=cache),
    ):
        mine, peer = interleaved(measure, contenders, len(constants) - 1)
    return Row(mine.median, [Comparison("Triton", peer.median, target)], mine.note())


def compile_vector_add(length: int = 1 << 16) -> Row:
    theirs, stream = triton_kernels().vector_add, torch.cuda.current_stream()
    a, b = (noise(length, dtype=torch.float32) for _ in range(2))
    c, kernel = torch.empty_like(a), kernels.vector_add.replace_hints()
    contenders = [
        lambda tile: ct.launch(stream, (length // tile,), kernel, (a, b, c, tile)),
        lambda tile: theirs[(length // tile,)](a, b, c, length, tile),
    ]
    return first_launches(contenders, (128, 256, 512, 2048), c, close_to(lambda: a + b, 0), None)


def first_matmuls(groups: Sequence[int], target: float | None) -> Row:
    """Every launch is of a new kernel object, which has nothing in memory."""
    source, stream = triton_kernels().square_matmul.fn, torch.cuda.current_stream()
    a, b, c = noise(SIZE, SIZE), noise(SIZE, SIZE), empty(SIZE, SIZE)
    grid = kernels.matmul_grid(c, *TILE[:2])
    ours = [kernels.matmul.replace_hints() for _ in groups]
    theirs = [needed("triton").jit(source) for _ in groups]
    unused_ours, unused_theirs = iter(ours), iter(theirs)
    options = {"num_warps": 8, "num_stages": 4}
    contenders = [
        lambda group: ct.launch(stream, grid, next(unused_ours), (a, b, c, *TILE, group)),
        lambda group: next(unused_theirs)[grid](a, b, c, SIZE, *TILE, group, **options),
    ]
    return first_launches(contenders, groups, c, close_to(partial(tensors.product, a, b)), target)


def cache_hit() -> Row:
    row = first_matmuls([6] * 8, None)
    row.comparisons.append(Comparison("the limit", LONGEST_CACHE_HIT_S, 1.0))
    return row


def link_time() -> Row:
    """A cold compile for two PEs across a network. It needs neither a GPU nor a NIC."""
    try:
        version, _, ships_lto_ir = _core.nvshmem_version()
        _core.linker_version()
    except RuntimeError as error:
        raise Unavailable(str(error)) from None
    shard, b, c = (torch.zeros((rows, 512), dtype=torch.bfloat16) for rows in (256, 512, 512))

    def compile_linked(world: ct.comm.World) -> None:
        args = world.gathered(shard), b, c
        if world.my_pe == 0 and b"nvshmem" not in ct.inspect(all_gather_matmul, args).cubin:
            raise AssertionError("the kernel was not linked with NVSHMEM")

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(
            os.environ,
            CUDA_TILE_CACHE_DIR=cache,
            CUDA_CACHE_DISABLE="1",  # nvJitLink's own
            TILEWIRE_UNMAPPED_PEERS="1",
        ),
    ):
        seconds = seconds_of(partial(ct.comm.run, compile_linked, 2, "cpu"))
    notes: dict[str, object] = {"NVSHMEM": version, "from": "LTO-IR" if ships_lto_ir else "headers"}
    return Row(seconds, [Comparison("the limit", LONGEST_LINK_S, 1.0)], notes)


ROWS = {
    "launch, host time": launch_time,
    **{
        f"ops.{name}, host time": partial(operation_time, name)
        for name in ("matmul", "rms_norm", "attention", "all_reduce")
    },
    "cold compile, vector add": compile_vector_add,
    "cold compile, GEMM": partial(first_matmuls, (2, 3, 4, 5), 1 / 1.5),
    "cold link with NVSHMEM, all-gather + GEMM": link_time,
    "disk cache hit, GEMM": cache_hit,
}
