"""The rows that run on the CPU, beside NumPy on the same cores."""

import time
from collections.abc import Callable

import numpy as np

import tilewire as ct
from bench import kernels, mode
from bench.row import Comparison, Row
from bench.timing import interleaved, seconds_of

# OpenBLAS's threads spin for a while after a call, and would take cores from the next contender.
REST_S = 0 if mode.REHEARSAL else 0.15
EPS = 1e-6


def noise(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compare(
    grid: tuple[int],
    kernel: ct.kernel,
    args: tuple[object, ...],
    out: np.ndarray,
    peer: Callable[[], np.ndarray],
    atol: float,
) -> Row:
    """`out` is the argument that the kernel writes, and `peer` returns what it should hold."""

    def ours() -> None:
        ct.launch(None, grid, kernel, args)

    def measure(contender: Callable[[], object]) -> float:
        time.sleep(REST_S)
        contender()  # Wakes its threads.
        return seconds_of(contender)

    out.fill(np.nan)
    first_s = seconds_of(ours)
    np.testing.assert_allclose(out, peer(), rtol=1e-4, atol=atol)
    mine, theirs = interleaved(measure, [ours, peer], rounds=9)
    notes = mine.note() | {"first launch": f"{first_s * 1e3:.1f} ms"}
    return Row(mine.median, [Comparison("NumPy", theirs.median)], notes)


def matmul(size: int, tile: tuple[int, int, int] = (128, 256, 128)) -> Row:
    a, b = noise(1, size, size), noise(2, size, size)
    c, peer_c = np.empty_like(a), np.empty_like(a)
    grid, args = kernels.matmul_grid(c, *tile[:2]), (a, b, c, *tile, 8)
    row = compare(grid, kernels.matmul, args, c, lambda: np.matmul(a, b, out=peer_c), atol=1e-3)
    return row.with_rate("GFLOP/s", 2 * size**3 / 1e9)


def softmax(rows: int, width: int) -> Row:
    x = noise(1, rows, width)
    out, weights = np.empty_like(x), np.empty_like(x)

    def peer() -> np.ndarray:
        np.exp(np.subtract(x, x.max(axis=1, keepdims=True), out=weights), out=weights)
        return np.divide(weights, weights.sum(axis=1, keepdims=True), out=weights)

    row = compare((rows,), kernels.softmax, (x, out, width), out, peer, atol=0)
    return row.with_rate("GB/s", 2 * x.nbytes / 1e9)


def rms_norm(rows: int, width: int) -> Row:
    x, weight = noise(1, rows, width), noise(2, width)
    out, scaled = np.empty_like(x), np.empty_like(x)

    def peer() -> np.ndarray:
        scale = 1 / np.sqrt(np.einsum("ij,ij->i", x, x) / width + EPS)
        return np.multiply(np.multiply(x, scale[:, None], out=scaled), weight, out=scaled)

    row = compare((rows,), kernels.rms_norm, (x, weight, out, EPS, width), out, peer, atol=0)
    return row.with_rate("GB/s", 2 * x.nbytes / 1e9)


ROWS = {
    "CPU GEMM, float32, 1024^3": lambda: matmul(mode.sized(1024)),
    "CPU softmax, 4096 x 4096": lambda: softmax(mode.counted(4096), 4096),
    "CPU RMSNorm, 4096 x 4096": lambda: rms_norm(mode.counted(4096), 4096),
}
