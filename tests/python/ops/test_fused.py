"""The GEMMs that communicate, and `ring_attention`."""

import numpy as np
import ops_checks
import pytest
from ops_checks import (
    BF16,
    E4M3,
    assert_close,
    assert_exact,
    cases,
    integers,
    noise,
    on_each_pe,
    wide,
)

import tilewire as ct
from tilewire import ops
from tilewire.ops import _joint_tilings, _tilings
from tilewire.ops._matmul_reduce import reduce_linear


@pytest.mark.parametrize(
    ("rows", "k", "widths", "dtype"),
    cases(
        [((75,), 72, (136, 0, 40), BF16)],
        [
            ((1,), 4104, (64, 64, 64, 64), np.float16),
            ((700,), 33, (300, 17), np.float32),
            ((3, 50), 16, (8,), BF16),
            ((0,), 16, (8, 8), BF16),
            ((5,), 0, (8, 8), BF16),
        ],
    ),
)
def test_all_gather_matmul(device, rows, k, widths, dtype):
    a = integers(1, len(widths), *rows, k, dtype=dtype)
    b = [integers(pe, k, n, dtype=dtype) for pe, n in enumerate(widths)]
    results = on_each_pe(device, lambda _, a, b: ops.all_gather_matmul(a, b), a, b)
    for result, w in zip(results, b):
        assert_exact(result, wide(np.concatenate(a)) @ wide(w), dtype)


@pytest.mark.parametrize(
    ("rows", "k", "widths"), cases([(256, 136, (264, 0))], [(768, 1100, (8, 1300, 520))])
)
def test_a_member_reads_whole_panels_of_its_own_rows_in_place(device, rows, k, widths):
    test_all_gather_matmul(device, (rows,), k, widths, BF16)


