"""`ct.scheduler`. Integer inputs make the sums exact, so a step that is lost or doubled shows."""

import dataclasses
import random
import re

import numpy as np
import pytest
from devices import Cpu
from ops_checks import integers, noise, wide

import tilewire as ct
from tilewire._scratch import allocate
from tilewire.ops._matmul import matmul_kernel
from tilewire.scheduler import Schedule

ZERO = ct.PaddingMode.ZERO


@ct.kernel
def accumulate(
    work: ct.scheduler.Work, a, b, c, tile: ct.Constant[tuple], strip: ct.Constant[tuple]
):
    """Adds to `c`, so that an element whose epilogue runs twice is wrong."""
    tk = tile[2]

    def summed(row, column, steps, tm, tn):
        sums = ct.zeros((tm, tn), ct.float32)
        for k in steps:
            x = ct.load(a, (row, k), (tm, tk), padding_mode=ZERO)
            sums = ct.mma(x, ct.load(b, (k, column), (tk, tn), padding_mode=ZERO), sums)
        return sums

    def mainloop(row, column, steps, strip_at=None):
        sums = summed(row, column, steps, *tile[:2])
        if strip_at is None:
            return sums
        shape = (strip[0], tile[1]) if strip[0] else (tile[0], strip[1])
        return sums, summed(*strip_at, steps, *shape)

    def epilogue(row, column, sums):
        ct.store(c, (row, column), ct.load(c, (row, column), sums.shape) + sums)

    ct.scheduler.run(work, mainloop, epilogue)


def product(device, schedule, a, b):
    c = device.zeros(schedule.shape[:2])
    args = device.array(a), device.array(b), c, schedule.tile, schedule.strip
    schedule.launch(device.stream, accumulate, args)
    device.synchronize()
    return device.numpy(c)


def check(device, schedule, dtype=np.float32):
    m, n, k = schedule.shape
    a, b = integers(1, m, k, dtype=dtype), integers(2, k, n, dtype=dtype)
    np.testing.assert_array_equal(product(device, schedule, a, b), wide(a) @ wide(b), str(schedule))


def test_split_k_and_stream_k(device):
    whole = Schedule((136, 200, 400), (64, 128, 64))
    for schedule in whole.split_k(5), whole.stream_k(4), Schedule(whole.shape, whole.tile, 5, 3):
        check(device, schedule, np.float16)


@pytest.mark.parametrize("strip", [(0, 0), (16, 0), (0, 32)])
def test_any_schedule_covers_each_step_once(strip):
    dice = random.Random(0)
    for _ in range(100):
        shape = dice.randrange(300), dice.randrange(300), dice.randrange(100)
        whole = Schedule(shape, (64, 128, 8), group=dice.randint(1, 4), strip=strip)
        tiles = dice.randint(0, whole.tiles) if whole.steps else 0
        shares = dice.randint(1, tiles * whole.steps) if tiles else 0
        by_hand = dataclasses.replace(whole, split_tiles=tiles, shares=shares)
        for schedule in by_hand, whole.stream_k(dice.randint(1, 9)), whole.split_k(3):
            check(Cpu(), schedule)


def test_the_bits_do_not_depend_on_which_block_ends_last(device):
    a, b = noise(1, 100, 1024, dtype=np.float16), noise(2, 1024, 136, dtype=np.float16)
    schedule = Schedule((100, 136, 1024), (64, 128, 64)).stream_k(23)
    assert len({product(device, schedule, a, b).tobytes() for _ in range(4)}) == 1


def test_stream_k_splits_only_the_last_wave():
    whole = Schedule((4097, 4104, 4104), (128, 256, 64))
    hybrid = whole.stream_k(132)
    assert (whole.tiles, hybrid.split_tiles, hybrid.blocks) == (561, 33, 5 * 132)
    assert whole.stream_k(187) == whole.split_k(1) == whole


def test_the_swizzle_goes_down_groups_of_rows():
    order = [ct.scheduler.swizzle(number, 3, 2, group=2) for number in range(6)]
    assert order == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]


@pytest.mark.parametrize(
    ("columns", "strip", "splits"), [(256, (0, 0), 2), (128, (32, 0), 1), (128, (0, 64), 1)]
)
def test_the_mainloop_keeps_its_pipeline(columns, strip, splits):
    x = np.zeros((512, 512), np.float16)
    schedule = Schedule((512,) * 3, (128, columns, 64), strip=strip).split_k(splits)
    (_, work), *_ = schedule._launches(lambda *layout: allocate(*layout, None, 0))
    args = work, x, x, x.copy(), (*schedule.tile, False), strip, (), ((), (), (), 0)
    code = ct.inspect(matmul_kernel, args)
    assert not code.remarks and not code.spilled_bytes
    assert min(map(int, re.findall(r"stages=(\d)", code.lowered_ir))) >= 4
    assert "cp.async.bulk.tensor" in code.ptx and "wgmma.wait_group.sync.aligned 1" in code.ptx


WHOLE = Schedule((64, 128, 64), (64, 128, 8))
X = np.zeros((128, 128), np.float32)


@ct.kernel
def unannotated(work, x):
    ct.scheduler.run(work, None, None)


def launch(schedule, tile=WHOLE.tile):
    schedule.launch(None, accumulate, (X, X, X.copy(), tile, (0, 0)))


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda: Schedule((1, -1, 1), WHOLE.tile), ValueError, "shape must be three sizes"),
        (lambda: Schedule(WHOLE.shape, (64, 96, 8)), ValueError, "three powers of two"),
        (lambda: dataclasses.replace(WHOLE, strip=(8, 8)), ValueError, "strip must be"),
        (lambda: dataclasses.replace(WHOLE, strip=(64, 0)), ValueError, "strip must be"),
        (lambda: dataclasses.replace(WHOLE, strip=(0, 24)), ValueError, "strip must be"),
        (lambda: Schedule(WHOLE.shape, WHOLE.tile, 2, 2), ValueError, "from 0 to 1, not 2"),
        (lambda: Schedule(WHOLE.shape, WHOLE.tile, 1, 9), ValueError, "cannot make 9 shares"),
        (lambda: Schedule((1 << 14,) * 3, (8, 8, 8)).split_k(2), ValueError, "the limit is 2"),
        (lambda: WHOLE.stream_k(0), ValueError, "workers must be at least 1"),
        (lambda: WHOLE.launch(None, accumulate, ()), TypeError, "needs an array"),
        (lambda: WHOLE.launch(None, unannotated, (X,)), ct.TileError, "as ct.scheduler.Work"),
        (lambda: launch(WHOLE, (32, 128, 8)), ct.TileError, "of the schedule's shape"),
        (
            lambda: launch(dataclasses.replace(WHOLE, dtype=ct.int32).split_k(2)),
            ct.TileError,
            "the schedule's dtype is int32",
        ),
    ],
)
def test_bad_input_is_refused(action, error, text):
    with pytest.raises(error, match=text):
        action()
