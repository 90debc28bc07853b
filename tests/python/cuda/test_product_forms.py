"""Products of every form reach WGMMA through a pipeline, and give the right sums."""

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import product, small_integers
from ml_dtypes import bfloat16, float8_e4m3fn

import tilewire as ct
from bench.form_kernels import (
    as_loaded,
    as_tfloat32,
    bits_as_bfloat16,
    grid_matmul,
    wide_attention,
)

FORMS = {
    "8 rows": (np.float16, (8, 128, 64), as_loaded),
    "32 rows": (np.float16, (32, 64, 64), as_loaded),
    "bitcast": (bfloat16, (64, 64, 64), bits_as_bfloat16),
    "row-major tf32": (np.float32, (128, 256, 32), as_tfloat32),
    "row-major fp8": (float8_e4m3fn, (128, 128, 128), as_loaded),
    "wide fp8": (float8_e4m3fn, (128, 256, 128), as_loaded),
    "beyond the registers": (np.float16, (256, 256, 64), as_loaded),
    "far beyond the registers": (np.float16, (512, 256, 32), as_loaded),
    "beyond shared memory": (np.float16, (128, 256, 256), as_loaded),
}


def matmul_arguments(form):
    dtype, (tm, tn, tk), prepare = FORMS[form]
    m, n, k = tm + 8, tn + 16, 2 * tk + 32
    a, b = small_integers((m, k), dtype), small_integers((k, n), dtype, 1)
    stored = [each.view(np.uint16) if prepare is bits_as_bfloat16 else each for each in (a, b)]
    return (*stored, np.full((m, n), np.nan, np.float32), tm, tn, tk, prepare), product(a, b)


def assert_pipelined(found, most_spilled=0):
    assert "= wgmma" in found.lowered_ir
    assert "tma_load" in found.lowered_ir
    assert found.spilled_bytes <= most_spilled
    slow = ("no pipeline", "ran short", "serialised", "mma.sync", "tensor cores")
    assert [remark for remark in found.remarks if any(word in remark.text for word in slow)] == []


@pytest.mark.parametrize("form", FORMS)
def test_a_product_takes_the_fast_path(form):
    raw_cuda.require_nvrtc()
    found = ct.inspect(grid_matmul, matmul_arguments(form)[0], arch="sm_90a")
    assert_pipelined(found, 16 if form == "wide fp8" else 0)  # It holds one and a half sums.
    loop = found.lowered_ir.split("consumer_wait")[1].split("continue")[0]
    assert "shared_store" not in loop


@pytest.mark.parametrize("form", FORMS)
def test_sums(device, form):
    arguments, expected = matmul_arguments(form)
    device.run((2, 2), grid_matmul, *arguments)
    np.testing.assert_array_equal(arguments[2], expected)


def attention_arguments(heads, length):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, n, 512)).astype(np.float16) for n in (heads, length, length))
    return q, k, v, np.full(q.shape, np.nan, np.float32), heads, 128, 512


@pytest.mark.parametrize("heads", [16, 64])
def test_wide_operands_stream_through_one_channel(heads):
    raw_cuda.require_nvrtc()
    assert_pipelined(ct.inspect(wide_attention, attention_arguments(heads, 128), arch="sm_90a"))


@pytest.mark.parametrize("heads", [16, 64])
def test_wide_attention(device, heads):
    arguments = q, k, v, out, *_ = attention_arguments(heads, 384)
    device.run((2,), wide_attention, *arguments)
    weights = np.exp(product(q, k.swapaxes(1, 2)) * 512**-0.5)
    np.testing.assert_allclose(out, product(weights / weights.sum(2, keepdims=True), v), atol=2e-3)


@ct.kernel
def weigh_rows(weights, rows, out):
    total = ct.mma(
        ct.load(weights, (0, 0), (1, 128)),
        ct.load(rows, (0, 0), (128, 64)),
        ct.load(out, (0, 0), (1, 64)),
    )
    ct.store(out, (0, 0), total)


def one_row():
    return [small_integers(x, np.float32, 1) for x in [(1, 128), (128, 64), (1, 64)]]


def test_a_lone_product_of_one_row_stays_in_registers():
    raw_cuda.require_nvrtc()
    found = ct.inspect(weigh_rows, tuple(one_row()))
    assert "scalar_mma" not in found.lowered_ir
    assert found.shared_bytes < 128 * 64


def test_a_product_of_one_row(device):
    weights, rows, out = one_row()
    expected = out + weights @ rows
    device.run((1,), weigh_rows, weights, rows, out)
    np.testing.assert_array_equal(out, expected)
