"""`ct.launch`: the arrays and values it takes, what it refuses, and when it compiles."""

import dataclasses
import enum
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import tilewire as ct


def copy_rows(source, target):
    at = (ct.bid(0), ct.bid(1))
    ct.store(target, at, ct.load(source, at, (8, 16)))


def fill(out, value):
    ct.store(out, (ct.bid(0),), ct.full((16,), value, out.dtype))


copy_kernel = ct.kernel(copy_rows)
fill_kernel = ct.kernel(fill)


def grid_for(array):
    return ct.cdiv(array.shape[0], 8), ct.cdiv(array.shape[1], 16)


def numbers(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def compiles(kernel):
    return len(kernel._variants)


VIEWS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[2:19:2, 4:31:3],
    "misaligned": lambda x: x[:, 1:],
    "reversed": lambda x: x[::-1, ::-1],
    "one row": lambda x: x[3:4],
    "one column": lambda x: x[:, 5:6],
    "new axis": lambda x: x[None, :, 2],
    "empty": lambda x: x[:0, 1:],
}


@pytest.mark.parametrize("select", VIEWS.values(), ids=VIEWS)
def test_a_view_is_read_and_written_in_place(device, select):
    values = numbers(20, 36)
    source, target = device.array(values), device.zeros(values.shape)
    views = device.view(source, select), device.view(target, select)
    device.launch(grid_for(select(values)), copy_kernel, *views)
    expected = np.zeros_like(values)
    select(expected)[...] = select(values)
    np.testing.assert_array_equal(device.numpy(target), expected)


def test_a_stride_of_zero_repeats(device):
    row = numbers(24)
    repeated = device.view(device.array(row), lambda x: np.broadcast_to(x, (10, 24)))
    out = device.zeros((10, 24))
    device.launch((2, 2), copy_kernel, repeated, out)
    np.testing.assert_array_equal(device.numpy(out), np.tile(row, (10, 1)))


def test_an_array_of_rank_zero(device):
    @ct.kernel
    def double(x):
        ct.store(x, (), ct.load(x, (), ()) * 2)

    x = np.array(21, np.int32)
    device.run((), double, x)
    assert x == 42


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.uint16, np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
def test_dtypes(device, dtype):
    source = (numbers(8, 16) % 3).astype(dtype)
    target = np.zeros_like(source)
    device.run((1,), copy_kernel, source, target)
    assert target.tobytes() == source.tobytes()


def test_arrays_past_two_to_the_31_elements():
    @ct.kernel
    def mark_corner(x):
        ct.store(x, (x.shape[0] - 1, x.shape[1] - 1), ct.full((1, 1), 7, ct.int8))

    @ct.kernel
    def mark_end(x: ct.IndexedWithInt64):
        ct.scatter(x, x.shape[0] - 1, ct.int8(9))

    huge = np.zeros((2**16 + 1, 2**15), np.int8)  # Only the pages that are touched get memory.
    ct.launch(None, (1,), mark_corner, (huge,))
    assert huge[-1, -1] == 7
    ct.launch(None, (1,), mark_end, (huge.reshape(-1),))
    assert huge[-1, -1] == 9
    with pytest.raises(OverflowError, match=r'"out" of fill\(\).*extent.*IndexedWithInt64'):
        ct.launch(None, (1,), fill_kernel, (huge.reshape(-1), 1))


def test_numbers(device):
    @ct.kernel
    def gather(ints, floats, flag, small, large: ct.ScalarInt64, real, from_numpy):
        ct.scatter(ints, 0, ct.astype(flag, ct.int64))
        ct.scatter(ints, 1, small)
        ct.scatter(ints, 2, large)
        ct.scatter(ints, 3, from_numpy)
        ct.scatter(floats, 0, real)

    ints, floats = np.zeros(4, np.int64), np.zeros(1, np.float64)
    device.run((1,), gather, ints, floats, True, -(2**31), -(2**40), 0.1, np.int64(5))
    assert ints.tolist() == [1, -(2**31), -(2**40), 5]
    assert floats[0] == np.float32(0.1)


@dataclasses.dataclass(frozen=True)
class Scaled:
    array: object
    factors: tuple


