"""Moves of values between threads, on tiles from one element to more than registers hold."""

import numpy as np
import pytest
from cuda_kernels import ZERO, Int
from numpy.testing import assert_array_equal
from raw_cuda import aligned_copy

import tilewire as ct

SHAPES = [
    (1, 1),
    (1, 2),
    (4, 1),
    (2, 16),
    (8, 8),
    (64, 2),
    (1, 4096),
    (32, 64),
    (128, 128),
    (256, 512),
]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=str)


def noise(shape, dtype=np.int32):
    return aligned_copy(np.random.default_rng(0).integers(-100, 100, shape).astype(dtype))


def blank(shape, dtype=np.int32):
    return aligned_copy(np.full(shape, 111, dtype))


@ct.kernel
def transpose(x, y, m: Int, n: Int):
    tile = ct.load(x, (ct.bid(0), ct.bid(1)), (m, n))
    ct.store(y, (ct.bid(1), ct.bid(0)), ct.transpose(tile))


@shapes
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
def test_transpose_of_ragged_arrays(device, shape, dtype):
    m, n = shape
    x, y = noise((m + 16, n + 16), dtype), blank((n + 16, m + 16), dtype)
    device.run((ct.cdiv(m + 16, m), ct.cdiv(n + 16, n)), transpose, x, y, m, n)
    assert_array_equal(y, x.T)


@ct.kernel
def centre(x, y, best, m: Int, n: Int):
    tile = ct.load(x, (0, 0), (m, n))
    rows, columns = ct.sum(tile, 1, keepdims=True), ct.max(tile, 0, keepdims=True)
    ct.store(y, (0, 0), tile - rows * columns + ct.min(tile))
    ct.store(best, (0,), ct.argmax(tile, 1))


@shapes
def test_reductions_broadcast_back(device, shape):
    x, y, best = noise(shape), blank(shape), blank(shape[:1])
    device.run((1,), centre, x, y, best, *shape)
    assert_array_equal(y, x - x.sum(1, keepdims=True) * x.max(0, keepdims=True) + x.min())
    assert_array_equal(best, x.argmax(1))


@ct.kernel
def prefixes(x, y, m: Int, n: Int):
    ct.store(y, (0, 0), ct.cumsum(ct.cumsum(ct.load(x, (0, 0), (m, n)), 1), 0, reverse=True))


@shapes
def test_scans(device, shape):
    x, y = noise(shape), blank(shape)
    device.run((1,), prefixes, x, y, *shape)
    assert_array_equal(y, x.cumsum(1)[::-1].cumsum(0)[::-1])


@ct.kernel
def rearrange(x, y, which, m: Int, n: Int):
    tile = ct.load(x, (0, 0), (m, n))
    tall = ct.cat((tile, ct.transpose(tile).reshape((m, n))), 0)
    part = ct.extract(tall, (which, 0), (m, n))
    ct.store(y, (0, 0), ct.insert(tall, (1 - which, 0), part + 1))


@shapes
def test_cat_reshape_extract_and_insert(device, shape):
    x, y = noise(shape), blank((2 * shape[0], shape[1]))
    device.run((1,), rearrange, x, y, 1, *shape)
    assert_array_equal(y, np.concatenate([x.T.reshape(shape) + 1, x.T.reshape(shape)]))


@ct.kernel
def shift_in_place(x, n: Int):
    for _ in range(3):
        at = ct.arange(n, dtype=ct.int32)
        ct.store(
            x, (0,), ct.gather(x, (at * 5 + 1) % n) + ct.load(x, (0,), (n,), padding_mode=ZERO)
        )


@pytest.mark.parametrize("n", [1, 8, 256, 4096])
def test_a_block_sees_its_own_stores_whichever_thread_made_them(device, n):
    x = noise(n)
    expected = x.copy()
    for _ in range(3):
        expected = expected[(np.arange(n) * 5 + 1) % n] + expected
    device.run((1,), shift_in_place, x, n)
    assert_array_equal(x, expected)


@ct.kernel
def take_tickets(counters, tickets, n: Int):
    ct.store(tickets, (ct.bid(0),), ct.atomic_add(counters, ct.arange(n, dtype=ct.int32), 1))


@pytest.mark.parametrize("n", [1, 4, 64, 1024])
def test_an_atomic_happens_once_however_many_threads_hold_its_element(device, n):
    counters, tickets = np.zeros(n, np.int32), blank(5 * n)
    device.run((5,), take_tickets, counters, tickets, n)
    assert_array_equal(counters, 5)
    assert_array_equal(np.sort(tickets.reshape(5, n), 0), np.tile(np.arange(5)[:, None], n))
