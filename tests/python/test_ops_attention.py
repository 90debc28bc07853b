import numpy as np
import ops_checks
import pytest
from ops_checks import BF16, assert_close, cases, fetch, noise

from tilewire import ops


@pytest.mark.parametrize(
    ("dtype", "heads", "lengths", "widths", "causal"),
    cases(
        [(BF16, (2, 1), (130, 270), (64, 64), True)],
        [
            (BF16, (4, 2), (257, 257), (128, 128), True),
            (np.float16, (2, 2), (200, 300), (128, 128), False),
            (np.float16, (2, 2), (300, 7), (80, 48), False),
            (BF16, (8, 2), (1, 333), (64, 64), True),
            (BF16, (1, 1), (70, 70), (256, 256), True),
            (np.float32, (3, 1), (50, 129), (5, 3), True),
        ],
    ),
)
def test_matches_numpy(device, dtype, heads, lengths, widths, causal):
    # As a projection leaves them: positions outside heads.
    q = noise(1, 2, lengths[0], heads[0], widths[0], dtype=dtype).swapaxes(1, 2)
    k, v = (noise(2 + i, 2, heads[1], lengths[1], widths[i], dtype=dtype) for i in (0, 1))
    out, lse = ops.attention(*map(device.array, (q, k, v)), causal, return_lse=True)
    expected, expected_lse = ops_checks.attention(q, k, v, causal)
    assert_close(out, expected, dtype, roundings=3)
    np.testing.assert_allclose(fetch(lse), expected_lse, rtol=1e-4, atol=1e-4)


def test_large_scores_do_not_overflow():
    q, k, v = (noise(seed, 1, 1, 200, 16) for seed in (1, 2, 3))
    expected, _ = ops_checks.attention(q, k, v, False, scale=50.0)
    np.testing.assert_allclose(ops.attention(q, k, v, scale=50.0), expected, atol=1e-3)


def test_no_keys_give_zeros():
    q, none = noise(1, 1, 1, 3, 16), noise(2, 1, 1, 0, 16)
    out, lse = ops.attention(q, none, none, return_lse=True)
    assert (out == 0).all() and (lse == -np.inf).all()
