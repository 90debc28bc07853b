"""`ops.matmul(gated=True)`."""

import numpy as np
import pytest
from ops_checks import (
    BF16,
    E4M3,
    assert_close,
    assert_exact,
    assert_takes_the_fast_paths,
    cases,
    compiled,
    integers,
    wide,
)

import tilewire as ct
from tilewire import ops
from tilewire.ops import _matmul, _matmul_plans


def swiglu(sums):
    gate, up = np.split(sums, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype", "result"),
    cases(
        [((9, 64), (64, 2 * 72), BF16, BF16)],
        [
            ((70, 40), (40, 2 * 201), np.float16, np.float16),
            ((2, 5, 30), (30, 2), np.float32, np.float32),
            ((30,), (3, 30, 14), np.float64, np.float64),
            ((2, 1, 4, 8), (3, 8, 600), np.int8, np.float32),
            ((4, 0), (0, 6), E4M3, BF16),
            ((4, 8), (8, 0), BF16, BF16),
        ],
    ),
)
def test_the_default_is_swiglu(device, a_shape, b_shape, dtype, result):
    a, b = integers(1, *a_shape, dtype=dtype), integers(2, *b_shape, dtype=dtype)
    for _ in range(3):  # The last is a replay.
        c = ops.matmul(device.array(a), device.array(b), gated=True)
        assert_close(c, swiglu(wide(a) @ wide(b)), result)


@pytest.mark.parametrize(("major", "splits"), [("C", 1), ("F", 1), ("C", 2)])
def test_the_widest_tile_with_scales_and_biases(device, monkeypatch, major, splits):
    m, n, k = 70, 200, 128
    schedule = ct.scheduler.Schedule((m, 2 * n, k), (128, 256, 64)).split_k(splits)
    monkeypatch.setattr(_matmul, "_plan", lambda *_: _matmul_plans.Plan(schedule))
    a, b = integers(1, m, k, dtype=BF16), np.asarray(integers(2, k, 2 * n, dtype=BF16), order=major)
    of_a, of_b, bias = integers(3, m), integers(4, 2 * n), integers(5, 2 * n)
    c = ops.matmul.__wrapped__(
        device.array(a),
        device.array(b),
        scale_a=device.array(of_a),
        scale_b=device.array(of_b),
        gated=True,
        epilogue=lambda gate, up, x, y: ct.maximum(gate + x, 0) * (up + y),
        epilogue_args=[device.array(each) for each in np.split(bias, 2)],
        out_dtype=np.float32,
    )
    gate, up = np.split(wide(a) @ wide(b) * np.outer(of_a, of_b) + bias, 2, axis=1)
    assert_exact(c, np.maximum(gate, 0) * up, np.float32)


def test_halves_whose_rows_are_misaligned(gpu):
    a, b = integers(1, 256, 16, dtype=BF16), integers(2, 16, 2 * 260, dtype=BF16)
    c = ops.matmul(gpu.array(a), gpu.array(b), gated=True)
    assert_close(c, swiglu(wide(a) @ wide(b)), BF16)


def test_bad_calls_are_refused():
    a = integers(1, 4, 4)
    with pytest.raises(ValueError, match=r"needs b to be \(K, 2 \* N\), but it has 3 columns"):
        ops.matmul(a, a[:, :3], gated=True)
    with pytest.raises(TypeError, match="gated must be True or False, not function"):
        ops.matmul(a, a, gated=swiglu)
    with pytest.raises(ct.TileTypeError, match="not elementwise"):
        ops.matmul(a, a, gated=True, epilogue=lambda gate, up: gate * ct.sum(up))


@pytest.mark.parametrize("major", "CF")
def test_one_wgmma_takes_both_halves(major):
    a, b = np.zeros((4096, 1024), BF16), np.zeros((1024, 4096), BF16, order=major)
    (code,) = compiled(ops.matmul, a, b, gated=True).values()
    assert_takes_the_fast_paths(code)
    assert "m64n256k16" in code.ptx