def test_all_gather_matmul_can_be_gated(device):
    a, b = noise(1, 2, 70, 64, dtype=BF16), noise(2, 2, 64, 2 * 72, dtype=BF16)

    def main(world, a, b):
        return ops.all_gather_matmul(a, b, gated=True, out_dtype=np.float32)

    for result, w in zip(on_each_pe(device, main, a, b), b):
        gate, up = np.split(wide(np.concatenate(a)) @ wide(w), 2, axis=1)
        np.testing.assert_allclose(result, gate / (1 + np.exp(-gate)) * up, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("scatters", [True, False])
@pytest.mark.parametrize(
    ("rows", "depths", "n", "dtype"),
    cases(
        [((15,), (8, 24, 16), 72, BF16), ((396,), (8, 24, 16), 72, BF16)],
        [
            ((4,), (16,) * 4, 520, np.float16),
            ((260,), (16, 24), 288, BF16),
            ((120,), (16, 0), 40, np.float16),
            ((130, 2), (33, 5), 301, np.float32),
            ((132,), (32,) * 4, 16, np.int8),
            ((300,), (16,), 16, BF16),
            ((0,), (16, 16), 16, BF16),
            ((200,), (16, 16), 0, BF16),
        ],
    ),
)
def test_matmul_then_reduce(device, scatters, rows, depths, n, dtype):
    a = [integers(pe, *rows, k, dtype=dtype) for pe, k in enumerate(depths)]
    b = [integers(pe + 9, k, n, dtype=dtype) for pe, k in enumerate(depths)]
    fused = ops.matmul_reduce_scatter if scatters else ops.matmul_all_reduce
    total = sum(wide(x) @ wide(w) for x, w in zip(a, b))
    for pe, result in enumerate(on_each_pe(device, lambda _, a, b: fused(a, b), a, b)):
        expected = np.split(total, len(a))[pe] if scatters else total
        assert_exact(result, expected, np.int32 if dtype is np.int8 else dtype)


@pytest.mark.parametrize(("rows", "n"), cases([(600, 264)], [(1030, 600)]))
def test_an_all_reduce_finishes_its_rows_in_rounds(device, monkeypatch, rows, n):
    monkeypatch.setattr(_joint_tilings, "round_rows", lambda rows, tile_rows, *_: tile_rows)
    test_matmul_then_reduce(device, False, (rows,), (8, 24), n, BF16)


def test_an_all_reduce_in_short_tiles_waits_for_no_later_round(device, monkeypatch):
    monkeypatch.setattr(_tilings, "product_tile", lambda *_: (32, 32, 32))
    test_matmul_then_reduce(device, False, (132,), (8,) * 4, 600, np.float32)


@pytest.mark.broad
@pytest.mark.parametrize("scatters", [True, False])
@pytest.mark.parametrize("m", [6, 210])
def test_only_some_members_need_have_a_bias(device, scatters, m):
    a, b = integers(1, 3, m, 16, dtype=BF16), integers(2, 3, 16, 40, dtype=BF16)
    biases = integers(3, 3, 40, dtype=BF16)

    def main(world, a, b, bias):  # The third call is a replay.
        own = bias if world.my_pe else None
        return [reduce_linear(a, b, own, scatters, team=world) for _ in range(3)][-1]

    total = (wide(a) @ wide(b)).sum(0) + wide(biases[1:]).sum(0)
    for pe, result in enumerate(on_each_pe(device, main, a, b, biases)):
        assert_exact(result, np.split(total, 3)[pe] if scatters else total, BF16)


@pytest.mark.parametrize("m", cases([140], [6]))
@pytest.mark.parametrize(
    "name", ["all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"]
)
def test_block_scales(device, name, m):
    a, b = integers(1, 2, m, 256, dtype=E4M3), integers(2, 2, 144, 256, dtype=E4M3).swapaxes(1, 2)
    whole = [np.concatenate(a)] * 2 if name == "all_gather_matmul" else a
    of_a, of_b = integers(3, 2, len(whole[0]), 2), integers(4, 2, 2, 2)
    products = [
        wide(x) * s.repeat(128, 1) @ (wide(w) * t.repeat(128, 0).repeat(128, 1)[:, :144])
        for x, w, s, t in zip(whole, b, of_a, of_b)
    ]
    if name != "all_gather_matmul":
        total = sum(products)
        products = np.split(total, 2) if name == "matmul_reduce_scatter" else [total] * 2

    def main(world, a, b, scale_a, scale_b):
        return getattr(ops, name)(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=np.float32)

    for result, product in zip(on_each_pe(device, main, a, b, of_a, of_b), products):
        assert_exact(result, product, np.float32)


@pytest.mark.broad
@pytest.mark.parametrize("m", [12, 210])
@pytest.mark.parametrize(
    "name", ["all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"]
)
def test_scales_and_an_epilogue(device, name, m):
    a, b = integers(1, 3, m, 32, dtype=E4M3), integers(2, 3, 48, 32, dtype=E4M3).swapaxes(1, 2)
    whole = [np.concatenate(a)] * 3 if name == "all_gather_matmul" else a
    of_a, of_b = integers(3, 3, len(whole[0])), integers(4, 3, 48)
    products = [wide(x) @ wide(w) * np.outer(*s) for x, w, *s in zip(whole, b, of_a, of_b)]
    if name != "all_gather_matmul":
        total = sum(products)
        products = np.split(total, 3) if name == "matmul_reduce_scatter" else [total] * 3
    biases, residuals = integers(5, 3, 48), integers(6, 3, *products[0].shape)

    def main(world, a, b, scale_a, scale_b, *operands):
        return getattr(ops, name)(
            a,
            b,
            scale_a=scale_a,
            scale_b=scale_b,
            epilogue=lambda tile, bias, residual: abs(tile + bias) + residual,
            epilogue_args=operands,
            out_dtype=np.float32,
        )

    results = on_each_pe(device, main, a, b, of_a, of_b, biases, residuals)
    for result, product, bias, residual in zip(results, products, biases, residuals):
        assert_exact(result, abs(product + bias) + residual, np.float32)


@pytest.mark.parametrize(
    ("pes", "heads", "length", "widths", "causal", "dtype"),
    cases(
        [(3, (2, 1), 70, (64, 64), True, BF16)],
        [
            (2, (4, 2), 256, (128, 128), True, BF16),
            (4, (2, 2), 130, (40, 24), False, np.float16),
            (2, (2, 2), 1, (5, 3), True, np.float32),
            (1, (1, 1), 9, (16, 16), False, np.float32),
        ],
    ),
)
def test_ring_attention(device, pes, heads, length, widths, causal, dtype):
    q = noise(1, 2, heads[0], pes * length, widths[0], dtype=dtype)
    k, v = (noise(2 + i, 2, heads[1], pes * length, widths[i], dtype=dtype) for i in (0, 1))

    def main(world, q, k, v):
        return ops.ring_attention(q, k, v, causal, return_lse=True)

    results = on_each_pe(device, main, *(np.split(x, pes, axis=2) for x in (q, k, v)))
    out, lse = (np.concatenate(parts, axis=2) for parts in zip(*results))
    expected, expected_lse = ops_checks.attention(q, k, v, causal)
    assert_close(out, expected, dtype, roundings=3)
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("pes", "half"), cases([(3, 35)], [(1, 8), (2, 128), (4, 150)]))
def test_ring_attention_in_zigzag_order(device, pes, half):
    q, k, v = (
        noise(i, 1, heads, 2 * pes * half, 64, dtype=BF16) for i, heads in enumerate((2, 1, 1))
    )
    parts = np.arange(2 * pes * half).reshape(2 * pes, half)
    positions = [np.concatenate([parts[pe], parts[-1 - pe]]) for pe in range(pes)]

    def main(world, q, k, v):
        return ops.ring_attention(q, k, v, True, order="zigzag")

    results = on_each_pe(device, main, *([x[:, :, at] for at in positions] for x in (q, k, v)))
    expected = ops_checks.attention(q, k, v, True)[0]
    for result, at in zip(results, positions):
        assert_close(result, expected[:, :, at], BF16, roundings=3)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("pes", "heads"), [(4, 1), (6, 2), (3, 7)])
