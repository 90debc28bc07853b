import numpy as np
import pytest
from ops_checks import BF16, E4M3, assert_close, assert_exact, cases, noise, on_each_pe, wide

import tilewire as ct
from tilewire import ops

EXPERTS = 3  # on each PE


def random_ids(seed, tokens, k, pes):
    """Some choose nothing, and some the same expert twice."""
    return np.random.default_rng(seed).integers(-1, pes * EXPERTS, (tokens, k), np.int32)


def all_to_one(seed, tokens, k, pes):
    return np.full((tokens, k), pes * EXPERTS - 2, np.int64)


def none(seed, tokens, k, pes):
    return np.full((tokens, k), -1, np.int32)


def after_the_trip(x, wire):
    """Each token is scaled so that its largest element is the largest of the 8-bit float."""
    factor = 448 / np.abs(x.astype(np.float32)).max(1, keepdims=True, initial=2.0**-100)
    return (x * factor).astype(wire).astype(np.float32) * (1 / factor)


def layer(x, ids, weights, gate_up, down):
    out = np.zeros(x.shape)
    for expert in range(len(down)):
        gate, up = np.split(wide(x) @ wide(gate_up[expert]), 2, axis=1)
        share = (wide(weights) * (ids == expert)).sum(1, keepdims=True)
        out += share * (gate / (1 + np.exp(-gate)) * up @ wide(down[expert]))
    return out


