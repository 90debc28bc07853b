"""Puts and gets of whole arrays, and waits for several flags."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pe_checks import PES, checked_on_each_pe, launch, right_neighbour, values_of

import tilewire as ct


@ct.kernel
def put_slice(dst, src, flags, to, start, count):
    part = dst.slice(0, to, to + count)
    ct.comm.put_array(
        part, src.slice(0, start, start + count), right_neighbour(), signal=(flags, 0)
    )
    ct.comm.wait(flags, 0, ct.comm.epoch(flags))


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_a_slice_of_any_length_and_offset_is_put(device, dtype):
    @checked_on_each_pe(device, 2)
    def main(world):
        src, flags = world.array(values_of(world.my_pe, 20_000, dtype)), world.zeros(1, ct.int32)
        for to, start, count in [
            (0, 0, 0),
            (3, 3, 1),
            (1, 17, 19_001),
            (2, 1, 2500),
            (0, 0, 20_000),
        ]:
            dst, expected = world.zeros(20_000, dtype), np.zeros(20_000, dtype)
            launch(world, put_slice, dst, src, flags, to, start, count)
            expected[to : to + count] = values_of(1 - world.my_pe, 20_000, dtype)[start:][:count]
            assert_array_equal(dst.numpy(), expected)


@ct.kernel
def get_all(dst, src):
    ct.comm.get_array(dst, src, right_neighbour())


@pytest.mark.parametrize(
    "select",
    [lambda x: x, lambda x: x[1:, 2:37, 5:140], lambda x: x[1, ::3].T, lambda x: x[0, :, 7]],
    ids=["whole", "box", "transposed", "column"],
)
def test_a_view_of_any_strides_is_got(device, select):
    shape = 3, 40, 150

    @checked_on_each_pe(device, 2)
    def main(world):
        src, dst = world.array(values_of(world.my_pe, shape)), world.zeros(shape, ct.int32)
        launch(world, get_all, select(dst), select(src))
        expected = np.zeros(shape, np.int32)
        select(expected)[...] = select(values_of(1 - world.my_pe, shape))
        assert_array_equal(dst.numpy(), expected)


def test_arrays_of_two_shapes_are_refused_at_the_users_line(device):
    def main(world):
        launch(world, get_all, world.zeros((4, 8), ct.int32), world.zeros((4, 9), ct.int32))
        world.synchronize()

    with pytest.raises(RuntimeError, match=r"(?s)differ along axis 1.*test_whole_arrays.py"):
        ct.comm.run(main, 2, device.comm)


@ct.kernel
def gather_as_it_comes(inbox, flags, seen, indices, total):
    me = ct.comm.my_pe()
    for pe in range(ct.comm.n_pes()):
        ct.comm.put(inbox, me, 1 << me, pe, signal=(flags, me))
    count = ct.comm.wait_some(flags, indices, 1, skip=seen)
    while count > 0:
        for i in range(count):
            pe = ct.load(indices, i, ())
            ct.store(seen, pe, 1)
            ct.store(total, 0, ct.load(total, 0, ()) + ct.load(inbox, pe, ()))
        count = ct.comm.wait_some(flags, indices, 1, skip=seen)
    ct.store(total, 1, ct.astype(ct.comm.test_all(flags, 1), ct.int32))
    ct.store(total, 2, ct.astype(ct.comm.test_all(flags, 2), ct.int32))
    ct.store(total, 3, ct.comm.test_some(flags, indices, inbox, "lt"))


def test_a_block_takes_each_message_once_as_it_comes(device):
    @checked_on_each_pe(device)
    def main(world):
        *arrays, total = (world.zeros(PES, ct.int32) for _ in range(5))
        launch(world, gather_as_it_comes, *arrays, total)
        assert total.numpy().tolist() == [2**PES - 1, 1, 0, PES - 1]


@ct.kernel
def gather_all(inbox, flags, out):
    me = ct.comm.my_pe()
    for pe in range(ct.comm.n_pes()):
        ct.comm.put(inbox, me, me + 1, pe, signal=(flags, me))
    ct.comm.wait_all(flags, 1)
    ct.comm.copy_array(out, inbox)


def test_a_wait_for_all_acquires_each(device):
    @checked_on_each_pe(device)
    def main(world):
        *arrays, out = (world.zeros(PES, ct.int32) for _ in range(3))
        launch(world, gather_all, *arrays, out)
        assert out.numpy().tolist() == list(range(1, PES + 1))
