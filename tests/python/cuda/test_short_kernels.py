"""A short kernel issues its loads together, and has a body with no paths for an array's edge."""

import re

import numpy as np
import pytest
import raw_cuda

import tilewire as ct
from bench.form_kernels import count_one_by_one, rotate


def arguments(width):
    rng = np.random.default_rng(0)
    shapes = (3, 2, 64), (3, 2, 64), (3, 64), (3, 4, 64)
    return [rng.integers(-4, 5, shape).astype(np.float32)[..., :width] for shape in shapes]


def rotated(x, sines):
    return np.stack([x[:, 0] - x[:, 1] * sines, x[:, 1] + x[:, 0] * sines], 1)


def test_the_body_for_whole_vectors_makes_all_its_loads_first():
    raw_cuda.require_nvrtc()
    found = ct.inspect(rotate, (*arguments(64), 64), arch="sm_90a")
    accesses = re.findall(r" (load|store) .* whole_vectors", found.lowered_ir)
    assert accesses == ["load"] * 5 + ["store"] * 4


@pytest.mark.parametrize("width", [64, 44, 45])
def test_either_body_gives_the_same(device, width):
    q, k, sines, out = arguments(width)
    device.run((3,), rotate, q, k, sines, out, 64)
    np.testing.assert_array_equal(out, np.hstack([rotated(q, sines), rotated(k, sines)]))


def test_a_load_stays_behind_a_store_to_the_same_memory(device):
    q, _, sines, out = arguments(64)
    out = device.array(out)
    device.launch((3,), rotate, device.array(q), out, device.array(sines), out, 64)
    device.synchronize()
    np.testing.assert_array_equal(device.numpy(out)[:, 2:], rotated(rotated(q, sines), sines))


def test_one_warp_needs_no_named_barrier():
    raw_cuda.require_nvrtc()
    found = ct.inspect(count_one_by_one, (np.zeros(9, np.int32), np.zeros(9, np.int32)))
    assert "bar.warp.sync" in found.ptx and "bar.sync" not in found.ptx


def test_each_step_of_a_scalar_loop_sees_the_last(device):
    words, counts = np.random.default_rng(0).integers(4, size=99), np.zeros(4, np.int32)
    device.run((1,), count_one_by_one, words, counts)
    np.testing.assert_array_equal(counts, np.bincount(words))
