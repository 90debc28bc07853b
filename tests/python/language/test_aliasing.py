"""Arguments that share memory. A block sees its own accesses in order, under any names."""

import io
import subprocess

import cpp_programs
import numpy as np
import pytest
import raw_cuda
from folders import JOBS
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import tilewire as ct
from tilewire import _core
from tilewire.compilation import CallingConvention, KernelSignature, export_kernel

T = 64
TILE = (T, T)
STEPS = 5
TWICE = (2 * np.eye(T)).astype(np.float16)


def double_each_state(previous, following, w):
    for i in range(STEPS):
        h = ct.load(previous, (i, 0), TILE)
        y = ct.mma(h, ct.load(w, (0, 0), TILE), ct.zeros(TILE, ct.float32))
        ct.store(following, (i, 0), y.astype(ct.float16))


@ct.kernel
def recurrence(previous, following, w):
    double_each_state(previous, following, w)


@ct.kernel
def listed_recurrence(previous, following, w):
    double_each_state(previous[1], following[0], w)


@ct.kernel
def promised_recurrence(previous: ct.Restrict[ct.Array], following, w):
    double_each_state(previous, following, w)


def first_states():
    states = np.zeros(((STEPS + 1) * T, T), np.float16)
    states[:T] = 1
    return states


def aliasing_of(kernel, *args):
    code = kernel._build_ir(_core.describe(kernel, args))
    return [(alias.group, alias.identical) for alias in _core.find_aliasing(kernel, args, code)]


@pytest.mark.parametrize("in_lists", [False, True])
def test_pipelined_loads_see_the_stores_to_another_view(device, in_lists):
    h, w = device.array(first_states()), device.array(TWICE)
    following = device.view(h, lambda x: x[T:])
    if in_lists:
        device.launch((1,), listed_recurrence, [w, h], [following], w)
    else:
        # Code for arrays that lie apart is there already, and must not be taken.
        device.launch((1,), recurrence, h, device.array(first_states()[T:]), w)
        device.launch((1,), recurrence, h, following, w)
    assert device.numpy(h)[::T, 0].tolist() == [1, 2, 4, 8, 16, 32]


@pytest.fixture(scope="module")
def cpp_recurrence(tmp_path_factory):
    source = JOBS / "overlap.cpp"
    return cpp_programs.build(source, tmp_path_factory.mktemp("cpp") / "overlap")


@pytest.mark.parametrize("kernel", ["traced", "exported apart", "exported overlapping"])
def test_a_cpp_launch_sees_the_stores_to_another_view(device, kernel, cpp_recurrence, tmp_path):
    command = [cpp_recurrence, device.comm]
    if kernel != "traced":
        h = raw_cuda.aligned_copy(first_states())
        following = h[T:] if kernel == "exported overlapping" else raw_cuda.aligned_copy(h[T:])
        sm = _core.gpu_properties(0).sm if device.is_gpu else None
        archs = [] if sm is None else ["sm_90a" if sm == 90 else f"sm_{sm}"]
        command.append(tmp_path / "kernel.tw")
        ct.export(recurrence, (h, following, raw_cuda.aligned_copy(TWICE)), command[-1], archs)
    states = np.array(subprocess.check_output(command).split(), np.uint16).view(np.float16)
    assert states.tolist() == [1, 2, 4, 8, 16, 32]


@ct.kernel
def shift_and_add(source, target, out):
    ct.store(target, 0, ct.load(source, 0, 4096) + 1)
    ct.store(out, 0, ct.load(source, 0, 4096))


@pytest.mark.parametrize(
    "select",
    [lambda x: x[1000:5096], lambda x: x[4095::-1], lambda x: x[:4096]],
    ids=["shifted", "reversed", "the same"],
)
def test_the_threads_of_a_block_see_each_others_stores(device, select):
    expected = np.arange(8192, dtype=np.int32)
    x, out = device.array(expected), device.zeros(4096, np.int32)
    device.launch((1,), shift_and_add, x, device.view(x, select), out)
    select(expected)[:] = expected[:4096] + 1
    np.testing.assert_array_equal(device.numpy(x), expected)
    np.testing.assert_array_equal(device.numpy(out), expected[:4096])


def test_the_rows_of_a_sliding_window_are_one_memory(device):
    @ct.kernel
    def kernel(windows, out):
        ct.store(windows, (0, 0), ct.arange(4096, dtype=ct.int32).reshape((1, 4096)))
        ct.store(out, (0, 0), ct.load(windows, (1, 0), (1, 4096)))

    x, out = device.zeros(8192, np.int32), device.zeros((1, 4096), np.int32)

    def windows(array):
        return as_strided(array, (2, 4096), (4 * 1000, 4))

    device.launch((1,), kernel, device.view(x, windows), out)
    assert device.numpy(out)[0].tolist() == [*range(1000, 4096), *[0] * 1000]


