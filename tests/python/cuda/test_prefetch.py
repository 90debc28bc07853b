"""A loop's loads that feed no product are made an iteration ahead."""

import numpy as np
import pytest
import raw_cuda

import tilewire as ct
from bench.form_kernels import persistent_rms_norm


def test_a_persistent_norm_loads_ahead():
    raw_cuda.require_nvrtc()
    x = np.zeros((64, 1024), np.float16)
    found = ct.inspect(persistent_rms_norm, (x, x.copy(), 8, 1024), arch="sm_90a")
    before, loop = found.lowered_ir.split("= for ")[:2]
    assert before.count("= load ") == 1
    assert loop.index("= load ") < loop.index("= convert ")
    assert found.spilled_bytes == 0


@pytest.mark.parametrize("blocks", [1, 3, 9])
def test_a_persistent_norm(device, blocks):
    x = np.random.default_rng(0).standard_normal((50, 256)).astype(np.float16)
    y = np.full(x.shape, np.nan, np.float32)
    device.run((blocks,), persistent_rms_norm, x, y, 8, 256)
    wide = x.astype(np.float32)
    np.testing.assert_allclose(y, wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5), 1e-5)


@ct.kernel
def unchecked_sums(x, out, start, stop):
    total = ct.zeros((64,), ct.int32)
    for i in range(start, stop, 3):
        numbers = i * 64 + ct.arange(64, dtype=ct.int32)
        total += ct.load(x, (i,), (64,), check_bounds=False)
        total += ct.gather(x, numbers, check_bounds=False)
    ct.store(out, (0,), total)


@pytest.mark.parametrize(("start", "stop"), [(0, 7), (6, 7), (1 << 24, 0)])
def test_no_load_is_made_for_an_iteration_that_does_not_run(device, start, stop):
    x, out = np.arange(7 * 64).astype(np.int8), np.zeros(64, np.int32)
    device.run((1,), unchecked_sums, x, out, start, stop)
    np.testing.assert_array_equal(out, 2 * x.reshape(7, 64)[start:stop:3].sum(0))


@ct.kernel
def recurrence(x):
    for i in range(x.shape[0] - 1):
        ct.store(x, (i + 1, 0), ct.load(x, (i, 0), (1, 64)) + 1)


def test_a_load_still_sees_the_last_iterations_store(device):
    x = np.zeros((5, 64), np.int32)
    device.run((1,), recurrence, x)
    np.testing.assert_array_equal(x, np.arange(5)[:, None] + np.zeros(64))
