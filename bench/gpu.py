"""The rows that need a GPU."""

import functools
import statistics

import torch

import tilewire as ct
from bench import kernels
from bench.timing import Row, medians_in_turns, seconds_of
from examples import all_gather_matmul as fused

MATMUL_TILE = 128, 256, 64
GROUP = 8
BYTES_THAT_FLUSH_L2 = 256 << 20


def describe():
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda")


def unwritten(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device="cuda")


def launcher(grid, kernel, *args):
    return functools.partial(ct.launch, torch.cuda.current_stream(), grid, kernel, args)


def check_product(c, a, b):
    """Every element, against float32, to within the rounding of `c` and the order of the sum."""
    tolerance = torch.finfo(c.dtype).eps
    torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=tolerance, atol=0.05)


def device_medians(contenders, rounds, stream, before, after=lambda: None):
    """Times the contenders in turns with events, and with no wait on the host between them."""
    spans = [[] for _ in contenders]
    for _ in range(rounds + 2):
        for contender, its_spans in zip(contenders, spans, strict=True):
            before()
            start = stream.record_event(torch.cuda.Event(enable_timing=True))
            contender()
            after()
            its_spans.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))
    stream.synchronize()
    return [statistics.median(a.elapsed_time(b) / 1e3 for a, b in each[2:]) for each in spans]


def cold_cache_medians(contenders, rounds=30):
    flusher = torch.empty(BYTES_THAT_FLUSH_L2, dtype=torch.uint8, device="cuda")
    return device_medians(contenders, rounds, torch.cuda.current_stream(), before=flusher.zero_)


def code_notes(kernel, args):
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    code = ct.inspect(kernel, args, arch="sm_90a" if architecture == "sm_90" else architecture)
    serialised = any("serial" in str(remark) for remark in code.remarks)
    return {
        "registers": code.registers,
        "spilled bytes": code.spilled_bytes,
        "TMA": "yes" if "cp.async.bulk.tensor" in code.ptx else "no",
        "WGMMA": "serialised" if serialised else "yes" if "wgmma.mma_async" in code.ptx else "no",
    }


def vector_add(length, tile=1024):
    a, b, c = noise(length), noise(length), unwritten(length)
    ours = launcher((ct.cdiv(length, tile),), kernels.vector_add, a, b, c, tile)
    ours()
    torch.testing.assert_close(c, a + b, rtol=0, atol=0)
    times = cold_cache_medians([ours, lambda: torch.add(a, b, out=c)])
    return Row("torch", *times).with_rate("TB/s", 3 * c.nbytes / 1e12)


def matmul_operands(size):
    return [make(size, size, dtype=torch.bfloat16) for make in (noise, noise, unwritten)]


def matmul(size):
    a, b, c = matmul_operands(size)
    args = a, b, c, *MATMUL_TILE, GROUP
    ours = launcher(kernels.matmul_grid(c, *MATMUL_TILE[:2]), kernels.matmul, *args)
    ours()
    check_product(c, a, b)
    times = cold_cache_medians([ours, lambda: torch.matmul(a, b, out=c)])
    row = Row("cuBLAS", *times).with_rate("TFLOP/s", 2 * size**3 / 1e12)
    row.notes |= code_notes(kernels.matmul, args)
    return row


