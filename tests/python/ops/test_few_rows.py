"""The products of decoding: `constant_b`, and `matmul_all_reduce_rms_norm`."""

from unittest import mock

import numpy as np
import ops_checks
import pytest
from ops_checks import (
    BF16,
    assert_close,
    assert_exact,
    cases,
    checked,
    compiled,
    integers,
    noise,
    on_each_pe,
    wide,
)

import tilewire as ct
from tilewire import ops
from tilewire.ops._call import recording
from tilewire.ops._joint_call import JointCall


@pytest.mark.parametrize(
    ("m", "n", "k", "gated"),
    cases(
        [(1, 700, 1152, False), (3, 2 * 99, 384, True), (1, 2 * 50, 1024 + 256, True)],
        [
            (16, 3000, 256, False),
            (9, 2 * 1400, 128, True),
            (2, 40, 100, False),
            (7, 2 * 2300, 768, True),
        ],
    ),
)
def test_products_with_constant_weights(device, m, n, k, gated):
    a, b = integers(1, m, k, dtype=BF16), integers(2, n, k, dtype=BF16).T
    bias, sums = integers(3, n // 2 if gated else n), wide(a) @ wide(b)
    epilogue = (lambda g, u, bias: g - 2 * u + bias) if gated else (lambda x, bias: x + bias)

    def multiply(a, b, bias):
        options = {"gated": gated, "epilogue": epilogue, "epilogue_args": [bias]}
        return ops.matmul(a, b, constant_b=True, scale_a=0.5, out_dtype=np.float32, **options)

    expected = epilogue(*np.split(sums / 2, 1 + gated, 1), bias)
    assert_exact(checked(device, multiply, a, b, bias), expected, np.float32)


def test_an_infinity_stays_in_its_row_and_column(gpu):
    a, b = np.ones((2, 512), BF16), np.ones((24, 512), BF16).T
    a[1, 300], b[5, 7] = np.inf, np.inf
    b[44] = 0  # The same place in another chunk.
    result = checked(gpu, lambda *x: ops.matmul(*x, constant_b=True), a, b)
    assert_exact(result, wide(a) @ wide(b), BF16)


def test_weights_are_loaded_ahead_only_if_they_are_constant():
    a, b = np.zeros((1, 2048), BF16), np.zeros((2048, 2048), BF16).T
    (code,) = compiled(ops.matmul, a, b, constant_b=True).values()
    ops_checks.assert_takes_the_fast_paths(code)
    producer, others = code.source.split("// The producer")[1].split("// The sender")
    assert (
        "tma_load" in producer
        and "evict_first" in code.ptx
        and "await_previous_grid" not in producer
    )
    assert others.index("await_previous_grid") < others.index("tma_load")
    assert "few_rows_matmul_kernel" not in compiled(ops.matmul, a, b)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 8192, 384), (1, 4096, 384), (4, 6144, 512), (16, 4096, 384), (16, 64, 512)],
)
def test_no_sm_has_room_for_two_blocks(m, n, k):
    a, b, residual = np.zeros((m, k), BF16), np.zeros((n, k), BF16).T, np.zeros((m, n), BF16)

    def main(_):
        alone = compiled(ops.matmul, a, b, constant_b=True)
        return alone | compiled(ops.matmul_all_reduce_rms_norm, a, b, residual, constant_b=True)

    (codes,) = ct.comm.run(main, 1, "cpu")
    assert len(codes) == 2
    for code in codes.values():
        ops_checks.assert_takes_the_fast_paths(code)
        assert 2 * (code.shared_bytes + 1024) > 228 * 1024


def layer(pes, shape, n, k, dtype):
    """Each member has another K."""
    a = [noise(pe, *shape, k * (pe + 1), dtype=dtype) for pe in range(pes)]
    b = [(noise(9 + pe, n, k * (pe + 1)) / k**0.5).astype(dtype).T for pe in range(pes)]
    residual, weight = noise(7, *shape, n, dtype=dtype), noise(8, n, dtype=dtype)
    total = sum(wide(x) @ wide(w) for x, w in zip(a, b))
    return (a, b, [residual.copy() for _ in a], [weight] * pes), total