def test_tuples_lists_and_dataclasses(device):
    @ct.kernel
    def total(parts, scaled, rest: tuple[ct.Array, ct.Constant[int]]):
        out, size = rest
        result = ct.load(scaled.array, (0,), (size,)) * scaled.factors[0] + scaled.factors[1]
        for i in range(len(parts)):
            result += ct.load(parts[i], (0,), (size,), padding_mode=ct.PaddingMode.ZERO)
        ct.store(out, (0,), result)

    values, out = numbers(8), device.zeros(8)
    scaled = Scaled(device.array(values), (2.0, 1))
    for count in (1, 3, 300):
        parts = [device.array(values)] * count + [device.array(values[:4])]
        device.launch((1,), total, parts, scaled, (out, 8))
        expected = values * (2 + count) + 1 + np.where(values <= 4, values, 0)
        np.testing.assert_array_equal(device.numpy(out), expected)
    assert compiles(total) == 1


def test_values_and_lengths_never_recompile(device):
    kernel = ct.kernel(fill)
    for length, value in [(16, 1), (1, 0), (1000, 16), (17, -5), (0, 3)]:
        out = np.zeros(length, np.int32)
        device.run((ct.cdiv(length, 16),), kernel, out, value)
        assert (out == value).all()
    assert compiles(kernel) == 1


def test_an_axis_of_one_element_does_not_recompile():
    kernel = ct.kernel(copy_rows)
    row = numbers(16)
    odd_stride = np.lib.stride_tricks.as_strided(row, (1, 16), (12, 4))
    for source in (numbers(5, 16), numbers(1, 16), row[None], odd_stride, numbers(0, 16)):
        target = np.zeros(source.shape, np.float32)
        ct.launch(None, (1,), kernel, (source, target))
        np.testing.assert_array_equal(target, source)
    assert compiles(kernel) == 1


def test_facts_about_an_array():
    def facts(array):
        found = copy_kernel._describe((array, array))[0]
        return found.aligned, found.unit_strides, found.aligned_strides

    x = numbers(8, 12)
    assert facts(x) == (True, 0b10, 0b01)
    assert facts(x.T) == (True, 0b01, 0b10)
    assert facts(x[:, 1:]) == (False, 0b10, 0b01)
    assert facts(x[::-1, ::4]) == (True, 0, 0b10)
    assert facts(numbers(8, 13)) == (True, 0b10, 0)
    assert facts(np.broadcast_to(x[0], (8, 12))) == (True, 0b10, 0)
    shared = copy_kernel._describe(([x, x[:, 1:], numbers(8, 13)], x))[0].element
    assert (shared.aligned, shared.unit_strides, shared.aligned_strides) == (False, 0b10, 0)


class Mode(enum.IntEnum):
    ONE = 1


def test_each_constant_compiles_once():
    @ct.kernel
    def ignore(value: ct.Constant):
        pass

    distinct = [1, 1.0, True, Mode.ONE, np.int16(1), 0.0, -0.0, np.float16(0.0), np.float16(-0.0)]
    distinct += [float("nan"), 2**63, "1", None, ct.int32, (1,), ((1,),), Scaled(1, ()), ()]
    for value in distinct * 2:
        ct.launch(None, (1,), ignore, (value,))
    assert compiles(ignore) == len(distinct)


def test_static_extents_are_compiled_in():
    annotation = ct.ArrayAnnotation(static_shape_dims=(-1,))

    @ct.kernel
    def negate(x: "Annotated[ct.Array, annotation]"):
        ct.store(x, (ct.bid(0), 0), -ct.load(x, (ct.bid(0), 0), (1, x.shape[1])))

    for shape in [(2, 8), (5, 8), (2, 16)]:
        x = numbers(*shape)
        ct.launch(None, shape[:1], negate, (x,))
        np.testing.assert_array_equal(x, -numbers(*shape))
    assert compiles(negate) == 2
    with pytest.raises(ValueError, match="axis -1, but the array has rank 0"):
        ct.launch(None, (1,), negate, (np.zeros(()),))


