import numpy as np
import ops_checks
import pytest
from ops_checks import BF16, assert_close, cases, noise, wide

import tilewire as ct
from tilewire import ops
from tilewire.ops import _rows, _tilings
from tilewire.ops._call import with_hints

SHAPES = pytest.mark.parametrize(
    ("shape", "dtype"),
    cases(
        [((5, 1000), BF16), ((5, 1100), BF16)],
        [
            ((2, 3, 5120), np.float16),
            ((3, 2500), BF16),
            ((2, 12300), BF16),
            ((301, 7), np.float32),
            ((1,), np.float32),
            ((2, 32768), BF16),
            ((2, 300_001), np.float32),
            ((3, 70), np.float64),
            ((0, 8), np.float32),
        ],
    ),
)


@SHAPES
def test_rms_norm(device, shape, dtype):
    x, weight = noise(1, *shape, dtype=dtype), noise(2, shape[-1], dtype=dtype)
    y = ops.rms_norm(device.array(x), device.array(weight), 0.25)
    assert_close(y, ops_checks.rms_norm(x, weight, 0.25), dtype)


@SHAPES
def test_layer_norm(device, shape, dtype):
    x = (noise(1, *shape) + np.linspace(3, 9, shape[-1])).astype(dtype)
    weight, bias = noise(2, 2, shape[-1], dtype=dtype)
    y = ops.layer_norm(*map(device.array, (x, weight, bias)), 0.25)
    centred = wide(x) - wide(x).mean(-1, keepdims=True)
    assert_close(y, ops_checks.rms_norm(centred, weight, 0.25) + wide(bias), dtype, roundings=4)


@SHAPES
def test_softmax(device, shape, dtype):
    x = (noise(1, *shape) + 100).astype(dtype)
    x[..., : shape[-1] // 2] = -np.inf
    assert_close(ops.softmax(device.array(x)), ops_checks.softmax(x), dtype)


@pytest.mark.broad
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_along_any_axis_of_a_view_in_place(device, axis):
    x = noise(1, 5, 40, 66)[:, 3:, ::2]
    placed = device.array(x)
    assert ops.softmax(placed, axis, out=placed) is placed
    assert_close(device.numpy(placed), ops_checks.softmax(x, axis), np.float32)


@pytest.mark.parametrize("width", cases([16384], [2560, 7168, 10752]))
def test_an_sm_holds_enough_rows_of_a_layer_norm(width):
    rows, columns, held, warps, occupancy = _tilings.bounded_row_chunks(width)
    x, kernel = np.zeros((8, width), BF16), _rows.layer_norm_kernel
    args = x, x.copy(), (rows, columns, False), held, (x[0],), (x[1],), 1e-5
    code = ct.inspect(with_hints(kernel, num_worker_warps=warps, occupancy=occupancy), args)
    resident = _tilings.REGISTERS_OF_AN_SM // (code.threads * code.registers)
    assert resident * x[:rows].nbytes >= 56 << 10 and code.spilled_bytes == 0


def test_norms_need_no_weight():
    x = noise(1, 4, 50)
    assert_close(ops.rms_norm(x), ops_checks.rms_norm(x, 1, 1e-6), np.float32)
    centred = wide(x) - wide(x).mean(-1, keepdims=True)
    assert_close(ops.layer_norm(x), ops_checks.rms_norm(centred, 1, 1e-5), np.float32)