@pytest.mark.parametrize(
    ("pes", "shape", "n", "k", "dtype"),
    cases(
        [(2, (3,), 2100, 128, BF16)],
        [
            (1, (), 200, 1152, np.float16),
            (2, (), 200, 512 + 128, np.float16),
            (3, (2, 8), 300, 20, np.float32),
            (2, (17,), 64, 32, BF16),
            (2, (0,), 64, 32, BF16),
            (2, (1,), 8200, 16, BF16),
        ],
    ),
)
def test_a_layer_and_its_norm_again_and_again(device, pes, shape, n, k, dtype):
    inputs, total = layer(pes, shape, n, k, dtype)
    summed = wide(inputs[2][0]) + 3 * total

    def thrice(_, a, b, residual, weight):
        for _ in range(3):
            options = {"constant_b": True, "out": (None, residual)}
            results = ops.matmul_all_reduce_rms_norm(a, b, residual, weight, 1e-5, **options)
        return results

    results = on_each_pe(device, thrice, *inputs)
    assert_close(results[0][1], summed, dtype, roundings=4)
    assert_close(results[0][0], ops_checks.rms_norm(summed, inputs[3][0], 1e-5), dtype, roundings=6)
    for others in results[1:]:
        np.testing.assert_array_equal(wide(others), wide(results[0]))


@pytest.mark.parametrize(("m", "n"), [(8, 4096), (13, 2048)])
def test_the_blocks_that_normalise_fit_the_spare_sms(gpu, m, n):
    inputs, total = layer(1, (m,), n, 128, BF16)
    grids = []

    def on_132_sms(_, *arrays):
        with mock.patch.object(JointCall, "workers", 132), recording() as calls:
            results = ops.matmul_all_reduce_rms_norm.__wrapped__(*arrays, 1e-5, constant_b=True)
        grids.extend(launch.grid for launch in calls[0].launches)
        return results

    ((normed, summed),) = on_each_pe(gpu, on_132_sms, *inputs)
    total += wide(inputs[2][0])
    assert_close(summed, total, BF16, roundings=2)
    assert_close(normed, ops_checks.rms_norm(total, inputs[3][0], 1e-5), BF16, roundings=4)
    assert grids == [(132,)]


def test_few_rows_take_one_kernel_and_a_residual_may_be_replaced():
    def launches(rows):
        a = np.ones((rows, 8), np.float32)
        with recording() as calls:
            normed, _ = ops.matmul_all_reduce_rms_norm.__wrapped__(a, a[:8], a, eps=0.0)
        assert (normed == 1).all()
        return len(calls[0].launches)

    assert ct.comm.run(lambda _: (launches(16), launches(17)), 2, "cpu") == [(1, 2)] * 2


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda x, pe: {"residual": x[:, :4]}, r"residual must have the shape \(2, 8\)"),
        (lambda x, pe: {"b": np.ones((4, 8), np.float32)}, "the inner sizes differ"),
        (lambda x, pe: {"out": (x, None)}, r"out\[0\] overlaps a"),
        (lambda x, pe: {"constant_b": 1}, "constant_b must be True or False"),
        (lambda x, pe: {"b": np.ones((8, 8 - pe), "f4"), "residual": x[:, pe:]}, "disagree"),
    ],
)
def test_refusals(change, text):
    def main(world):
        x = np.ones((2, 8), np.float32)
        given = {"a": x, "b": np.ones((8, 8), np.float32), "residual": x}
        ops.matmul_all_reduce_rms_norm(**given)  # After this, only the kernel compares the calls.
        ops.matmul_all_reduce_rms_norm(**given | change(x, world.my_pe))

    with pytest.raises((TypeError, ValueError, RuntimeError), match=text):
        ct.comm.run(main, 2, "cpu")
