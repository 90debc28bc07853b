import ctypes
import dataclasses
import enum
import io
import math
from ctypes import byref, c_int, c_void_p
from typing import Annotated

import numpy as np
import pytest
from devices import copy_with_layout
from hypothesis import given
from hypothesis import strategies as st

import tilewire as ct
from bench.bare_cuda import LaunchConfig
from tilewire.compilation import (
    ArrayConstraint,
    CallingConvention,
    ConstantConstraint,
    DataclassConstraint,
    KernelSignature,
    ListConstraint,
    ScalarConstraint,
    demangle_kernel_name,
    export_kernel,
    mangle_kernel_name,
)

V1, V2 = CallingConvention.cutile_python_v1(), CallingConvention.cutile_python_v2()
V3 = CallingConvention.cutile_python_v3()
PLAIN = dict(
    index_dtype=ct.int32, stride_lower_bound_incl=0, alias_groups=(), may_alias_internally=False
)


@dataclasses.dataclass(frozen=True)
class Job:
    data: object
    mode: object


Job.__module__ = "jobs"


class Mode(enum.IntEnum):
    KEEP = 1


def array(dtype=ct.float32, ndim=1, **promises):
    return ArrayConstraint(dtype, ndim, **PLAIN | promises)


def list_of(element, groups=(), may_alias=False):
    return ListConstraint(element, alias_groups=groups, elements_may_alias=may_alias)


@ct.kernel
def scale(x, factor, tile: ct.Constant[int]):
    ct.store(x, (ct.bid(0),), factor * ct.load(x, (ct.bid(0),), (tile,)))


@ct.kernel
def wide(x: ct.IndexedWithInt64):
    pass


def export(kernel, *parameter_lists, **options):
    signatures = [KernelSignature(parameters, V3) for parameters in parameter_lists]
    file = io.BytesIO()
    options = {"gpu_code": "sm_90", "output_format": "cubin"} | options
    return export_kernel(kernel, signatures, file, **options), file.getvalue()


@pytest.mark.parametrize(
    ("parameters", "suffix"),
    [
        ([], ""),
        ([True, -3, 0.5, ScalarConstraint(ct.bfloat16)], "_B1_I_3_F3fe0000000000000_Sbf16"),
        ([array(ct.uint8, 4, index_dtype=ct.int64)], "_A4u8_fl0_w"),
        (
            [array(ndim=2, stride_constant=(None, 1), stride_divisible_by=(4, 1))],
            "_A2f32_1v4l0_2t1",
        ),
        ([(1, (array(ndim=0, base_addr_divisible_by=16),))], "_T2I1T1A0f32_p16"),
        (
            [list_of(array(ndim=0), ["x"], True), list_of(array(ndim=0), ["x"])],
            "_Lg0iA0f32_Lg0A0f32",
        ),
    ],
)
def test_symbols(parameters, suffix):
    assert mangle_kernel_name("f", KernelSignature(parameters, V2)) == "f_Kt2" + suffix


@pytest.mark.parametrize(
    ("parameters", "suffix"),
    [
        (["a", None, ct.float32], "_Cs_a_z_Cn__Cd_f32"),
        (["é世😀 K_"], "_Cs__e9_u4e16_w0001f600_20_k___z"),
        ([ct.MemoryOrder.WEAK], "_Ce_cuda_2etile_2e__memory__model_zMemoryOrder_zWEA_k_z"),
        ([Job(1, ("",))], "_Djobs_zJob_z2I1T1Cs__z"),
    ],
)
def test_symbols_of_the_third_convention(parameters, suffix):
    assert mangle_kernel_name("f", KernelSignature(parameters, V3)) == "f_Kt3" + suffix
    with pytest.raises(ValueError, match="needs the calling convention cutile_python_v3"):
        KernelSignature(parameters, V2)


def test_a_symbol_names_only_the_classes_that_are_allowed():
    signature = KernelSignature([Job(1, Mode.KEEP)], V3).with_mangled_symbol("f")
    with pytest.raises(ValueError, match="Mode, which is not in allowed_enums"):
        demangle_kernel_name(signature.symbol, allowed_dataclasses=[Job])

    def find(module, name):
        return globals()[name]

    found = demangle_kernel_name(signature.symbol, allowed_dataclasses=find, allowed_enums=find)
    assert found == ("f", signature)


@st.composite
def arrays(draw):
    ndim = draw(st.integers(0, 6))

    def each_axis(*choices):
        return draw(st.lists(st.sampled_from(choices), min_size=ndim, max_size=ndim))

    return array(
        draw(dtypes),
        ndim,
        index_dtype=draw(st.sampled_from([ct.int32, ct.uint32, ct.int64])),
        stride_lower_bound_incl=each_axis(None, 0, -5),
        may_alias_internally=draw(st.booleans()),
        stride_constant=each_axis(None, 0, 8),
        shape_constant=each_axis(None, 16, 48),
        stride_divisible_by=each_axis(1, 4),
        shape_divisible_by=each_axis(1, 16),
        base_addr_divisible_by=draw(st.sampled_from([1, 16])),
    )


