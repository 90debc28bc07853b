import numpy as np
import ops_checks
import pytest
import raw_cuda
from ops_checks import BF16, assert_close, cases, fetch, noise, on_each_pe

import tilewire as ct
from tilewire import ops
from tilewire._interop import dtype_of
from tilewire.ops import _attention, _tilings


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


LOWEST = float(np.finfo(np.float32).min)


def with_bias(bias, dtype, queries=130, seed=0):
    """(q, k, v), whose first channel adds `bias[j]` to every score of key j."""
    q, k, v = (noise(seed + i, 1, 1, n, 16) for i, n in enumerate([queries, *[len(bias)] * 2]))
    q[..., 0], k[..., 0] = 1, bias
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


@pytest.mark.parametrize("scale", [0.25, 3.0])
@pytest.mark.parametrize(
    ("dtype", "padding"),
    cases(
        [(BF16, -np.inf), (BF16, -1e30)],
        [(np.float16, -np.inf), *((np.float32, x) for x in (-np.inf, -1e30, -1e12, LOWEST))],
    ),
)
def test_whole_tiles_of_padding_get_no_weight(device, dtype, padding, scale):
    is_padding = np.repeat([True, False, True], [140, 100, 150])
    q, k, v = with_bias(np.where(is_padding, padding, 0), dtype)
    out, lse = ops.attention(*map(device.array, (q, k, v)), scale=scale, return_lse=True)
    real = (x[:, :, ~is_padding] for x in (k, v))
    expected, expected_lse = ops_checks.attention(q, *real, False, scale)
    assert_close(out, expected, dtype, roundings=8)
    np.testing.assert_allclose(fetch(lse), expected_lse, rtol=1e-4, atol=1e-4)


def test_a_query_that_sees_only_minus_infinity_gets_zeros(device):
    q, k, v = with_bias(np.repeat([-np.inf, 0], [135, 25]), BF16, queries=160)
    out, lse = map(fetch, ops.attention(*map(device.array, (q, k, v)), True, return_lse=True))
    assert (out[:, :, :135] == 0).all() and (lse[:, :, :135] == -np.inf).all()
    expected, _ = ops_checks.attention(*(x[:, :, 135:] for x in (q, k, v)), True)
    assert_close(out[:, :, 135:], expected, BF16, roundings=3)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("dtype", "largest"), cases([(BF16, 1e19), (np.float16, 3e4)], [(np.float32, 1e19)])
)
def test_scores_of_any_size(device, dtype, largest, sign):
    """Each query has scores of another size, and the highest are tied across tiles."""
    q, k = np.zeros((1, 1, 130, 16), dtype), np.zeros((1, 1, 300, 16), dtype)
    q[..., 0] = np.geomspace(1 / largest, largest, 130)
    k[..., 0] = sign * largest * np.random.default_rng(0).choice([0.5, 0.7, 1], 300)
    k[:, :, :128, 0] = sign * largest * 0.7
    v = noise(1, 1, 1, 300, 16, dtype=dtype)
    out, lse = ops.attention(*map(device.array, (q, k, v)), scale=2.7, return_lse=True)
    expected, expected_lse = ops_checks.attention(q, k, v, False, 2.7)
    assert_close(out, expected, dtype, roundings=8)
    np.testing.assert_allclose(fetch(lse), expected_lse, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_score_that_is_nan_or_infinite_is_not_hidden(poison):
    assert np.isnan(ops.attention(*with_bias([0] * 150 + [poison], np.float32))).all()


@pytest.mark.parametrize("scale", [0, 1e-50, 1e39])
def test_a_scale_outside_float32_is_refused(scale):
    with pytest.raises(ValueError, match="scale must be a positive number in the range"):
        ops.attention(*with_bias([0], np.float32), scale=scale)


@pytest.mark.parametrize("padding", [-np.inf, -1e30])
def test_a_ring_whose_first_member_has_only_padding(device, padding):
    q, k, v = with_bias(np.repeat([padding, 0], 128), BF16, queries=256)
    parts = (np.split(x, 2, axis=2) for x in (q, k, v))
    results = on_each_pe(device, lambda _, *heads: ops.ring_attention(*heads), *parts)
    expected, _ = ops_checks.attention(q, k[:, :, 128:], v[:, :, 128:], False)
    assert_close(np.concatenate(results, axis=2), expected, BF16, roundings=3)


@pytest.mark.parametrize(
    ("arch", "dtype", "width"),
    [
        *(("sm_89", BF16, width) for width in (64, 128, 256, 512)),
        ("sm_89", np.float32, 256),
        ("sm_80", BF16, 128),
        ("sm_90a", BF16, 128),
    ],
)
def test_the_tiles_of_each_architecture_fit_its_registers(arch, dtype, width):
    raw_cuda.require_nvrtc()
    heads = [raw_cuda.aligned_copy(np.zeros((2, 2, 256, width), dtype)) for _ in range(4)]
    tile = _tilings.attention_tile(int(arch[3:5]), dtype_of(dtype), 256, width)
    args = *heads, (), 1.0, (*tile, width, width), True
    report = ct.inspect(_attention.attention_kernel, args, arch)
    assert report.spilled_bytes == 0
    assert not report.remarks or dtype is np.float32  # which uses no tensor cores


@pytest.mark.parametrize("width", cases([128], [64, 256, 512]))
def test_the_tiles_of_other_architectures_are_right(gpu, monkeypatch, width):
    monkeypatch.setenv("TILEWIRE_PORTABLE", "1")
    monkeypatch.setattr(_tilings, "WGMMA_ATTENTION_TILES", _tilings.MMA_SYNC_ATTENTION_TILES)
    test_matches_numpy(gpu, BF16, (1, 1), (130, 150), (width, width), True)
