"""Foreign pointers, and cuTile's multicast stores."""

import io
import types

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import product, small_integers
from numpy.testing import assert_array_equal
from pe_checks import PES, checked_on_each_pe, launch

import tilewire as ct
from tilewire import compilation
from tilewire._language.multicast_stores import with_multicast_address


@ct.kernel
def reshaped(a, b, out, takes_a, rows):
    pointer = ct.where(takes_a, a.foreign_pointer, b.foreign_pointer)
    ct.static_assert(pointer.dtype == ct.foreign_pointer_dtype(a.dtype))
    view = ct.Array.from_foreign(pointer, (rows, 3), (1, rows))
    ct.store(out, (0, 0), ct.load(view, (0, 0), (8, 4), padding_mode=ct.PaddingMode.ZERO))


@pytest.mark.parametrize("takes_a", [True, False])
def test_a_pointer_gives_an_array_of_any_layout_with_bounds(device, takes_a):
    a, b = np.arange(40, dtype=np.int32), -np.arange(40, dtype=np.int32).reshape(4, 10)
    out = np.ones((8, 4), np.int32)
    device.run((1,), reshaped, a, b, out, takes_a, 5)
    chosen = (a if takes_a else b.ravel())[:15].reshape(3, 5).T
    assert_array_equal(out, np.pad(chosen, ((0, 3), (0, 1))))