dtypes = st.sampled_from(list(ct.DType.__members__.values()))
numbers = st.booleans() | st.integers() | st.floats()
others = st.none() | st.text() | dtypes | st.sampled_from([Mode.KEEP, ct.PaddingMode.NAN])
leaves = numbers | others | dtypes.map(ScalarConstraint) | arrays() | arrays().map(list_of)
constraints = st.recursive(
    leaves, lambda items: st.lists(items).map(tuple) | st.builds(Job, items, items), max_leaves=4
)


@given(st.lists(constraints, max_size=3), st.sampled_from(["f", "a_Kt1_B1", "größe"]))
def test_demangling_undoes_mangling(parameters, name):
    signature = KernelSignature(parameters, V3).with_mangled_symbol(name)
    allowed = {"allowed_dataclasses": [Job], "allowed_enums": [Mode, ct.PaddingMode]}
    assert demangle_kernel_name(signature.symbol, **allowed) == (name, signature)


@pytest.mark.parametrize(
    "symbol",
    [
        "f",
        "f_K",
        "f_Kt4",
        "f_Kt3_Cs_a",
        "f_Kt2_Cn_",
        "f_Kt1_",
        "f_Kt1_Sf33",
        "f_Kt1_A1f32_2l0",
        "f_Kt2_T2I1",
        "f_Kt1_T0",
    ],
)
def test_bad_symbols_are_refused(symbol):
    with pytest.raises(ValueError):
        demangle_kernel_name(symbol)


def test_constants_are_equal_only_if_they_compile_alike():
    assert len(set(map(ConstantConstraint, [1, 1.0, True, 0.0, -0.0, math.nan, math.nan]))) == 6
    assert ConstantConstraint(Mode.KEEP) != ConstantConstraint(1)


@pytest.mark.parametrize(
    ("error", "message", "make"),
    [
        (TypeError, "DType", lambda: array(np.float32)),
        (TypeError, "sequence of strings", lambda: array(alias_groups="ab")),
        (ValueError, "2 entries", lambda: array(stride_constant=(1, 1))),
        (ValueError, "not divisible by 4", lambda: array(shape_constant=[6], shape_divisible_by=4)),
        (ValueError, "below its lower bound", lambda: array(stride_constant=[-1])),
        (ValueError, "one member", lambda: KernelSignature([array(alias_groups=["a"])], V2)),
        (ValueError, "_v2", lambda: KernelSignature([list_of(array(shape_constant=[4]))], V1)),
        (TypeError, "expected a constraint", lambda: KernelSignature([b"text"], V2)),
        (TypeError, "has 2 fields", lambda: DataclassConstraint(Job, [1])),
        (TypeError, "has the fields", lambda: DataclassConstraint.create(Job, data=1, other=2)),
        (ValueError, "debug_info", lambda: export(scale, debug_info=True)),
        (TypeError, "has 3 parameters", lambda: export(scale, [array()])),
        (TypeError, '"x".*run-time', lambda: export(wide, [2.0])),
        (TypeError, '"tile".*constant', lambda: export(scale, [array(), array(), array()])),
        (ValueError, "at least one", lambda: export(scale)),
        (ValueError, "gpu_code", lambda: export(scale, gpu_code=None)),
        (ValueError, "sm_80", lambda: export(scale, gpu_code="hopper")),
        (
            ct.TileUnsupportedFeatureError,
            "cubin",
            lambda: export(scale, output_format="tileir_bytecode"),
        ),
    ],
)
def test_mistakes_are_named(error, message, make):
    with pytest.raises(error, match=message):
        make()


def test_a_signature_from_arguments_holds_what_they_show():
    @ct.kernel
    def kernel(a, b: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(-1,))], rest): ...

    aligned = copy_with_layout(np.zeros((32, 8), np.float32))[1][:1024].view(np.float32)
    rows = aligned.reshape(32, 8)
    rest = 1.5, [np.broadcast_to(aligned[1:2], (3,))]
    a, b, rest = KernelSignature.from_kernel_args(kernel, (rows, rows[:1, 1:], rest), V2).parameters

    packed = dict(ndim=2, stride_constant=(None, 1), stride_divisible_by=(4, 1))
    assert a == array(**packed, shape_divisible_by=(16, 1), base_addr_divisible_by=16)
    assert b == array(**packed, shape_constant=(None, 7))
    assert rest.items == (ScalarConstraint(ct.float32), list_of(array(may_alias_internally=True)))