def test_threads_share_one_compile(device):
    kernel = ct.kernel(fill)
    outs = [device.zeros(64, np.int32) for _ in range(8)]
    together = threading.Barrier(len(outs))

    def launch_many(i):
        together.wait()
        for step in range(20):
            device.launch((4,), kernel, outs[i], 100 * i + step)

    with ThreadPoolExecutor(len(outs)) as pool:
        list(pool.map(launch_many, range(len(outs))))
    for i, out in enumerate(outs):
        assert (device.numpy(out) == 100 * i + 19).all()
    assert compiles(kernel) == 1


@ct.kernel
def spin(flag):
    while ct.atomic_add(flag, 0, 0) == 0:
        pass


def test_ctrl_c_ends_a_launch_on_the_cpu():
    flag = np.ones(1, np.int32)
    ct.launch(None, (1,), spin, (flag,))
    flag[0] = 0
    # The timer needs the GIL, so this also shows that the launch gives it up.
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        ct.launch(None, (1,), spin, (flag,))


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_dlpack_array():
    out = np.zeros(32, np.int32)
    ct.launch(None, (1,), fill_kernel, (OnlyDlpack(out[::2]), 3))
    assert out.tolist() == [3, 0] * 16


def test_the_cuda_array_interface(gpu):
    out = gpu.zeros(32, np.int32)

    class EveryOther:
        def __init__(self, read_only):
            self.__cuda_array_interface__ = {
                "version": 3,
                "data": (out.address, read_only),
                "shape": (16,),
                "strides": (8,),
                "typestr": "<i4",
            }

    gpu.launch((1,), fill_kernel, EveryOther(read_only=False), 3)
    assert gpu.numpy(out).tolist() == [3, 0] * 16
    with pytest.raises(ValueError, match="read-only"):
        gpu.launch((1,), fill_kernel, EveryOther(read_only=True), 3)


def test_torch_tensors_on_the_host():
    torch = pytest.importorskip("torch")
    source = torch.randn(16, 8, dtype=torch.bfloat16, requires_grad=True).T
    target = torch.nn.Parameter(torch.zeros(8, 16, dtype=torch.bfloat16))
    ct.launch(None, (1,), copy_kernel, (source, target))
    assert torch.equal(source, target)
    with pytest.raises(ValueError, match='"source".*cannot be shared'):
        ct.launch(None, (1,), copy_kernel, (torch.zeros(8, 16, device="meta"), target))


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack])
def test_a_read_only_array_is_only_read(wrap):
    frozen, out = numbers(8, 16), np.zeros((8, 16), np.float32)
    frozen.flags.writeable = False
    ct.launch(None, (1,), copy_kernel, (wrap(frozen), out))
    np.testing.assert_array_equal(out, frozen)
    with pytest.raises(ValueError, match=r'"target" of copy_rows\(\).*read-only'):
        ct.launch(None, (1,), copy_kernel, (out, wrap(frozen)))


def test_arrays_on_two_devices(gpu):
    with pytest.raises(ValueError, match='"target".*on cpu, but an earlier array is on cuda:0'):
        gpu.launch((1,), copy_kernel, gpu.zeros((8, 16)), numbers(8, 16))


@pytest.mark.parametrize("stream", [None, "default", 1.0, True])
def test_a_gpu_needs_a_stream(gpu, stream):
    with pytest.raises(TypeError, match="needs a torch, CuPy or Numba stream"):
        ct.launch(stream, (1,), fill_kernel, (gpu.zeros(16), 1))


def test_a_cooperative_grid_must_be_resident(gpu):
    kernel, out = ct.kernel(fill, cooperative=True), gpu.zeros(32)
    gpu.launch((2,), kernel, out, 1)
    assert (gpu.numpy(out) == 1).all()
    with pytest.raises(ValueError, match=r"1000000 blocks, but only \d+ can be resident"):
        gpu.launch((1000, 1000), kernel, out, 1)


class Point(NamedTuple):
    x: int


@dataclasses.dataclass
class Thawed:
    x: int


