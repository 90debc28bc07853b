"""`ops.all_reduce` reads symmetric arrays in place, if the members find that all have them."""

import numpy as np
import pytest
from ops_checks import BF16, assert_exact, cases, fetch, integers, on_each_pe, wide

import tilewire as ct
from tilewire import ops
from tilewire.ops import _all_reduce, _all_reduce_direct, _joint_tilings
from tilewire.ops._call import Call

LENGTH = 9001


@pytest.fixture(autouse=True)
def all_are_worth_asking(monkeypatch):
    monkeypatch.setattr(_joint_tilings, "MOST_INDIRECT_BYTES", -1)


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(_joint_tilings, "SMALL_REDUCTION_BYTES", -1)


# From two symmetric arrays of two rows, a plain vector and the PE, each gives `x` and `out`.
SHARED = {
    "both": lambda a, b, plain, pe: (a[1], b[0]),
    "in place": lambda a, b, plain, pe: (a[1], a[1]),
    "a new out": lambda a, b, plain, pe: (a[0], None),
    "one plain out": lambda a, b, plain, pe: (a[0], b[0] if pe else None),
    "another out": lambda a, b, plain, pe: (a[0], b[pe % 2]),
}
UNSHARED = {
    "one plain x": lambda a, b, plain, pe: (a[0] if pe else plain, b[0]),
    "another part": lambda a, b, plain, pe: (a[pe % 2], b[0]),
    "another array": lambda a, b, plain, pe: ((a, b)[pe % 2][0], None),
    "other strides": lambda a, b, plain, pe: (a.reshape(-1)[:: 1 + pe % 2][:LENGTH], b[0]),
    "one in place": lambda a, b, plain, pe: (a[0], b[0] if pe else a[0]),
    "none": lambda a, b, plain, pe: (plain, None),
}


def reduce_placed(device, choose, xs, op="sum"):
    def main(world, plain):
        a, b = (world.zeros((2, LENGTH), xs.dtype) for _ in range(2))
        x, out = choose(a, b, plain, world.my_pe)
        if x is not plain:
            x.copy_from(xs[world.my_pe])
        result = fetch(ops.all_reduce(x, op, max_sms=2, out=out)).copy()
        if x is not plain:
            x.copy_from(0)  # No member may still be reading it.
        return result

    return on_each_pe(device, main, xs)


@pytest.mark.parametrize(
    ("pes", "name"),
    cases(
        [(3, "one plain out"), (2, "one plain x")],
        [(3, name) for name in SHARED | UNSHARED if name != "one plain out"] + [(2, "both")],
    ),
)
def test_any_mix_of_places(device, any_size, pes, name):
    xs = integers(1, pes, LENGTH, dtype=BF16)
    for result in reduce_placed(device, (SHARED | UNSHARED)[name], xs):
        assert_exact(result, wide(xs).sum(0), BF16)


@pytest.mark.parametrize(
    ("op", "dtype", "combine"),
    cases(
        [("avg", np.float16, np.mean)],
        [("max", np.float64, np.max), ("xor", np.int8, np.bitwise_xor.reduce)],
    ),
)
@pytest.mark.parametrize("name", cases(["in place"], ["a new out", "none"]))
def test_other_ops(device, name, op, dtype, combine):
    xs = integers(1, 4, LENGTH, dtype=dtype)
    for result in reduce_placed(device, (SHARED | UNSHARED)[name], xs, op):
        assert_exact(result, combine(xs, axis=0), dtype)


@pytest.mark.parametrize("name", SHARED)
def test_a_shared_x_is_not_staged(monkeypatch, name):
    """The kernel is compiled anew, with direct ways that give their own number."""

    def marking(number):
        def mark(x, out, *_):
            ct.store(out, (0,), ct.full((1,), number, out.dtype))

        return mark

    monkeypatch.setattr(_all_reduce_direct, "reduce_between_symmetric", marking(1))
    monkeypatch.setattr(_all_reduce_direct, "reduce_and_fetch", marking(2))
    monkeypatch.setattr(
        _all_reduce, "direct_kernel", ct.kernel(_all_reduce.direct_kernel._function)
    )

    def main(world):
        a, b = (world.zeros((2, 8), ct.int32) for _ in range(2))
        x, out = SHARED[name](a, b, None, world.my_pe)
        return fetch(ops.all_reduce(x, out=out))[0]

    assert ct.comm.run(main, 2, "cpu") == [1 if name in ("both", "in place") else 2] * 2


def test_the_arrays_of_other_teams_count_as_plain():
    def main(world):
        row, column = world.split_2d(2)
        x = row.array(np.full(100, world.my_pe, np.int32))
        return [ops.all_reduce(x, team=team).numpy()[-1] for team in (world, column, row)]

    assert ct.comm.run(main, 4, "cpu") == [[6, 2, 1], [6, 4, 1], [6, 2, 5], [6, 4, 5]]


def test_a_plan_is_replayed_only_at_its_own_place(monkeypatch):
    planned, start = [], Call.__init__
    monkeypatch.setattr(Call, "__init__", lambda *args: (planned.append(1), start(*args))[1])
    xs = integers(1, 2, 3, 64)

    def main(world):
        x, out, me = world.array(xs[world.my_pe]), np.empty(64, np.float32), world.my_pe
        for _ in range(4):
            for rows in [(0, 0), (1, 1), (0, 1), (2, 0)]:
                total = ops.all_reduce(x[rows[me]], out=out)
                assert_exact(total, xs[0, rows[0]] + xs[1, rows[1]], np.float32)

    ct.comm.run(main, 2, "cpu")
    assert len(planned) <= 2 * (2 + 3) + 2


def test_direct_refuses_a_plain_x():
    with pytest.raises(ct.comm.CommError, match="needs an x that is symmetric"):
        ct.comm.run(lambda _: ops.all_reduce(np.zeros(4), algorithm="direct"), 2, "cpu")


def test_members_that_disagree_get_an_error(device):
    def main(world):
        x = world.zeros(64, ct.float32)
        ops.all_reduce(x, out=x)  # Otherwise the workspace's growth would tell, and not the kernel.
        return ops.all_reduce(x, ["sum", "max"][world.my_pe], out=x).numpy()

    with pytest.raises(RuntimeError, match="the PEs disagree"):
        ct.comm.run(main, 2, device.comm)
