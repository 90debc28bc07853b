"""Every operation takes strides past int32, in any one of its arrays or in all of them."""

import mmap

import numpy as np
import pytest
from ops_checks import fetch, integers

import tilewire as ct
from tilewire import ops
from tilewire._core import Array

LONG = 2**31 + 64


def spread(array, sign=1):
    """A copy whose first axis has a long stride. Pages that nothing touches take no memory."""
    step = LONG * array.itemsize
    last = (len(array) - 1) * step
    no_reserve = 0x4000
    memory = mmap.mmap(-1, last + array[0].nbytes, mmap.MAP_PRIVATE | no_reserve)
    strides = step, *array.strides[1:]
    copy = np.ndarray(array.shape, array.dtype, memory, strides=strides)[::sign]
    copy[...] = array
    return copy


def floats(*shapes):
    return [integers(seed, *shape, dtype=np.float16) for seed, shape in enumerate(shapes)]


def plus(tile, bias):
    return tile + bias


def product(operation):
    return lambda a, b, scale, bias, out: operation(
        a, b, scale_b=scale, epilogue=plus, epilogue_args=[bias], out=out
    )


def halves_of_moe(x, ids, weights, out):
    sent = ops.moe_dispatch(x, ids, weights, 2, 2)
    return ops.moe_combine(sent.rows, sent, out=out)


def last_is_out(operation):
    return lambda *arrays: operation(*arrays[:-1], out=arrays[-1])


SCALE, IDS = integers(9, 8), np.int32([[0, 3], [1, 2]])
HEADS = floats(*[(2, 2, 3, 16)] * 4)
# The last array of each is `out`.
CASES = {
    "matmul": (product(ops.matmul), [*floats((2, 4), (4, 8)), SCALE, *floats((2, 8), (2, 8))]),
    "batches": (last_is_out(ops.matmul), floats((2, 3, 4), (2, 4, 8), (2, 3, 8))),
    "grouped_matmul": (
        last_is_out(ops.grouped_matmul),
        [*floats((3, 4), (2, 4, 8)), np.int32([1, 3]), *floats((3, 8))],
    ),
    "lists": (
        lambda a, b, out: ops.grouped_matmul([a], [b], out=[out]),
        floats((2, 4), (4, 8), (2, 8)),
    ),
    "attention": (last_is_out(ops.attention), HEADS),
    "decoding": (
        last_is_out(ops.attention),
        floats((2, 2, 1, 16), *[(2, 1, 600, 16)] * 2, (2, 2, 1, 16)),
    ),
    "paged_attention": (
        lambda *x: ops.paged_attention(*x[:5], q_offsets=x[5], out=x[6]),
        [
            *floats((2, 2, 16), *[(2, 3, 1, 16)] * 2),
            IDS % 2,
            *np.int32([[5, 2], [1, 2]]),
            *floats((2, 2, 16)),
        ],
    ),
    "attention_backward": (
        lambda *x: ops.attention_backward(*x[:6], True, out=(x[6], None, None)),
        [*HEADS, HEADS[0], integers(5, 2, 2, 3), HEADS[0]],
    ),
    "rms_norm_backward": (
        lambda *x: ops.rms_norm_backward(*x[:3], out=(x[3], None)),
        floats((2, 8), (2, 8), (8,), (2, 8)),
    ),
    "ring_attention": (last_is_out(ops.ring_attention), HEADS),
    "rms_norm": (last_is_out(ops.rms_norm), floats((2, 3, 8), (8,), (2, 3, 8))),
    "layer_norm": (last_is_out(ops.layer_norm), floats((2, 8), (8,), (8,), (2, 8))),
    "softmax": (lambda x, out: ops.softmax(x, 0, out=out), floats((2, 8), (2, 8))),
    "all_reduce": (last_is_out(ops.all_reduce), floats((2, 8), (2, 8))),
    "all_gather": (last_is_out(ops.all_gather), floats((2, 8), (4, 8))),
    "reduce_scatter": (last_is_out(ops.reduce_scatter), floats((4, 8), (2, 8))),
    "all_to_all": (last_is_out(ops.all_to_all), floats((2, 8), (2, 8))),
    "uneven": (last_is_out(ops.all_to_all), [*floats((4, 8)), np.int32([2, 2]), *floats((4, 8))]),
    "all_reduce_rms_norm": (
        lambda x, residual, weight, out: ops.all_reduce_rms_norm(
            x, residual, weight, out=(out, None)
        ),
        floats((2, 8), (2, 8), (8,), (2, 8)),
    ),
    "all_gather_matmul": (
        product(ops.all_gather_matmul),
        [*floats((2, 4), (4, 8)), SCALE, *floats((4, 8), (4, 8))],
    ),
    "matmul_reduce_scatter": (
        product(ops.matmul_reduce_scatter),
        [*floats((4, 4), (4, 8)), SCALE, *floats((2, 8), (2, 8))],
    ),
    "matmul_all_reduce": (
        product(ops.matmul_all_reduce),
        [*floats((2, 4), (4, 8)), SCALE, *floats((2, 8), (2, 8))],
    ),
    "moe": (
        lambda *arrays: ops.moe(*arrays[:5], 2, out=arrays[5]),
        [*floats((2, 8)), IDS, *floats((2, 2), (2, 8, 8), (2, 4, 8), (2, 8))],
    ),
    "moe_halves": (halves_of_moe, [*floats((2, 8)), IDS, *floats((2, 2), (2, 8))]),
}


@pytest.mark.parametrize("name", CASES)
def test_long_strides_change_no_result(name):
    operation, arrays = CASES[name]

    def result(chosen, sign=1):
        placed = [spread(x, sign) if i in chosen else x.copy() for i, x in enumerate(arrays)]
        operation(*placed)
        return placed[-1]

    def main(world):
        expected, everything = result(()), range(len(arrays))
        assert not np.array_equal(expected, arrays[-1])
        for i in everything:  # Only one PE's arrays are long.
            np.testing.assert_array_equal(result([i] if world.my_pe else []), expected)
        np.testing.assert_array_equal(result(everything, sign=-1), expected)

    ct.comm.run(main, 2, "cpu")


def test_a_gpu_takes_a_long_stride(gpu):
    """Of 8-bit elements, so that it spans 2 GiB."""
    a, b = integers(1, 2, 16, 32, dtype=np.int8), integers(2, 2, 32, 16, dtype=np.int8)

    def main(world):
        memory = world.empty((LONG + a[0].size,), ct.int8)
        long = Array(memory._address, ct.int8, a.shape, (LONG, 32, 1), memory._gpu, False)
        ops.all_gather(world.array(a), out=long)
        return fetch(ops.matmul(long, world.array(b)))

    np.testing.assert_array_equal(ct.comm.run(main, 1, "cuda")[0], a.astype(np.int32) @ b)


def test_an_axis_past_int32_is_refused_with_a_remedy():
    a, b = (np.broadcast_to(np.float16(1), shape) for shape in [(1, 2**31), (2**31, 1)])
    with pytest.raises(ValueError, match="matmul: an axis has 2147483648 elements.* split the"):
        ops.matmul(a, b)