OUT = np.zeros(16, np.int32)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (2**31, OverflowError, "ScalarInt64"),
        (2**64, OverflowError, "64 bits"),
        ("text", TypeError, "ct.Constant"),
        (None, TypeError, "ct.Constant"),
        ({}, TypeError, "not dict"),
        ((1, (2, 3j)), TypeError, "item 1: item 1: .* not complex"),
        (Point(1), TypeError, "subclass of tuple"),
        (Thawed(1), TypeError, "frozen"),
        ([], TypeError, "at least one"),
        ([OUT, 1], TypeError, "item 1 is int"),
        ([OUT, OUT[None]], TypeError, "one dtype and rank"),
        (np.zeros(2, np.complex64), TypeError, "no dtype"),
        (np.zeros(2, np.dtype("f4").newbyteorder()), TypeError, "no dtype"),
        (np.zeros(2, "f4,i1")["f0"], ValueError, "whole number of elements"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), ValueError, "address"),
        (np.zeros((1,) * 33), ValueError, "limit is 32"),
    ],
)
def test_a_bad_argument_is_named(value, error, message):
    with pytest.raises(error, match=rf'Invalid argument "value" of fill\(\): .*{message}'):
        ct.launch(None, (1,), fill_kernel, (OUT, value))


@pytest.mark.parametrize(
    ("grid", "kernel", "args", "error", "message"),
    [
        ([1], fill_kernel, (OUT, 1), TypeError, "tuple"),
        ((1.0,), fill_kernel, (OUT, 1), TypeError, "integer"),
        ((1, 1, 1, 1), fill_kernel, (OUT, 1), ValueError, "at most 3"),
        ((1, -1), fill_kernel, (OUT, 1), ValueError, "Axis 1"),
        ((2**24,), fill_kernel, (OUT, 1), ValueError, "16777215"),
        ((2**100,), fill_kernel, (OUT, 1), ValueError, "16777215"),
        ((1,), fill, (OUT, 1), TypeError, "@ct.kernel"),
        ((1,), fill_kernel, [OUT, 1], TypeError, "tuple"),
        ((1,), fill_kernel, (OUT,), TypeError, r"fill\(out, value\) takes 2 arguments"),
    ],
)
def test_a_bad_launch(grid, kernel, args, error, message):
    with pytest.raises(error, match=message):
        ct.launch(None, grid, kernel, args)


def test_annotations_that_cannot_hold():
    @ct.kernel
    def contradictory(x: ct.Constant[tuple[ct.ScalarInt64]]):
        pass

    @ct.kernel
    def pair(x: tuple[int, ct.Constant[int]]):
        pass

    with pytest.raises(TypeError, match='"x".*cannot be combined'):
        ct.launch(None, (1,), contradictory, ((1,),))
    with pytest.raises(TypeError, match="tuple of 2 items, but has 3"):
        ct.launch(None, (1,), pair, ((1, 2, 3),))
    with pytest.raises(TypeError, match="item 1: expected a constant"):
        ct.launch(None, (1,), pair, ((1, OUT),))


@pytest.mark.parametrize(
    "hints",
    [
        {"num_ctas": 3},
        {"occupancy": 33},
        {"opt_level": ct.ByTarget(sm_90=4)},
        {"num_worker_warps": 4.0},
        {"cooperative": 1},
    ],
)
def test_bad_hints(hints):
    with pytest.raises(ValueError, match=min(hints)):
        ct.kernel(**hints)(fill)
    with pytest.raises(ValueError, match=min(hints)):
        fill_kernel.replace_hints(**hints)


def test_replace_hints_makes_a_kernel_with_its_own_compiles():
    first = ct.kernel(occupancy=2, num_ctas=2)(fill)
    ct.launch(None, (1,), first, (OUT, 1))
    second = first.replace_hints(occupancy=ct.ByTarget(sm_90=4, default=1))
    assert (compiles(first), compiles(second)) == (1, 0)
    assert (first._hints["occupancy"], second._hints["num_ctas"]) == (2, 2)
    assert second._hints["occupancy"] == ct.ByTarget(default=1, sm_90=4)
    with pytest.raises(TypeError, match="no option 'speed'"):
        first.replace_hints(speed=1)
    with pytest.raises(TypeError, match="ct.launch"):
        first(OUT, 1)