def test_one_cubin_holds_a_kernel_for_each_signature():
    factor = ScalarConstraint(ct.float32)
    fast = array(stride_constant=[1], base_addr_divisible_by=16)
    kernels, cubin = export(scale, [array(), factor, 1024], [fast, factor, 1024])

    symbols = ["scale_Kt3_A1f32_1l0_Sf32_I1024", "scale_Kt3_A1f32_1t1_p16_Sf32_I1024"]
    assert [kernel.symbol for kernel in kernels] == symbols
    assert cubin.startswith(b"\x7fELF")
    assert all(f".text.{symbol}\0".encode() in cubin for symbol in symbols)


def test_exports_to_a_path_under_a_chosen_symbol(tmp_path):
    signature = KernelSignature([array(), ScalarConstraint(ct.float32), 8], V1)
    options = dict(output_file=tmp_path / "out.cubin", gpu_code="sm_80", output_format="cubin")
    export_kernel(scale, [signature.with_symbol("mine")], **options)
    assert b".text.mine\0" in (tmp_path / "out.cubin").read_bytes()
    with pytest.raises(ValueError, match="not a C identifier"):
        export_kernel(scale, [signature.with_symbol("a(); b")], **options)


class Grid(ctypes.Structure):
    _fields_ = (("size", c_int * 3), ("first", c_int * 3), ("counter", c_void_p))


def launch_cubin(gpu, kernel, cubin, blocks, *args):
    module, function = c_void_p(), c_void_p()
    gpu.call("cuModuleLoadData", byref(module), cubin)
    gpu.call("cuModuleGetFunction", byref(function), module, kernel.symbol.encode())
    args = *args, Grid((blocks, 1, 1))
    config = LaunchConfig((blocks, 1, 1), (kernel.threads, 1, 1), kernel.shared_bytes)
    pointers = (c_void_p * len(args))(*map(ctypes.addressof, args))
    gpu.call("cuLaunchKernelEx", byref(config), function, pointers, None)


@ct.kernel
def store_and_reload(source, target, out):
    ct.store(target, 0, ct.load(source, 0, 4096) + 1)
    ct.store(out, 0, ct.load(source, 0, 4096))


def test_the_arrays_of_an_alias_group_may_overlap(gpu):
    shared = array(ct.int32, alias_groups=["x"])
    [kernel], cubin = export(store_and_reload, [shared, shared, array(ct.int32)])
    values = np.arange(8192, dtype=np.int32)
    x, out = gpu.array(values), gpu.zeros(4096, np.int32)
    addresses = x.address, x.address + 1000 * values.itemsize, out.address
    args = (word for at in addresses for word in (c_void_p(at), c_int(4096), c_int(1)))
    launch_cubin(gpu, kernel, cubin, 1, *args)

    values[1000:5096] = values[:4096] + 1
    np.testing.assert_array_equal(gpu.numpy(x), values)
    np.testing.assert_array_equal(gpu.numpy(out), values[:4096])


def test_an_exported_kernel_launches_as_documented(gpu):
    [kernel], cubin = export(scale, [array(), ScalarConstraint(ct.float32), 64])
    values = np.arange(200, dtype=np.float32)
    x = gpu.array(values)
    args = c_void_p(x.address), c_int(100), c_int(2), ctypes.c_float(3)
    launch_cubin(gpu, kernel, cubin, 2, *args)

    values[::2] *= 3
    np.testing.assert_array_equal(gpu.numpy(x), values)


def test_dataclasses_and_any_constant_are_exported():
    @ct.kernel
    def fill(job, dtype: ct.Constant):
        value = 7 if job.mode == "seven" else 0
        ct.store(job.data, 0, ct.full(8, value, dtype))

    job = DataclassConstraint.create(Job, mode="seven", data=array())
    [kernel], _ = export(fill, [job, ct.float16])
    assert kernel.symbol.endswith("Job_z2A1f32_1l0Cs_seven_z_Cd_f16")
    assert "job_0" in kernel.source and "job_1" not in kernel.source

    found = KernelSignature.from_kernel_args(
        fill, (Job(np.zeros(8, np.float32), 2), np.float16), V3
    )
    assert found.parameters[0].fields[1] == ScalarConstraint(ct.int32)
    assert found.parameters[1] == ConstantConstraint(ct.float16)
    assert found.symbol == mangle_kernel_name("fill", found)


@pytest.mark.parametrize(
    ("debug_info", "lines", "variables"),
    [("none", False, False), ("line", True, False), ("full", True, True)],
)
def test_debug_info(debug_info, lines, variables):
    kernel = scale.replace_hints(opt_level=2)
    _, cubin = export(kernel, [array(), 2.0, 8], debug_info=debug_info)
    assert (b"test_compilation.py" in cubin, b".debug_info" in cubin) == (lines, variables)
