"""The rows that run on the CPU, beside NumPy on the same cores."""

import os
import time

import numpy as np

import tilewire as ct
from bench import kernels
from bench.timing import Row, medians_in_turns, seconds_of

# OpenBLAS's threads spin for a while after a call, and would take cores from the next contender.
REST_S = 0.15
EPS = 1e-6


def describe():
    pinned = os.getenv("OPENBLAS_CORETYPE")
    note = f" with OPENBLAS_CORETYPE={pinned}, which may slow it" if pinned else ""
    return f"{len(os.sched_getaffinity(0))} CPU cores, NumPy {np.__version__}{note}"


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compare(grid, kernel, args, out, peer, atol):
    """`out` is the argument that the kernel writes, and `peer` returns what it should hold."""

    def ours():
        ct.launch(None, grid, kernel, args)

    def measure(contender):
        time.sleep(REST_S)
        contender()  # Wakes its threads.
        return seconds_of(contender)

    out.fill(np.nan)
    first_s = seconds_of(ours)
    np.testing.assert_allclose(out, peer(), rtol=1e-4, atol=atol)
    times = medians_in_turns(measure, [ours, peer], rounds=9)
    return Row("NumPy", *times, {"first launch": f"{first_s * 1e3:.1f} ms"})


def matmul(size, tile=(128, 256, 128)):
    a, b = noise(1, size, size), noise(2, size, size)
    c, peer_c = np.empty_like(a), np.empty_like(a)
    grid, args = kernels.matmul_grid(c, *tile[:2]), (a, b, c, *tile, 8)
    row = compare(grid, kernels.matmul, args, c, lambda: np.matmul(a, b, out=peer_c), atol=1e-3)
    return row.with_rate("GFLOP/s", 2 * size**3 / 1e9)


def softmax(rows, width):
    x = noise(1, rows, width)
    out, weights = np.empty_like(x), np.empty_like(x)

    def peer():
        np.exp(np.subtract(x, x.max(axis=1, keepdims=True), out=weights), out=weights)
        return np.divide(weights, weights.sum(axis=1, keepdims=True), out=weights)

    row = compare((rows,), kernels.softmax, (x, out, width), out, peer, atol=0)
    return row.with_rate("GB/s", 2 * x.nbytes / 1e9)


def rms_norm(rows, width):
    x, weight = noise(1, rows, width), noise(2, width)
    out, scaled = np.empty_like(x), np.empty_like(x)

    def peer():
        scale = 1 / np.sqrt(np.einsum("ij,ij->i", x, x) / width + EPS)
        return np.multiply(np.multiply(x, scale[:, None], out=scaled), weight, out=scaled)

    row = compare((rows,), kernels.rms_norm, (x, weight, out, EPS, width), out, peer, atol=0)
    return row.with_rate("GB/s", 2 * x.nbytes / 1e9)


ROWS = {
    "CPU GEMM, float32, 1024^3": lambda: matmul(1024),
    "CPU softmax, 4096 x 4096": lambda: softmax(4096, 4096),
    "CPU RMSNorm, 4096 x 4096": lambda: rms_norm(4096, 4096),
}
