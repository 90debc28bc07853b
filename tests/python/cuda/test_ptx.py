"""What the real NVRTC makes of generated code. No GPU is needed."""

import os
import re
import runpy

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import (
    attention,
    make_matmul,
    persistent_matmul,
    product_plus_parts,
    tile_of_product,
)
from folders import EXAMPLES
from ml_dtypes import bfloat16, float8_e4m3fn
from raw_cuda import aligned_copy

import tilewire as ct


@pytest.fixture(autouse=True)
def _nvrtc():
    raw_cuda.require_nvrtc()


def matrix(dtype, shape=(256, 256)):
    return aligned_copy(np.zeros(shape, dtype))


def assert_fast_on_hopper(compiled):
    assert re.search(r"cp\.async\.bulk\.tensor\.\dd\.shared", compiled.ptx), "no TMA load"
    assert "wgmma.mma_async" in compiled.ptx
    # A spill with no remark is the transfers' alone, whose warp has few registers.
    assert compiled.spilled_bytes == 0 or (
        "role=dma" in compiled.lowered_ir and not compiled.remarks
    )
    assert not re.findall(r"C75\d\d.*", compiled.log), "ptxas serialised or fenced the WGMMAs"


KERNELS = {
    "bf16_gemm": (make_matmul(), (*[matrix(bfloat16)] * 3, 128, 256, 64)),
    "transposed_gemm": (make_matmul(), (*[matrix(np.float16).T] * 3, 128, 128, 64)),
    "fp8_gemm": (
        make_matmul(),
        (matrix(float8_e4m3fn), matrix(float8_e4m3fn).T, matrix(bfloat16), 128, 128, 128),
    ),
    "deep_fp8_gemm": (
        make_matmul(),
        (matrix(float8_e4m3fn), matrix(float8_e4m3fn).T, matrix(bfloat16), 128, 128, 256),
    ),
    "tf32_gemm": (
        make_matmul(ct.tfloat32),
        (matrix(np.float32), matrix(np.float32).T, matrix(np.float32), 128, 256, 32),
    ),
    "int8_gemm": (
        make_matmul(sum_dtype=ct.int32),
        (matrix(np.int8), matrix(np.int8).T, matrix(np.int32), 128, 128, 128),
    ),
    "persistent_gemm": (persistent_matmul, (*[matrix(bfloat16)] * 3, 128, 256, 64)),
    "attention": (attention, (*[matrix(bfloat16, (2, 256, 128))] * 4, 128, 128, 128, True)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_products_use_tma_and_wgmma(name):
    assert_fast_on_hopper(ct.inspect(*KERNELS[name], arch="sm_90a"))


def test_the_all_gather_gemm_uses_tma_and_wgmma():
    kernel = runpy.run_path(str(EXAMPLES / "all_gather_matmul.py"))["all_gather_matmul"]

    def main(world):
        shard, b, c = (world.empty((256, 256), ct.float16) for _ in range(3))
        return ct.inspect(kernel, (world.gathered(shard), b, c), arch="sm_90a")

    assert_fast_on_hopper(ct.comm.run(main, n_pes=2, device="cpu")[0])


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize("name", ["bf16_gemm", "fp8_gemm", "attention"])
def test_other_architectures_get_the_portable_path(name, arch):
    compiled = ct.inspect(*KERNELS[name], arch=arch)
    assert compiled.cubin.startswith(b"\x7fELF")
    assert "mma.sync" in compiled.ptx
    assert "wgmma" not in compiled.ptx


def test_attention_computes_its_softmax_beside_a_product():
    compiled = ct.inspect(*KERNELS["attention"], arch="sm_90a")
    loop = compiled.ptx[compiled.ptx.index("wgmma.wait_group.sync.aligned 1") :]
    assert "ex2" in loop[: loop.index("wgmma.wait_group.sync.aligned 0")]
    assert "bar.arrive" in compiled.ptx


def compile_anew():
    x, parts = matrix(bfloat16), matrix(bfloat16, (3, 256, 256))
    return ct.inspect(ct.kernel(product_plus_parts._function), (x, x, parts, x), arch="sm_90a")


def test_plans_that_compile_side_by_side_give_the_same_choice(monkeypatch):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", "off")
    chosen, cores = compile_anew(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert compile_anew().source == chosen.source
    finally:
        os.sched_setaffinity(0, cores)


def test_a_plan_that_spills_gives_way_to_a_leaner_one(monkeypatch):
    chosen = compile_anew()
    monkeypatch.setenv("TILEWIRE_LEAVE_OUT", "retries")
    assert chosen.spilled_bytes < compile_anew().spilled_bytes
    assert any("registers ran short" in str(remark) for remark in chosen.remarks)


def test_converted_operands_are_pipelined():
    arguments = *[matrix(np.float32)] * 3, 128, 128, 32
    assert_fast_on_hopper(ct.inspect(make_matmul(ct.tfloat32), arguments, arch="sm_90a"))


def test_a_sum_of_tiles_beside_a_large_accumulator_does_not_spill():
    x = matrix(bfloat16)
    arguments = x, x, matrix(bfloat16, (3, 256, 256)), x
    assert_fast_on_hopper(ct.inspect(product_plus_parts, arguments, arch="sm_90a"))


@ct.kernel
def from_lists_and_peers(listed, symmetric, out):
    sources = listed[ct.bid(0)], ct.comm.peer(symmetric, ct.bid(0))
    for source in ct.static_iter(sources):
        ct.store(out, ct.bid(0), ct.load(source, ct.bid(0), 1024))
        ct.store(out, 0, ct.load(source, 0, ()))


@pytest.mark.parametrize("dtype", [float8_e4m3fn, np.bool_, bfloat16, np.float64])
def test_addresses_that_the_device_computes_compile(dtype):
    """NVVM 13.0 breaks on some ways to say that such a pointer to a small struct is global."""

    def main(world):
        x = world.array(np.zeros(1024, dtype))
        return ct.inspect(from_lists_and_peers, ([x], x, x)).ptx

    [ptx] = ct.comm.run(main, 1, "cpu")
    assert "st.global" in ptx


@ct.kernel
def three_results(a, b, c, d, e):
    total = tile_of_product(a, b, ct.bid(0), 0, 128, 256, 64, None, ct.float32).astype(c.dtype)
    ct.store(c, (ct.bid(0), 0), total)
    ct.store(d, (ct.bid(0), 0), -total)
    ct.scatter(e, (ct.arange(128, dtype=ct.int32)[:, None], ct.arange(256, dtype=ct.int32)), total)


def test_an_epilogue_with_several_stores_costs_no_stage():
    arguments = tuple(matrix(bfloat16) for _ in range(5))
    assert "stages=4" in ct.inspect(three_results, arguments).lowered_ir


def test_tma_rounds_to_tf32_on_the_way():
    assert not ct.inspect(*KERNELS["tf32_gemm"], arch="sm_90a").remarks


def test_only_blocks_of_unequal_length_draw_their_ids():
    kernel, arguments = KERNELS["attention"]
    assert "next_balanced" in ct.inspect(kernel, arguments).source
    assert "next_static" in ct.inspect(kernel, (*arguments[:-1], False)).source


@pytest.mark.parametrize("left", ["before the loop", "invariant", "carried", "fresh"])
def test_only_a_fresh_left_operand_stays_in_registers(left):
    """ptxas 13.0 has overwritten one that the next iteration still needed."""

    @ct.kernel
    def kernel(a, b, c):
        loaded = ct.load(a, (0, 0), (64, 64))
        x, total = -loaded, ct.zeros((64, 64), ct.float32)
        for k in range(b.shape[0]):
            if left == "invariant":
                x = loaded * 2
            elif left == "fresh":
                x = total.astype(a.dtype)
            elif left == "carried" and k == 3:
                x = -x
            total = ct.mma(x, ct.load(b, (k, 0), (64, 64)), total)
        ct.store(c, (0, 0), total)

    ptx = ct.inspect(kernel, (matrix(bfloat16), matrix(bfloat16), matrix(np.float32))).ptx
    assert set(re.findall(r"wgmma\.mma_async[^}]*}, (.)", ptx)) == {"{" if left == "fresh" else "%"}


def test_a_product_that_would_take_minutes_to_compile_is_refused():
    @ct.kernel
    def square(x):
        tile = ct.load(x, (0, 0), (512, 512))
        ct.store(x, (0, 0), tile @ tile)

    with pytest.raises(ct.TileUnsupportedFeatureError, match="at most 16777216") as caught:
        ct.inspect(square, (np.zeros((8, 8), np.float16),))
    assert "tile @ tile" in str(caught.value)


def test_the_ptx_names_the_python_source_for_a_profiler():
    @ct.kernel
    def double(x):
        ct.store(x, 0, 2 * ct.load(x, 0, 256))

    ptx = ct.inspect(double, (np.zeros(256, np.float32),)).ptx
    (file,) = re.findall(rf'\.file\s+(\d+) "{re.escape(__file__)}"', ptx)
    line = double._function.__code__.co_firstlineno + 2
    assert re.search(rf"\.loc\s+{file} {line} ", ptx)


@pytest.mark.parametrize(("latency", "streams"), [(None, False), (8, False), (9, True)])
def test_a_high_latency_keeps_a_tile_out_of_the_caches(latency, streams):
    @ct.kernel
    def double(x):
        ct.store(x, 0, 2 * ct.load(x, 1, 1024, latency=latency), latency=latency)

    ptx = ct.inspect(double, (matrix(np.float32, 2048),)).ptx
    assert ("ld.global.cs" in ptx, "st.global.cs" in ptx) == (streams, streams)


def ptx_in_a_world(kernel, *args):
    return ct.comm.run(lambda world: ct.inspect(kernel, args).ptx, 4, "cpu")[0]


def test_a_multicast_signal_has_one_fence():
    @ct.kernel
    def tell_all(flags):
        ct.comm.signal(ct.comm.multicast(flags), 0)

    ptx = ptx_in_a_world(tell_all, np.zeros(1, np.int32))
    assert ptx.count("fence.acq_rel") == 1
    assert set(re.findall(r"(?:red|atom)\.(\w+)\S*\.add", ptx)) == {"relaxed"}


@pytest.mark.parametrize(
    "spin",
    [
        lambda flags: ct.comm.wait(flags, 0, 1),
        lambda flags: ct.comm.wait_any(flags, 1),
    ],
)
def test_a_warp_leaves_a_wait_together(spin):
    @ct.kernel
    def kernel(flags):
        spin(flags)

    assert "vote.sync.all" in ptx_in_a_world(kernel, np.zeros(4, np.int32))


@pytest.mark.parametrize(
    "access",
    [
        lambda x: ct.store(ct.comm.multicast(x), 0, ct.load(x, 1, 128)),
        lambda x: ct.store(x, 1, ct.load(ct.comm.multicast(x), 0, 128)),
        lambda x: ct.comm.signal(ct.comm.multicast(x), 0),
    ],
    ids=["store", "load", "signal"],
)
def test_a_multicast_access_has_an_alias_fence_on_each_side(access):
    @ct.kernel
    def kernel(x):
        access(x)

    target = ct._core.Target("sm_90a", 4, system_scope=True, multicast=True)
    code = kernel._build_ir(ct._core.describe(kernel, (np.zeros(256, np.int32),)), target, 4)
    report = ct._kernel.compile_ir(code, target).report()
    assert "multimem." in report["ptx"]
    assert report["ptx"].count("fence.proxy.alias") == 2
    # The PTX has its blocks in any order. A signal's fences are inside its call.
    calls = re.findall(r"_all\.(\w+)", report["source"])
    assert len(calls) == 1 or calls[0] == calls[-1] == "fence"