@pytest.mark.parametrize(
    ("tokens", "k", "route", "sizes", "dtype", "wire"),
    cases(
        [((21, 0, 5), 3, random_ids, (72, 40), BF16, None)],
        [
            ((9, 3, 14, 0, 7), 2, random_ids, (24, 16), BF16, None),
            ((300, 271), 2, all_to_one, (24, 136), np.float16, None),
            ((301, 190), 40, random_ids, (16, 16), np.float32, None),
            ((70, 50), 2, random_ids, (2100, 16), BF16, None),
            ((4, 4), 2, none, (16, 16), BF16, None),
            ((0, 0), 1, none, (16, 16), BF16, None),
            ((9,), 8, random_ids, (8200, 5), np.float32, None),
            ((10, 7, 0, 3), 4, random_ids, (128, 32), BF16, E4M3),
        ],
    ),
)
def test_matches_numpy(device, tokens, k, route, sizes, dtype, wire):
    pes, (width, inner) = len(tokens), sizes
    xs = [noise(pe, count, width, dtype=dtype) for pe, count in enumerate(tokens)]
    ids = [route(pe, count, k, pes) for pe, count in enumerate(tokens)]
    weights = [noise(pe + 9, count, k) for pe, count in enumerate(tokens)]
    gate_up = (noise(20, pes * EXPERTS, width, 2 * inner) / width**0.5).astype(dtype)
    down = (noise(21, pes * EXPERTS, inner, width) / inner**0.5).astype(dtype)

    def main(world, *arrays):
        return [ops.moe(*arrays, max(tokens), dispatch_dtype=wire) for _ in range(2)]

    results = on_each_pe(
        device, main, xs, ids, weights, np.split(gate_up, pes), np.split(down, pes)
    )
    for (first, second), x, *choices in zip(results, xs, ids, weights):
        x = after_the_trip(x, wire).astype(dtype) if wire else x
        assert_close(first, layer(x, *choices, gate_up, down), dtype, roundings=8 + width // 100)
        assert first.tobytes() == second.tobytes()


def test_sizes_may_be_numpy_integers():
    x, ids, weights = noise(1, 5, 16), random_ids(2, 5, 2, 1), noise(3, 5, 2)
    experts = noise(4, EXPERTS, 16, 16), noise(5, EXPERTS, 8, 16)

    def main(_):
        sent = ops.moe_dispatch(x, ids, weights, np.int8(EXPERTS), np.int32(300))
        return sent.offsets[-1], ops.moe(x, ids, weights, *experts, np.int64(300))

    ((rows, result),) = ct.comm.run(main, 1, "cpu")
    assert rows == (ids >= 0).sum()
    assert_close(result, layer(x, ids, weights, *experts), np.float32, roundings=8)


def test_members_may_differ_in_max_rows_and_in_their_experts_width(device):
    tokens, inner, rooms = 256, (8, 256), (16, None)
    xs, weights = noise(1, 2, tokens, 512, dtype=BF16), noise(2, 2, tokens, 2)
    ids = np.ones((2, tokens, 2), np.int32)
    ids[0, :9, 0] = 0
    gate_up = [(noise(3, 1, 512, 2 * i) / 32).astype(BF16) for i in inner]
    down = [noise(4, 1, i, 512, dtype=BF16) for i in inner]

    def main(world, *arrays):
        return ops.moe(*arrays, tokens, max_rows=rooms[world.my_pe])

    results = on_each_pe(device, main, xs, ids, weights, gate_up, down)
    for result, *mine in zip(results, xs, ids, weights):
        assert_close(
            result, layer(*mine, [*gate_up[0], *gate_up[1]], [*down[0], *down[1]]), BF16, 8
        )


def in_blocks(x, rows):
    """`x` in 8 bits, the scales of its blocks of so many rows x 128, and what those stand for."""
    blocks = wide(x).reshape(*x.shape[:-2], -1, rows, x.shape[-1] // 128, 128)
    scales = (np.abs(blocks).max((-3, -1), keepdims=True) / 448).astype(np.float32)
    narrow = (blocks / scales).astype(np.float32).astype(E4M3)
    return narrow.reshape(x.shape), scales[..., 0, :, 0], (wide(narrow) * scales).reshape(x.shape)


def test_weights_of_8_bits_take_block_scales(device):
    width, inner, tokens = 256, 128, 11
    # Neighbouring blocks differ so much that a wrong scale would show.
    sizes = 4.0 ** np.random.default_rng(0).integers(-1, 2, (2 * EXPERTS, 2, 2))
    sizes = sizes.repeat(128, 1).repeat(128, 2)
    xs = (noise(1, 2, tokens, width) * np.repeat([1, 8], 128)).astype(BF16)
    gate_up = in_blocks(noise(2, 2 * EXPERTS, width, 2 * inner) * sizes / 64, 128)
    down = in_blocks(noise(3, 2 * EXPERTS, inner, width) * sizes[:, :inner], 128)
    ids, weights = [random_ids(pe, tokens, 2, 2) for pe in range(2)], noise(4, 2, tokens, 2)

    def main(world, x, ids, weights, gate_up, down, first, second):
        return ops.moe(
            x, ids, weights, gate_up, down, tokens, gate_up_scales=first, down_scales=second
        )

    mine = (np.split(x, 2) for x in (gate_up[0], down[0], gate_up[1], down[1]))
    for out, x, *choices in zip(
        on_each_pe(device, main, xs, ids, weights, *mine), xs, ids, weights
    ):
        expected = layer(in_blocks(x, 1)[2], *choices, gate_up[2], down[2])
        # What is left is the hidden rows' rounding to 8 bits.
        assert np.linalg.norm(wide(out) - expected) < 0.04 * np.linalg.norm(expected)


def test_a_layer_drops_no_token_in_silence(device):
    def main(world, x, ids, weights, gate_up, down):
        return ops.moe(x, ids, weights, gate_up, down, 4, max_rows=7)

    tokens = noise(1, 2, 4, 16), np.zeros((2, 4, 1), np.int32), noise(2, 2, 4, 1)
    with pytest.raises(RuntimeError, match="more rows are routed to this PE than max_rows"):
        on_each_pe(device, main, *tokens, noise(3, 2, 1, 16, 16), noise(4, 2, 1, 8, 16))


@pytest.mark.broad
@pytest.mark.parametrize("wire", [None, E4M3])
def test_the_halves_fit_grouped_matmul(device, wire):
    xs, weights = noise(1, 2, 6, 32, dtype=BF16), noise(2, 2, 6, 2)
    xs[0, 0] = 0
    ids = [random_ids(pe, 6, 2, 2) for pe in range(2)]
    experts = noise(3, 2, EXPERTS, 16, 32, dtype=wire or BF16).swapaxes(2, 3)

    def main(world, x, ids, weights, w, ones):
        sent = ops.moe_dispatch(x, ids, weights, EXPERTS, 8, dispatch_dtype=wire)
        scales = {"scale_a": sent.scales, "scale_b": ones} if wire else {}
        rows = ops.grouped_matmul(sent.rows, w, sent.offsets, **scales, out_dtype=np.float32)
        return ops.moe_combine(rows, sent), sent.offsets

    results = on_each_pe(device, main, xs, ids, weights, experts, np.ones((2, 1, 1), np.float32))
    counts = np.bincount(np.ravel(ids) + 1, minlength=2 * EXPERTS + 1)[1:].reshape(2, EXPERTS)
    for pe, (out, offsets) in enumerate(results):
        chosen = wide(np.concatenate(experts))[ids[pe]]
        x = after_the_trip(xs[pe], wire) if wire else xs[pe]
        expected = np.einsum("th,tk,tkhn->tn", wide(x), weights[pe] * (ids[pe] >= 0), chosen)
        assert np.abs(out - expected).max() < 1e-3 * np.abs(expected).max()
        assert_exact(offsets, counts[pe].cumsum(), np.int32)


def test_places_give_the_order_of_the_rows_and_set_it(device):
    xs, weights = noise(1, 2, 5, 16), noise(2, 2, 5, 3)
    ids = np.array([random_ids(pe, 5, 3, 2) for pe in range(2)])
    orders = np.full((2, 2, 6, 3), -1, np.int32)
    for pe, order in enumerate(orders):  # An expert's last choice comes first.
        here = np.flatnonzero(ids // EXPERTS == pe)[::-1]
        here = here[np.argsort(ids.flat[here], kind="stable")]
        order[np.unravel_index(here, ids.shape)] = range(len(here))

    def main(world, x, ids, weights, order):
        both = [ops.moe_dispatch(x, ids, weights, EXPERTS, 6, places=p) for p in (None, order)]
        return [(sent.rows, sent.places, ops.moe_combine(sent.rows, sent)) for sent in both]

    for pe, both in enumerate(on_each_pe(device, main, xs, ids, weights, orders)):
        for rows, places, y in both:
            np.testing.assert_array_equal(places < 0, orders[pe] < 0)
            np.testing.assert_array_equal(
                rows[places[places >= 0]], xs[np.nonzero(places >= 0)[:2]]
            )
            assert_close(y, wide(xs[pe]) * (weights * (ids >= 0))[pe].sum(1)[:, None], np.float32)
        np.testing.assert_array_equal(places, orders[pe])


def test_the_places_of_other_ids_are_an_error(device):
    def main(world, x, ids, weights):
        places = ops.moe_dispatch(x, ids, weights, EXPERTS, 4).places
        return ops.moe_dispatch(x, ids[::-1], weights, EXPERTS, 4, places=places).rows

    ids = np.int32([[[0], [0], [1], [1]]] * 2)
    with pytest.raises(RuntimeError, match="places puts a choice outside the rows of its expert"):
        on_each_pe(device, main, noise(1, 2, 4, 16), ids, noise(2, 2, 4, 1))


@pytest.mark.parametrize(
    ("expert", "text"),
    [
        (0, "more rows are routed to this PE than max_rows"),
        (6, "an expert id"),
        (-2, "an expert id"),
    ],
)
def test_no_token_is_dropped_in_silence(device, expert, text):
    def main(world, x, ids, weights):
        return ops.moe_dispatch(x, ids, weights, EXPERTS, 4, max_rows=7).offsets

    ids = np.full((2, 4, 1), expert, np.int32)
    with pytest.raises(RuntimeError, match=text):
        on_each_pe(device, main, noise(1, 2, 4, 16), ids, noise(2, 2, 4, 1))
