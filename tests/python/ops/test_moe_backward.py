"""The kernels between the products of an expert layer's gradients."""

import numpy as np
import pytest
from ops_checks import BF16, E4M3, assert_close, assert_exact, cases, checked, noise, wide

import tilewire as ct
from tilewire.ops import _moe_backward as row_ops


@pytest.mark.parametrize(
    ("rows", "used", "width", "dtype"),
    cases([(21, 11, 520, BF16)], [(300, 300, 5, np.float32), (9, 0, 64, np.float16)]),
)
def test_match_numpy(device, rows, used, width, dtype):
    projected, grad = noise(1, rows, 2 * width, dtype=dtype), noise(2, rows, width, dtype=dtype)
    projected[used:] = grad[used:] = np.nan
    places = np.random.default_rng(3).permutation(1100).astype(np.int32)
    places[places >= used] = -1
    weights, offsets = noise(4, len(places)), np.array([used // 2, used], np.int32)

    def main(projected, first, second, *route):
        hidden = row_ops.swiglu(projected, route[2])
        through_both = row_ops.swiglu_backward(projected, *route, out=first)
        of_weights = row_ops.weighting_backward(hidden, *route, out=second)
        second = row_ops.clear_unused_rows(route[2], out=second)
        return hidden, first, *through_both, of_weights, second

    found = checked(device, main, projected, grad, grad, weights, places, offsets)
    hidden, weighted, of_projected, *of_weights, of_rows = found
    (gate, up), grad = np.split(wide(projected[:used]), 2, 1), wide(grad[:used])
    weight, opening = np.zeros((used, 1)), 1 / (1 + np.exp(-gate))
    weight[places[places >= 0], 0] = weights[places >= 0]
    slopes = up * opening * (1 + gate * (1 - opening)), gate * opening
    assert_close(hidden[:used], gate * opening * up, dtype)
    assert_close(weighted[:used], weight * gate * opening * up, dtype)
    assert_close(of_projected[:used], np.hstack([weight * grad * x for x in slopes]), dtype)
    assert_close(of_rows, np.pad(weight * grad, [(0, rows - used), (0, 0)]), dtype)
    for dots, results in zip(of_weights, [gate * opening * up, wide(hidden[:used])]):
        np.testing.assert_allclose(
            dots, [*(grad * results).sum(1), 0] @ np.eye(used + 1)[:, places], atol=1e-3
        )


@pytest.mark.broad
def test_8_bit_rows_are_scaled_and_the_rest_cleared(device):
    rows, scales = noise(1, 150, 40, dtype=E4M3), 2.0 ** np.arange(-75, 75, dtype=np.float32)
    main = lambda *arrays: row_ops.dequantize_rows(*arrays, ct.bfloat16)
    found = checked(device, main, rows, scales, np.array([70], np.int32))
    assert_exact(found, wide(rows) * (scales * (np.arange(150) < 70))[:, None], BF16)
