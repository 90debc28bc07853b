"""`all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all` and `all_reduce_rms_norm`."""

import numpy as np
import ops_checks
import pytest
from ops_checks import (
    BF16,
    E4M3,
    E5M2,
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
from tilewire.ops import _joint_tilings

COMBINE = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


@pytest.fixture
def all_are_large(monkeypatch):
    """Small arrays take the paths of large ones."""
    monkeypatch.setattr(_joint_tilings, "SMALL_EXCHANGE_BYTES", -1)
    monkeypatch.setattr(_joint_tilings, "SMALL_REDUCTION_BYTES", -1)


@pytest.fixture(params=["small", "large"])
def any_size(request):
    if request.param == "large":
        request.getfixturevalue("all_are_large")


@pytest.mark.parametrize("algorithm", ["lamport", "one_shot", "two_shot", "multimem"])
@pytest.mark.parametrize(
    ("pes", "shape", "dtype", "max_sms"),
    cases(
        [(3, (7, 9001), BF16, 2)],
        [
            (1, (5000,), np.float32, None),
            (2, (), np.float64, None),
            (4, (0, 3), np.float16, None),
            (4, (600_001,), np.float32, 1),
            (2, (3, 50), np.int16, None),
        ],
    ),
)
def test_all_reduce(device, algorithm, pes, shape, dtype, max_sms):
    xs = noise(1, pes, *shape, dtype=dtype)

    def main(world, x):
        return ops.all_reduce(x, algorithm=algorithm, max_sms=max_sms)

    # Every algorithm adds in the order of the PEs, and rounds once.
    total = sum(xs.astype(np.float32) if xs.dtype.name.endswith("float16") else xs)
    for result in on_each_pe(device, main, xs):
        assert_exact(result, np.asarray(total), dtype)


@pytest.mark.broad
@pytest.mark.parametrize("algorithm", ["lamport", "two_shot"])
@pytest.mark.parametrize(("op", "dtype"), [("prod", np.int64), ("min", BF16), ("max", np.int8)])
def test_all_reduce_in_place_with_other_ops(device, algorithm, op, dtype):
    xs = integers(1, 3, 40, 66, dtype=dtype)

    def main(world, _):
        whole = world.array(xs[world.my_pe])
        view = whole[:, 1::3].T
        assert ops.all_reduce(view, op, algorithm=algorithm, out=view) is view
        return whole

    for x, result in zip(xs, on_each_pe(device, main, xs)):
        expected = x.copy()
        expected[:, 1::3] = COMBINE[op].reduce(xs)[:, 1::3]
        assert_exact(result, expected, dtype)


def with_a_nan_on_each_pe():
    xs = noise(1, 3, 6, 50)
    xs[[0, 1, 2], [1, 3, 5], [7, 8, 9]] = np.nan
    return xs


@pytest.mark.parametrize("algorithm", ["lamport", "one_shot", "two_shot"])
@pytest.mark.parametrize("op", cases(["max"], ["min"]))
def test_the_extremes_of_an_all_reduce_keep_nan(device, algorithm, op):
    xs = with_a_nan_on_each_pe()
    for result in on_each_pe(device, lambda _, x: ops.all_reduce(x, op, algorithm=algorithm), xs):
        assert_exact(result, COMBINE[op].reduce(xs), np.float32)


@pytest.mark.parametrize("op", cases(["min"], ["max"]))
def test_the_extremes_of_a_reduce_scatter_keep_nan(device, any_size, op):
    xs = with_a_nan_on_each_pe().astype(BF16)
    results = on_each_pe(device, lambda _, x: ops.reduce_scatter(x, op), xs)
    assert_exact(np.concatenate(results), COMBINE[op].reduce(wide(xs)), BF16)


@pytest.mark.parametrize("algorithm", ["lamport", "one_shot", "two_shot", "multimem"])
def test_integer_sums_wrap_in_every_algorithm(algorithm):
    main = lambda _: ops.all_reduce(np.int8([100]), algorithm=algorithm).item()
    assert ct.comm.run(main, 2, "cpu") == [-56, -56]


@pytest.mark.parametrize("algorithm", cases(["two_shot"], ["lamport", "one_shot"]))
def test_members_that_differ_in_max_sms_get_an_error(device, algorithm):
    def main(world, x):
        return ops.all_reduce(x, algorithm=algorithm, max_sms=1 + world.my_pe)

    with pytest.raises((ct.comm.CommError, RuntimeError), match="disagree|equal grids"):
        on_each_pe(device, main, noise(1, 2, 20_000))


def test_a_member_that_alone_grows_the_workspace_names_its_operation():
    def main(world):
        ops.all_reduce(np.zeros((1 << 18) + world.my_pe, np.float32))

    with pytest.raises(ct.comm.DeadlockError, match=r"for ops\.all_reduce, .*\(262145,\)"):
        ct.comm.run(main, 2, "cpu")


def test_members_that_grow_the_workspace_for_different_calls_are_shown_both():
    def main(world):
        ops.broadcast(np.zeros(5 + world.my_pe, np.float32), 0)

    with pytest.raises(ct.comm.CommError, match=r"disagree(?=.*\(5,\))(?=.*\(6,\))"):
        ct.comm.run(main, 2, "cpu")


MISPLACED = {
    "another part": lambda a, b, pe: (a[64 * pe :][:64], b[:64]),
    "another array": lambda a, b, pe: ((a, b)[pe][:64], b[64:]),
    "other strides": lambda a, b, pe: (a[:: 1 + pe][:64], b[:64]),
    "one in place": lambda a, b, pe: (a[:64], (a, b)[pe][:64]),
}


@pytest.mark.parametrize("choose", MISPLACED.values(), ids=MISPLACED)
def test_a_direct_all_reduce_of_different_places_is_an_error(device, choose):
    def main(world):
        x, out = choose(world.zeros(128, ct.float32), world.zeros(128, ct.float32), world.my_pe)
        return ops.all_reduce(x, algorithm="direct", out=out).numpy()

    with pytest.raises(RuntimeError, match="the PEs disagree"):
        ct.comm.run(main, 2, device.comm)


def test_all_reduce_between_symmetric_arrays(device):
    xs = integers(1, 3, 20_001, dtype=BF16)

    def main(world, _):
        x, out = world.array(xs[world.my_pe]), world.empty(20_001, BF16)
        ops.all_reduce(x, algorithm="direct", out=out, max_sms=2)
        return ops.all_reduce(out, algorithm="direct", out=out)

    for result in on_each_pe(device, main, xs):
        assert_exact(result, 3 * wide(xs).sum(0), BF16)


@pytest.mark.parametrize(
    ("pes", "shape", "dtype"),
    cases(
        [(3, (6, 5001), np.float16)], [(1, (3,), np.int32), (4, (0, 2), BF16), (2, (8, 0), BF16)]
    ),
)
def test_gather_scatter_and_all_to_all(device, any_size, pes, shape, dtype):
    xs = integers(1, pes, *shape, dtype=dtype)

    def main(world, x):
        return [each(x, max_sms=2) for each in (ops.all_gather, ops.reduce_scatter, ops.all_to_all)]

    for pe, (gathered, reduced, exchanged) in enumerate(on_each_pe(device, main, xs)):
        parts = [np.split(x, pes)[pe] for x in xs]
        assert_exact(gathered, np.concatenate(xs), dtype)
        assert_exact(reduced, wide(parts).sum(0), dtype)
        assert_exact(exchanged, np.concatenate(parts), dtype)


@pytest.mark.broad
@pytest.mark.parametrize("dtype", [np.bool_, E4M3, BF16, np.float64])
def test_a_gather_keeps_every_bit(device, any_size, dtype):
    bits = np.random.default_rng(0).integers(
        0, 2 if dtype is np.bool_ else 256, (2, 4, 8), np.uint8
    )
    if dtype is not np.bool_:
        bits[:, 0], bits[:, 1] = 255, [0, 128] * 4
    xs = bits.view(dtype)[:, ::-1]
    for result in on_each_pe(device, lambda _, x: ops.all_gather(x), xs):
        assert result.tobytes() == xs.tobytes()


@pytest.mark.parametrize(
    ("table", "row"),
    cases(
        [([[3, 0, 150], [0, 0, 0], [70, 0, 1]], (3, 100))],
        [([[0, 0], [0, 0]], (4,)), ([[5]], ()), ([[1, 2], [2, 0]], (20_000,))],
    ),
)
def test_all_to_all_with_counts(device, table, row):
    table = np.int32(table)
    xs = [noise(pe, sum(counts) + pe, *row, dtype=BF16) for pe, counts in enumerate(table)]
    outs = [np.full((rows + 2, *row), 7, BF16) for rows in table.sum(0)]

    def main(world, x, counts, _):
        out = world.array(np.full((table.sum() + 2, *row), 7, BF16))[: len(outs[world.my_pe])]
        return ops.all_to_all(x, counts, out=out, max_sms=2)

    for pe, (rows, counts) in enumerate(on_each_pe(device, main, xs, table, outs)):
        parts = [np.split(x, np.cumsum(sent))[pe] for x, sent in zip(xs, table)]
        assert_exact(rows, np.concatenate([*parts, outs[pe][:2]]), BF16)
        assert_exact(counts, table[:, pe], np.int32)


@pytest.mark.parametrize(
    ("shape", "dtype", "out_dtype"),
    cases(
        [((7, 600), BF16, None)],
        [
            ((2, 3, 100), np.float16, E4M3),
            ((3, 100), BF16, E5M2),
            ((75, 4000), BF16, None),
            ((2, 40_000), np.float32, None),
            ((0, 8), np.float32, None),
        ],
    ),
)
def test_all_reduce_rms_norm(device, any_size, shape, dtype, out_dtype):
    xs, residuals = noise(1, 2, 3, *shape, dtype=dtype)
    weights, scales = noise(2, 3, shape[-1], dtype=dtype), np.float32([[2], [0.5], [2**-15]])

    def main(world, x, residual, weight, scale):
        options = {"out_dtype": out_dtype, "scale": scale} if out_dtype else {"max_sms": 2}
        return ops.all_reduce_rms_norm(x, residual, weight, 0.25, **options)

    for pe, (normed, summed) in enumerate(on_each_pe(device, main, xs, residuals, weights, scales)):
        total = sum(xs.astype(np.float32)).astype(dtype).astype(np.float32)
        assert_exact(summed, total + residuals[pe].astype(np.float32), dtype)
        expected = ops_checks.rms_norm(summed, weights[pe], 0.25)
        if out_dtype:
            most = 448 if out_dtype is E4M3 else 57344
            expected = np.clip(expected / scales[pe], -most, most)
        assert_close(normed, expected, out_dtype or dtype, roundings=1)


def test_all_reduce_rms_norm_in_place(any_size):
    xs, residual = noise(1, 4, 9, 50), noise(2, 9, 50)

    def main(world):
        pair = xs[world.my_pe].copy(), residual.copy()
        ops.all_reduce_rms_norm(*pair, out=pair)
        return pair

    for normed, summed in ct.comm.run(main, 4, "cpu"):
        assert_close(summed, wide(xs).sum(0) + residual, np.float32)
        assert_close(normed, ops_checks.rms_norm(summed, 1, 1e-6), np.float32)
