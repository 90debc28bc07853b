"""Inputs for the tests of `tilewire.ops`, and what NumPy makes of them."""

import ml_dtypes
import numpy as np
import pytest

import tilewire as ct

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def cases(everywhere, broad):
    """The first list also runs on the GPU emulator, where each case costs a compile."""
    as_tuple = lambda case: case if isinstance(case, tuple) else (case,)
    return [*everywhere, *(pytest.param(*as_tuple(c), marks=pytest.mark.broad) for c in broad)]


def noise(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def integers(seed, *shape, dtype=np.float32):
    """Small enough that every dtype holds them, and that sums of their products are exact."""
    lowest = 0 if np.dtype(dtype).kind == "u" else -3
    return np.random.default_rng(seed).integers(lowest, 4, shape).astype(dtype)


def wide(array):
    return np.asarray(array).astype(np.float64)


def fetch(result):
    return result if isinstance(result, np.ndarray) else result.numpy()


def on_each_pe(device, function, *inputs):
    """Calls `function(world, *arrays)`, and gives each PE's result as NumPy arrays.

    Each of `inputs` holds an array for each PE. On the CPU the checker watches.
    """
    placed = [[device.array(each) for each in arrays] for arrays in inputs]

    def to_host(result):
        return [*map(to_host, result)] if isinstance(result, tuple | list) else fetch(result)

    def main(world):
        return to_host(function(world, *(arrays[world.my_pe] for arrays in placed)))

    return ct.comm.run(main, len(inputs[0]), device.comm, timeout=30, check=not device.is_gpu)


def assert_exact(result, expected, dtype):
    result = fetch(result)
    assert (result.dtype, result.shape) == (np.dtype(dtype), expected.shape)
    np.testing.assert_array_equal(wide(result), wide(np.asarray(expected).astype(dtype)))


def assert_close(result, expected, dtype, roundings=2):
    """To within a few roundings to `dtype`, of each element and of a typical one."""
    result = fetch(result)
    assert (result.dtype, result.shape) == (np.dtype(dtype), expected.shape)
    step = (
        roundings * max(float(ml_dtypes.finfo(dtype).eps), 1e-15) * (1 + 9 * (result.itemsize > 2))
    )
    finite = np.abs(expected[np.isfinite(expected)])
    typical = finite.mean() if finite.size else 0
    np.testing.assert_allclose(wide(result), expected, rtol=step, atol=step * typical)


def softmax(x, axis=-1):
    weights = np.exp(wide(x) - wide(x).max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def rms_norm(x, weight, eps):
    return wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + eps) * wide(weight)


def attention(q, k, v, causal, scale=None):
    """The result and the log-sum-exp."""
    k, v = (np.repeat(wide(x), q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = wide(q) @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    if causal:
        queries, keys = scores.shape[2:]
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    return softmax(scores) @ v, np.logaddexp.reduce(scores, axis=3)
