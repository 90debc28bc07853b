"""WGMMAs are ordered from their dependences, and each is awaited where it is first needed."""

import re

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import ZERO, Int, product, small_integers

import tilewire as ct


@ct.kernel
def attention_backward(q, k, v, d_out, d_q, d_k, d_v, keys: Int, queries: Int, width: Int):
    """Its five products, with a cheap and exact stand-in for the softmax."""
    own_k, own_v = (
        ct.load(k, (ct.bid(0), 0), (keys, width)),
        ct.load(v, (ct.bid(0), 0), (keys, width)),
    )
    sum_k = sum_v = ct.zeros((keys, width), ct.float32)
    zeros = ct.zeros((keys, queries), ct.float32)
    for i in range(q.shape[0] // queries):
        rows = ct.load(q, (i, 0), (queries, width))
        weights = ct.where(ct.mma(own_k, ct.transpose(rows), zeros) > 0, 1.0, 0.0)
        gradient = ct.load(d_out, (i, 0), (queries, width))
        sum_v = ct.mma(weights.astype(q.dtype), gradient, sum_v)
        d_scores = (weights * ct.mma(own_v, ct.transpose(gradient), zeros)).astype(q.dtype)
        sum_k = ct.mma(d_scores, rows, sum_k)
        part = ct.mma(ct.transpose(d_scores), own_k, ct.zeros((queries, width), ct.float32))
        ct.store(d_q, (ct.bid(0), i, 0), part.reshape((1, queries, width)))
    ct.store(d_k, (ct.bid(0), 0), sum_k)
    ct.store(d_v, (ct.bid(0), 0), sum_v)


@ct.kernel
def key_gradients(q, k, v, d_out, d_q, d_k, d_v, keys: Int, queries: Int, width: Int):
    """The same without d_q, so that two products only accumulate. It counts in elements."""
    own_k, own_v = (
        ct.load(k, (ct.bid(0), 0), (keys, width)),
        ct.load(v, (ct.bid(0), 0), (keys, width)),
    )
    sum_k = sum_v = ct.zeros((keys, width), ct.float32)
    zeros = ct.zeros((keys, queries), ct.float32)
    for first in range(0, q.shape[0], queries):
        rows = ct.load(q, (first // queries, 0), (queries, width))
        weights = ct.where(ct.mma(own_k, ct.transpose(rows), zeros) > 0, 1.0, 0.0)
        gradient = ct.load(d_out, (first // queries, 0), (queries, width))
        sum_v = ct.mma(weights.astype(q.dtype), gradient, sum_v)
        d_scores = (weights * ct.mma(own_v, ct.transpose(gradient), zeros)).astype(q.dtype)
        sum_k = ct.mma(d_scores, rows, sum_k)
    ct.store(d_k, (ct.bid(0), 0), sum_k)
    ct.store(d_v, (ct.bid(0), 0), sum_v)


def backward_arguments(length, keys, queries, width):
    q, d_out = (small_integers((length, width), np.float16, seed) for seed in (0, 1))
    k, v = (small_integers((2 * keys, width), np.float16, seed) for seed in (2, 3))
    d_q = np.zeros((2, length, width), np.float32)
    d_k, d_v = (np.full(k.shape, np.nan, np.float32) for _ in range(2))
    return q, k, v, d_out, d_q, d_k, d_v, keys, queries, width


def schedule_of(kernel, arguments):
    """The innermost loop's products, as "mma", and its waits, as how many stay in flight."""
    raw_cuda.require_nvrtc()
    found = ct.inspect(kernel, arguments, arch="sm_90a")
    assert found.spilled_bytes == 0
    assert not re.findall(r"C75\d\d.*", found.log), "ptxas serialised or fenced the WGMMAs"
    products = re.findall(r"^( *).*= wgmma ", found.lowered_ir, re.MULTILINE)
    steps = re.findall(rf"^{max(products)}(?:%.* = )?wgmma(.*)", found.lowered_ir, re.MULTILINE)
    return [
        int(re.search(r"pending=(\d+)|$", step)[1] or 0) if step.startswith("_wait") else "mma"
        for step in steps
    ]


@pytest.mark.parametrize("width", [64, 128])
def test_five_products_stay_in_flight(width):
    schedule = schedule_of(attention_backward, backward_arguments(256, 128, 64, width))
    # Both scores are issued at once, and d_v runs beside the arithmetic on the second.
    assert schedule == ["mma", "mma", 1, "mma", 1, "mma", "mma", 0]


def test_products_that_only_accumulate_run_an_iteration_late():
    schedule = schedule_of(key_gradients, backward_arguments(256, 128, 64, 64))
    assert schedule[:6] == ["mma", "mma", "mma", "mma", 3, 2]


@pytest.mark.parametrize("kernel", [attention_backward, key_gradients])
@pytest.mark.parametrize(("length", "keys"), [(64, 64), (448, 64), (192, 128)])
def test_gradients(device, kernel, length, keys):
    arguments = q, k, v, d_out, d_q, d_k, d_v, *_ = backward_arguments(length, keys, 64, 64)
    device.run((2,), kernel, *arguments)
    weights = product(k, q.T) > 0
    d_scores = weights * product(v, d_out.T)
    np.testing.assert_array_equal(d_v, product(weights, d_out))
    np.testing.assert_array_equal(d_k, product(d_scores, q))
    if kernel is attention_backward:
        np.testing.assert_array_equal(d_q.sum(0), product(d_scores.T, k))


def add_step(total, a, b, k):
    x = ct.load(a, (ct.bid(0), k), (128, 64), padding_mode=ZERO)
    return ct.mma(x, ct.load(b, (k, 0), (64, 128), padding_mode=ZERO), total)


@ct.kernel
def while_loop(a, b, c, steps):
    total, k = ct.zeros((128, 128), ct.float32), 0
    while k < steps:
        total = add_step(total, a, b, k)
        k += 1
    ct.store(c, (ct.bid(0), 0), total)


@ct.kernel
def breaks(a, b, c, steps):
    total, k = ct.zeros((128, 128), ct.float32), 0
    while True:
        if k == steps:
            break
        total = add_step(total, a, b, k)
        k += 1
    ct.store(c, (ct.bid(0), 0), total)


@ct.kernel
def continues(a, b, c, steps):
    total = ct.zeros((128, 128), ct.float32)
    for k in range(3 * steps):
        if k % 3 == 1:
            continue
        total = add_step(total, a, b, k - k // 3 - k % 3 // 2)
    ct.store(c, (ct.bid(0), 0), total)


@ct.kernel
def counts_down(a, b, c, steps):
    total = ct.zeros((128, 128), ct.float32)
    for k in range(steps - 1, -1, -min(1 + steps, 1)):
        total = add_step(total, a, b, k)
    ct.store(c, (ct.bid(0), 0), total)


LOOPS = [while_loop, breaks, continues, counts_down]


def loop_arguments(steps):
    a, b = small_integers((384, 896), np.float16), small_integers((896, 128), np.float16, 1)
    return a, b, np.full((384, 128), np.nan, np.float32), steps


@pytest.mark.parametrize("kernel", LOOPS)
def test_a_loop_of_any_shape_leaves_its_product_in_flight(kernel):
    assert schedule_of(kernel, loop_arguments(1)) == ["mma", 1]


@pytest.mark.parametrize("kernel", LOOPS)
@pytest.mark.parametrize("steps", [0, 1, 7])
def test_loops_of_any_shape(device, kernel, steps):
    arguments = a, b, c, _ = loop_arguments(steps)
    device.run((3,), kernel, *arguments)
    depth = 64 * steps * (2 if kernel is continues else 1)
    np.testing.assert_array_equal(c, product(a[:, :depth], b[:depth]))


@ct.kernel
def near_the_largest_integer(q, k, v, out, start, stop):
    total = ct.zeros((64, 64), ct.float32)
    rows = ct.load(q, (0, 0), (64, 64))
    for _ in range(start, stop, 64):
        scores = ct.mma(rows, ct.load(k, (0, 0), (64, 64)), ct.zeros((64, 64), ct.float32))
        total = ct.mma(scores.astype(v.dtype), ct.load(v, (0, 0), (64, 64)), total)
    ct.store(out, (0, 0), total)


def test_a_skewed_loop_whose_second_iteration_would_overflow(device):
    q, k, v = (small_integers((64, 64), np.float16, seed) for seed in range(3))
    out = np.zeros((64, 64), np.float32)
    device.run((1,), near_the_largest_integer, q, k, v, out, 2**31 - 10, 2**31 - 1)
    np.testing.assert_array_equal(out, product(product(q, k), v))


def tile(array, row, column=0):
    return ct.load(array, (row, column), (64, 64))


@ct.kernel
def scan_of_a_pair(q, k, v, out, steps):
    total = running = ct.zeros((64, 64), ct.float32)
    rows = tile(q, 0)
    for j in range(steps):
        scores = ct.mma(rows, tile(k, j), ct.zeros((64, 64), ct.float32))
        highest, sums = ct.scan(
            (scores.astype(v.dtype), scores),
            1,
            lambda a, b, c, d: (ct.maximum(a, c), b + d),
            (-1000.0, 0.0),
        )
        running += sums
        total = ct.mma(highest, tile(v, j), total)
    ct.store(out, (0, 0), total + running)


def test_a_skewed_factor_is_one_of_two_results(device):
    q, k, v = (small_integers((64, 64), np.float16, seed) for seed in range(3))
    out = np.zeros((64, 64), np.float32)
    device.run((1,), scan_of_a_pair, q, k, v, out, 1)
    scores = product(q, k)
    expected = product(np.maximum.accumulate(scores, 1), v) + scores.cumsum(1)
    np.testing.assert_array_equal(out, expected)