@ct.kernel
def matmul_without_gather(a, b, c):
    row, column = fused.tile_of(ct.bid(0), a.shape[0] // fused.TILE_M, b)
    fused.multiply_tile(a, b, c, row, column)


def all_gather_matmul(pes, rows, n, k):
    """The operands are several times L2, so nothing flushes it. Both times include a barrier."""
    m, half = pes * rows, torch.float16
    panels = m // fused.TILE_M
    tiles = panels * ct.cdiv(n, fused.TILE_N)
    # A torch operator's first use blocks while any kernel waits, so the PEs use none.
    whole = noise(m, k, dtype=half)
    weights = [noise(k, n, dtype=half) for _ in range(pes)]
    outputs = [unwritten(2, m, n, dtype=half).unbind() for _ in range(pes)]
    shards = whole.split(rows)
    torch.cuda.synchronize()

    def main(world):
        b, (c, c_alone) = weights[world.my_pe], outputs[world.my_pe]
        a, arrived = world.zeros((m, k), half), world.zeros((panels,), ct.int32)
        args = shards[world.my_pe], b, c, a, arrived
        world.prepare(fused.all_gather_matmul, args)
        world.prepare(matmul_without_gather, (a, b, c_alone))
        launch = functools.partial(ct.launch, world.stream)
        contenders = [
            lambda: launch((panels + tiles,), fused.all_gather_matmul, args),
            lambda: launch((tiles,), matmul_without_gather, (a, b, c_alone)),
        ]
        stream = torch.cuda.ExternalStream(int(world.stream))
        times = device_medians(contenders, 20, stream, world.barrier, world.barrier)
        world.synchronize()
        return times, code_notes(fused.all_gather_matmul, args)

    results = ct.comm.run(main, n_pes=pes, device="cuda", timeout=10.0)
    for b, products in zip(weights, outputs, strict=True):
        for c in products:
            check_product(c, whole, b)
    slowest = map(max, zip(*(times for times, _ in results), strict=True))
    row = Row("our GEMM alone", *slowest).with_rate("TFLOP/s in all", 2 * pes * m * n * k / 1e12)
    row.notes |= results[0][1]
    return row


def launch_time(calls=500):
    from bench import triton_kernels

    a, b, c, peer_c = noise(1024), noise(1024), unwritten(1024), unwritten(1024)
    stream = torch.cuda.current_stream()

    def ours():
        for _ in range(calls):
            ct.launch(stream, (1,), kernels.vector_add, (a, b, c, 1024))

    def triton():
        for _ in range(calls):
            triton_kernels.vector_add[(1,)](a, b, peer_c, 1024, 1024)

    def measure(contender):
        torch.cuda.synchronize()  # A full queue would make a launch wait for the GPU.
        return seconds_of(contender) / calls

    times = medians_in_turns(measure, [ours, triton], rounds=7)
    torch.testing.assert_close([c, peer_c], [a + b] * 2, rtol=0, atol=0)
    return Row("Triton", *times)


def first_launch_medians(ours, triton, constants, output, check):
    """Each contender takes a constant that it has not seen, so every call compiles."""
    unseen = {ours: iter(constants), triton: iter(constants)}

    def measure(contender):
        output.fill_(torch.nan)
        torch.cuda.synchronize()
        seconds = seconds_of(lambda: contender(next(unseen[contender])))
        check()
        return seconds

    return Row("Triton", *medians_in_turns(measure, [ours, triton], len(constants) - 1))


def compile_vector_add(length=1 << 16):
    from bench import triton_kernels

    a, b, c = noise(length), noise(length), unwritten(length)
    return first_launch_medians(
        lambda tile: launcher((length // tile,), kernels.vector_add, a, b, c, tile)(),
        lambda tile: triton_kernels.vector_add[(length // tile,)](a, b, c, length, tile),
        (128, 256, 512, 2048),
        c,
        lambda: torch.testing.assert_close(c, a + b, rtol=0, atol=0),
    )


def compile_matmul(size=1024):
    from bench import triton_kernels

    a, b, c = matmul_operands(size)
    grid = kernels.matmul_grid(c, *MATMUL_TILE[:2])
    peer = functools.partial(triton_kernels.square_matmul[grid], num_warps=8, num_stages=4)
    return first_launch_medians(
        lambda group: launcher(grid, kernels.matmul, a, b, c, *MATMUL_TILE, group)(),
        lambda group: peer(a, b, c, size, *MATMUL_TILE, group),
        (2, 3, 4, 5),
        c,
        lambda: check_product(c, a, b),
    )


ROWS = {
    "vector add, 2^26 float32": lambda: vector_add(1 << 26),
    "GEMM, bfloat16, 4096^3": lambda: matmul(4096),
    "GEMM, bfloat16, 8192^3": lambda: matmul(8192),
    "launch, host time": launch_time,
    "cold compile, add": compile_vector_add,
    "cold compile, matmul": compile_matmul,
    "all-gather fused, 4 PEs on 1 GPU": lambda: all_gather_matmul(4, rows=2048, n=3584, k=4096),
}
