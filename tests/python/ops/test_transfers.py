"""`broadcast`, `send` and `recv`, and the reductions that only some dtypes have."""

import numpy as np
import pytest
from ops_checks import BF16, assert_exact, cases, integers, noise, on_each_pe

import tilewire as ct
from tilewire import ops
from tilewire.ops import _joint_tilings


@pytest.mark.parametrize(
    ("pes", "shape", "dtype"), cases([(3, (7, 9001), BF16)], [(2, (0, 3), np.int8)])
)
def test_broadcast(device, pes, shape, dtype):
    xs = noise(1, pes, *shape, dtype=dtype)

    def main(world):
        x = world.array(xs[world.my_pe])
        return ops.broadcast(x, 1, max_sms=2), ops.broadcast(x, 0, max_sms=2, out=x)

    for first, second in on_each_pe(device, lambda world, _: main(world), xs):
        assert_exact(first, xs[1], dtype)
        assert_exact(second, xs[0], dtype)


def test_arrays_arrive_in_order_while_a_member_stays_out(device):
    lengths = [5, 0, 300_000, 5, 5, 5, 4097]  # The third is more than the buffer holds.
    xs = [noise(i, 3, length) for i, length in enumerate(lengths)]

    def main(world, *_):
        arrays = [world.array(x[world.my_pe]) for x in xs]
        if world.my_pe == 1:
            ops.connect()
        for x in arrays:
            if world.my_pe == 0:
                ops.send(x, 2)
            elif world.my_pe == 2:
                assert ops.recv(x, 0) is x
        return arrays

    for x, _, idle, received in zip(xs, *on_each_pe(device, main, xs[0])):
        assert_exact(idle, x[1], np.float32)
        assert_exact(received, x[0], np.float32)


def test_a_ring_of_strided_arrays_needs_no_set_up():
    def main(world):
        out = np.zeros((4, 6), np.int16)
        ops.send(np.arange(12, dtype=np.int16).reshape(3, 4).T + world.my_pe, (world.my_pe + 1) % 3)
        ops.recv(out[:, :3], (world.my_pe - 1) % 3)
        return out[1].tolist()

    expected = [[1 + left, 5 + left, 9 + left, 0, 0, 0] for left in (2, 0, 1)]
    assert ct.comm.run(main, 3, check=True) == expected


@pytest.mark.parametrize(
    ("main", "error", "why"),
    [
        (lambda pe, x: ops.recv(x[1:], 0) if pe else ops.send(x, 1), Exception, "another size"),
        (lambda pe, x: ops.send(x, pe), ValueError, "another member"),
        (lambda pe, x: ops.broadcast(x, 2), ValueError, "root is 2, but the members are 0 to 1"),
        (lambda pe, x: ops.broadcast(x, pe), Exception, "disagree"),
        (lambda pe, x: ops.all_reduce(x, "xor"), TypeError, "not float64"),
        (lambda pe, x: ops.all_reduce(x.astype(int), "avg"), TypeError, "not int64"),
    ],
)
def test_misuse_is_an_error(main, error, why):
    with pytest.raises(error, match=why):
        ct.comm.run(lambda world: main(world.my_pe, np.ones(4)), 2, "cpu")


@pytest.mark.parametrize("is_large", cases([False], [True]))
def test_a_mean_does_not_overflow_and_bits_combine(device, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(_joint_tilings, "SMALL_EXCHANGE_BYTES", -1)
        monkeypatch.setattr(_joint_tilings, "SMALL_REDUCTION_BYTES", -1)
    xs, bits = (
        (integers(1, 3, 6, 50) * 1024 + 49152).astype(np.float16),
        integers(2, 3, 9, dtype=np.int8),
    )

    def main(world, x, y):
        return ops.all_reduce(x, "avg"), ops.reduce_scatter(x, "avg"), ops.all_reduce(y, "xor")

    mean = xs.astype(np.float32).sum(0) / np.float32(3)
    for pe, (whole, part, mixed) in enumerate(on_each_pe(device, main, xs, bits)):
        assert_exact(whole, mean, np.float16)
        assert_exact(part, mean[2 * pe : 2 * pe + 2], np.float16)
        assert_exact(mixed, np.bitwise_xor.reduce(bits), np.int8)