def test_only_an_overlap_with_a_write_compiles_anew():
    kernel = recurrence.replace_hints()
    wide, h = np.zeros((STEPS * T, 3 * T), np.float16), first_states()
    ct.launch(None, (1,), kernel, (h, h.copy(), TWICE))
    ct.launch(None, (1,), kernel, (h, h.copy(), h))
    ct.launch(None, (1,), kernel, (wide[:, :T], wide[:, T : 2 * T], wide[:T, 2 * T :]))
    assert len(kernel._variants) == 1
    ct.launch(None, (1,), kernel, (h, h[T:], TWICE))
    ct.launch(None, (1,), kernel, (h[T:], h, TWICE))
    assert len(kernel._variants) == 2


def test_groups_join_what_overlaps_through_a_third():
    x = np.zeros(100, np.int32)
    apart, first, second = (0, False), (1, False), (1, True)
    assert aliasing_of(shift_and_add, x[:10], x[10:20], x[20:]) == []
    assert aliasing_of(shift_and_add, x[:10], x[20:30], x[9:21]) == [first] * 3
    assert aliasing_of(shift_and_add, x[:10], x[20:], x[:10]) == [second, apart, second]
    assert aliasing_of(shift_and_add, x, x, x[:0]) == [second, second, apart]
    assert aliasing_of(shift_and_add, x, x, x[1:]) == [first] * 3


def test_raw_memory_reaches_the_gaps_between_elements():
    @ct.kernel
    def kernel(x, y):
        ct.store(y, 0, x.get_raw_memory().load_offset(1))

    x = np.zeros(8, np.int32)
    assert aliasing_of(kernel, x[::2], x[1::2]) == [(1, False)] * 2


def test_long_lists_of_one_array_are_not_compared_pair_by_pair():
    h = first_states()
    many = 100_000
    assert aliasing_of(listed_recurrence, [h] * many, [h.copy()] * many, h) == []
    assert aliasing_of(listed_recurrence, [h] * many, [h] * many, TWICE)[:2] == [(1, False)] * 2


@st.composite
def views(draw, memory=np.zeros(4096, np.uint8)):
    dtype = np.dtype(draw(st.sampled_from(["u1", "u2", "u4"])))
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    strides = [draw(st.integers(-12, 12)) * dtype.itemsize for _ in shape]
    start = 2048 + draw(st.integers(-12, 12)) * dtype.itemsize
    return np.ndarray(shape, dtype, memory, start, strides)


@settings(max_examples=500)
@given(views(), views())
def test_overlap_is_found_exactly_among_small_views(a, b):
    assert _core.may_overlap(_core.read_array(a), _core.read_array(b)) == np.shares_memory(a, b)
    offsets = [np.dot(index, a.strides) for index in np.ndindex(a.shape)]
    assert _core.may_overlap_itself(_core.read_array(a)) or len(set(offsets)) == a.size


def test_the_parts_of_a_large_fused_projection_lie_apart():
    def part(start, shape, strides):
        return _core.Array(2 * start, ct.bfloat16, shape, strides, None, False)

    shape, strides = (64, 32, 8192, 128), (8192 * 12288, 128, 12288, 1)
    q, k = part(4096, shape, strides), part(2 * 4096, shape, strides)
    assert not _core.may_overlap(q, k)
    assert _core.may_overlap(q, part(2 * 4096 - 1, shape, strides))
    assert not _core.may_overlap(part(0, [2**30], [2]), part(1, [2**29], [4]))


class TestGeneratedCode:
    @pytest.fixture(autouse=True)
    def needs_nvrtc(self):
        raw_cuda.require_nvrtc()

    def test_restrict_keeps_the_pipeline(self):
        h = first_states()
        for kernel, is_held in [(recurrence, True), (promised_recurrence, False)]:
            remarks = ct.inspect(kernel, (h, h[T:], TWICE)).remarks
            assert any("cannot start before" in remark.text for remark in remarks) == is_held

    def test_an_update_in_place_needs_no_barrier(self):
        @ct.kernel
        def add_one(x, out):
            ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), 1024) + 1)

        x = np.zeros(4096, np.float32)
        assert ct.inspect(add_one, (x, x)).source == ct.inspect(add_one, (x, x.copy())).source
        assert "sync_threads" in ct.inspect(add_one, (x, x[4:])).source

    def test_an_export_keeps_the_overlap_of_its_arguments(self, tmp_path):
        h = first_states()
        ct.export(recurrence, (h, h[T:], TWICE), tmp_path / "kernel.tw", [])
        assert (tmp_path / "kernel.tw").read_bytes().count(b" alias_group=1,") == 2

    def test_a_bare_cubin_follows_its_alias_groups(self):
        def source(*args):
            convention = CallingConvention.cutile_python_v2()
            signature = KernelSignature.from_kernel_args(shift_and_add, args, convention)
            options = dict(gpu_code="sm_80", output_format="cubin")
            return export_kernel(shift_and_add, [signature], io.BytesIO(), **options)[0].source

        x, y, z = np.zeros((3, 8192), np.int32)
        assert "sync_threads" not in source(x, y, z)
        assert "sync_threads" in source(x, x[16:], z)