@ct.kernel
def gemm_of_flat(a, b, c):
    left = ct.Array.from_foreign(a.foreign_pointer, (64, a.shape[0] // 64), (128, 1))
    total = ct.zeros((64, 64), ct.float32)
    for k in range(ct.num_tiles(left, 1, (64, 64))):
        total = ct.mma(ct.load(left, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), total)
    ct.store(ct.Array.from_foreign(c.foreign_pointer, (64, 64), (64, 1)), (0, 0), total)


def test_such_an_array_does_not_take_its_parameters_tensor_map(device):
    a, b = small_integers((64, 128), np.float16), small_integers((128, 64), np.float16, 1)
    c = np.zeros(64 * 64, np.float32)
    device.run((1,), gemm_of_flat, a.ravel(), b, c)
    assert_array_equal(c.reshape(64, 64), product(a, b))


def test_a_pointer_takes_no_arithmetic():
    @ct.kernel
    def kernel(x):
        x.foreign_pointer + 1

    with pytest.raises(ct.TileTypeError, match=r"foreign_pointer\[float32\]"):
        ct.launch(None, (1,), kernel, (np.zeros(1, np.float32),))


@ct.kernel
def to_all(array, rank):
    ct.multicast_store(array, (rank, 0), ct.full((1, 8), rank + 1, ct.int32))
    last = array.shape[0] - 1
    ct.multicast_atomic_store_add(array, (last, 0), ct.arange(4, dtype=ct.int32)[None, :])
    ct.multicast_atomic_store_max(array, (last, 4), rank)
    ct.multicast_atomic_store_or(array, (last, 5), 1 << rank, memory_order=ct.MemoryOrder.RELEASE)


def after_all_ranks():
    stored = np.repeat(np.arange(1, PES + 1), 6).reshape(PES, 6)
    return [*stored, [0, PES, 2 * PES, 3 * PES, PES - 1, 2**PES - 1]]


def test_multicast_stores_reach_every_copy(device):
    copies = tuple(device.zeros((PES + 1, 6), np.int32) for _ in range(3))
    for rank in range(PES):
        device.launch((1,), to_all, ct.MulticastArray(copies), rank)
    for copy in copies:
        assert_array_equal(device.numpy(copy), after_all_ranks())


STORES = to_all._pyfunc


def test_in_a_world_they_take_a_multicast_view(device):
    @ct.kernel
    def kernel(array):
        STORES(ct.comm.multicast(array), ct.comm.my_pe())

    @checked_on_each_pe(device)
    def main(world):
        launch(world, kernel, array := world.zeros((PES + 1, 6), ct.int32))
        world.barrier()
        assert_array_equal(array.numpy(), after_all_ranks())


def signature_of_to_all():
    promises = {"stride_lower_bound_incl": 0, "alias_groups": (), "may_alias_internally": False}
    array = compilation.ArrayConstraint(ct.int32, 2, index_dtype=ct.int32, **promises)
    return compilation.KernelSignature(
        [compilation.MulticastArrayConstraint(array), compilation.ScalarConstraint(ct.int32)],
        compilation.CallingConvention.cutile_python_v3(),
    )


def export(gpu_code):
    raw_cuda.require_nvrtc()
    options = {"gpu_code": gpu_code, "output_format": "cubin"}
    return compilation.export_kernel(to_all, [signature_of_to_all()], io.BytesIO(), **options)[0]


def test_a_multicast_constraint_is_exported_as_one_array():
    kernel = export("sm_90")
    assert kernel.symbol == "to_all_Kt3_AmA2i32_3l0_Si32"
    parameters = compilation.demangle_kernel_name(kernel.symbol)[1].parameters
    assert parameters == signature_of_to_all().parameters
    assert kernel.source.count("const MulticastAddress") == 1


def test_an_older_gpu_has_no_multicast_address():
    with pytest.raises(ct.TileUnsupportedFeatureError, match="sm_80 has no multicast"):
        export("sm_80")


@pytest.mark.parametrize("dtype", [np.uint32, np.int64, np.float32, np.float64])
def test_behind_a_switch_each_is_one_instruction(dtype):
    @ct.kernel
    def kernel(array):
        ct.multicast_store(array, 0, ct.ones(32, array.dtype), memory_order="RELEASE")
        ct.multicast_atomic_store_add(array, 1, ct.ones(32, array.dtype))

    raw_cuda.require_nvrtc()
    array = with_multicast_address(np.zeros(64, dtype), 1 << 40)
    ptx = ct.inspect(kernel, (array,)).ptx
    assert (ptx.count("multimem.st.release.sys"), ptx.count("multimem.red.relaxed.sys")) == (1, 1)
    assert "st.global" not in ptx.replace("sys.global", "")
    with pytest.raises(ct.TileUnsupportedFeatureError, match="only a GPU"):
        ct.launch(None, (1,), kernel, (array,))


def test_a_multicast_argument_gives_its_constraint():
    array = ct.MulticastArray((np.zeros((5, 6), np.int32), np.zeros((5, 6), np.int32)))
    convention = compilation.CallingConvention.cutile_python_v3()
    signature = compilation.KernelSignature.from_kernel_args(to_all, (array, 0), convention)
    assert isinstance(signature.parameters[0], compilation.MulticastArrayConstraint)


@pytest.mark.parametrize(("switch", "offset"), [(0, 0), (1 << 40, 0), (1 << 40, 64)])
def test_torch_gives_a_multicast_address_or_the_copies(switch, offset, monkeypatch):
    torch = pytest.importorskip("torch")
    memory = pytest.importorskip("torch.distributed._symmetric_memory")
    segments = torch.zeros(2, 256, dtype=torch.int32)
    starts = [segment.data_ptr() for segment in segments]
    address = switch and starts[0] - switch + offset
    handle = types.SimpleNamespace(rank=0, buffer_ptrs=starts, multicast_ptr=address, offset=offset)
    monkeypatch.setattr(memory, "rendezvous", lambda *_: handle)
    tensor = segments[0, offset // 4 :]
    array = ct.multicast_array_from_torch_symmetric_memory(tensor, "group")
    if switch and not offset:
        assert array._to_multicast == (-switch >> 31, 0)
    else:
        ct.launch(None, (1,), ct.kernel(store_one), (array,))
        assert segments.nonzero().tolist() == [[0, offset // 4], [1, offset // 4]]


def store_one(array):
    ct.multicast_store(array, 0, 1)