def test_a_ring_reuses_its_slots_in_any_order_of_blocks(pes, heads, causal):
    q, k, v = (noise(i, 1, count * heads, pes * 130, 16) for i, count in enumerate((2, 1, 1)))

    def main(world):
        mine = (world.array(np.split(x, pes, axis=2)[world.my_pe]) for x in (q, k, v))
        return ops.ring_attention(*mine, causal).numpy()

    out = np.concatenate(ct.comm.run(main, pes, "cpu", check=True, seed=pes), axis=2)
    assert_close(out, ops_checks.attention(q, k, v, causal)[0], np.float32, roundings=3)


@pytest.mark.broad
def test_ring_attention_with_any_number_of_queries(device):
    qs, (k, v) = [noise(n, 1, 2, n, 16) for n in (0, 140)], noise(1, 2, 1, 1, 60, 16)

    def main(world, q, k, v):
        return [ops.ring_attention(q, k, v) for _ in range(2)][-1]

    results = on_each_pe(device, main, qs, *(np.split(x, 2, axis=2) for x in (k, v)))
    for result, q in zip(results, qs):
        assert_close(result, ops_checks.attention(q, k, v, False)[0], np.float32, roundings=3)


def test_all_gather_matmul_can_keep_the_gathered_rows(device):
    a, b = integers(1, 3, 2, 5, 3, 16), integers(2, 2, 16, 8)

    def main(world, b, *steps):  # The third call is a replay.
        pairs = zip(steps[:3], steps[3:])
        return [(ops.all_gather_matmul(x, b, out_gathered=kept), kept) for x, kept in pairs]

    for pe, found in enumerate(on_each_pe(device, main, b, *a, *np.zeros((3, 2, 10, 3, 16), "f4"))):
        for (product, kept), whole in zip(found, a.reshape(3, 10, 3, 16)):
            assert_exact(kept, whole, np.float32)
            assert_exact(product, whole @ b[pe], np.float32)
