"""Inputs for the tests of `tilewire.ops`, and what NumPy makes of them."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import raw_cuda

import tilewire as ct
from tilewire.ops._call import Call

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
    return result if result is None or isinstance(result, np.ndarray) else result.numpy()


def on_each_pe(device, function, *inputs):
    """Calls `function(world, *arrays)`, and gives each PE's result as NumPy arrays.

    Each of `inputs` holds an array for each PE. On the CPU the checker watches.
    """
    placed = [[device.array(each) for each in arrays] for arrays in inputs]

    def to_host(result):
        if any(result is each for arrays in placed for each in arrays):  # It was an `out=`.
            ct.comm._world.current().synchronize()
            return device.numpy(result)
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


def attention_gradients(grad, q, k, v, causal, scale=None, grad_lse=0):
    scale, group = scale or q.shape[3] ** -0.5, q.shape[1] // k.shape[1]
    result, lse = attention(q, k, v, causal, scale)
    grad, q, k, v = wide(grad), wide(q), *(np.repeat(wide(x), group, axis=1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    seen = np.tri(queries, keys, keys - queries if causal else keys, dtype=bool)
    weights = np.exp(np.where(seen, q @ k.swapaxes(2, 3) * scale - lse[..., None], -np.inf))
    mean = (grad * result).sum(3) - grad_lse
    of_scores = weights * (grad @ v.swapaxes(2, 3) - mean[..., None]) * scale
    of_keys = of_scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ grad
    return of_scores @ k, *(x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in of_keys)


def checked(device, function, *arrays):
    """`function` of the arrays on the device, as NumPy arrays. On the CPU the checker watches."""
    return on_each_pe(device, lambda _, *placed: function(*placed), *([x] for x in arrays))[0]


def assert_takes_the_fast_paths(code):
    assert "wgmma.mma_async" in code.ptx and "C75" not in code.log
    assert (code.spilled_bytes, code.remarks) == (0, ())


def compiled(operation, *args, arch="sm_90a", only="", **options):
    """By name, the kernels that a call on these host arrays would launch on a GPU of 132 SMs."""
    raw_cuda.require_nvrtc()
    found = {}

    def inspect(_call, grid, kernel, *arguments, **_):
        if 0 not in grid and only in kernel._function.__name__:
            found[kernel._function.__name__] = ct.inspect(kernel, arguments, arch)

    with mock.patch.multiple(Call, on_gpu=True, sm=int(arch[3:5]), workers=132, launch=inspect):
        operation.__wrapped__(*args, **options)  # which is past the plan cache
    return found


@ct.kernel
def copy_late(sources, targets, turns):
    """Lets the next kernel start, and only much later writes what that reads."""
    ct.grid_dependency_control_launch_dependents()
    for _ in range(300):
        ct.atomic_add(turns, (0,), 1)
    for i in ct.static_iter(range(len(sources))):
        for j in range(ct.cdiv(sources[i].shape[0], 1024)):
            ct.store(targets[i], (j,), ct.load(sources[i], (j,), (1024,)))
