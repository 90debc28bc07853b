"""The backward passes of attention, the norms and softmax."""

import numpy as np
import ops_checks
import pytest
from ops_checks import BF16, assert_close, cases, checked, compiled, fetch, noise, wide

import tilewire as ct
from tilewire import ops
from tilewire.ops._call import Call


def attention_gradients(grad, q, k, v, causal, scale=None, **options):
    forward = ops.attention(q, k, v, causal, scale=scale, return_lse=True)
    return ops.attention_backward(grad, q, k, v, *forward, causal, scale=scale, **options)


def assert_gradients(found, expected, dtype):
    """A gradient sums terms of both signs, so it errs by roundings of the largest in its row."""
    for ours, theirs in zip(map(fetch, found), expected, strict=True):
        assert ours.dtype == dtype
        size = np.abs(theirs).max(-1, keepdims=True) + np.abs(theirs).mean()
        tolerance = {BF16: 2e-2, np.float16: 3e-3, np.float32: 2e-5}[dtype]
        np.testing.assert_allclose(wide(ours) / size, theirs / size, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "heads", "lengths", "widths", "causal", "deterministic"),
    cases(
        [(BF16, (2, 1), (130, 200), (128, 128), True, False)],
        [
            (np.float16, (2, 2), (140, 135), (56, 40), False, True),
            (np.float32, (3, 1), (20, 37), (5, 3), True, False),
        ],
    ),
)
def test_attention(device, dtype, heads, lengths, widths, causal, deterministic):
    q = noise(1, 2, lengths[0], heads[0], widths[0], dtype=dtype).swapaxes(1, 2)
    k, v = (noise(2 + i, 2, heads[1], lengths[1], widths[i], dtype=dtype) for i in (0, 1))
    grad, grad_lse = noise(4, *q.shape[:3], widths[1], dtype=dtype), noise(5, *q.shape[:3])
    forward = ops.attention(q, k, v, causal, scale=0.1, return_lse=True)

    def backward(*x):
        options = {"scale": 0.1, "grad_lse": x[-1], "deterministic": deterministic}
        return ops.attention_backward(*x[:-1], causal, **options)

    found = checked(device, backward, grad, q, k, v, *forward, grad_lse)
    expected = ops_checks.attention_gradients(grad, q, k, v, causal, 0.1, grad_lse)
    assert_gradients(found, expected, dtype)


def test_the_additions_of_a_gpu_pass_the_checker(monkeypatch):
    monkeypatch.setattr(Call, "on_gpu", True)
    grad, q, k, v = noise(1, 4, 1, 1, 300, 16)
    (found,) = ct.comm.run(lambda _: attention_gradients(grad, q, k, v, True), 1, "cpu", check=True)
    assert_gradients(found, ops_checks.attention_gradients(grad, q, k, v, True), np.float32)


@pytest.mark.parametrize("padding", [-np.inf, -1e30])
def test_keys_without_weight_get_no_gradient(padding):
    grad, q, k, v = noise(1, 4, 1, 1, 200, 16)
    q[..., 0], k[:, :, :150, 0], grad[:, :, :150] = 1, padding, 0
    _, *found = attention_gradients(grad, q, k, v, True)
    assert not np.any([x[:, :, :150] for x in found])
    expected = ops_checks.attention_gradients(*(x[:, :, 150:] for x in (grad, q, k, v)), True)
    assert_gradients([x[:, :, 150:] for x in found], expected[1:], np.float32)


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_attention_without_queries_or_keys(device, lengths):
    q, k = (device.array(noise(1, 1, 1, length, 16, dtype=BF16)) for length in lengths)
    found = list(map(fetch, attention_gradients(q, q, k, k, False)))
    assert [x.shape for x in found] == [q.shape, k.shape, k.shape]
    assert not any(x.any() for x in found)


@pytest.mark.parametrize(("causal", "addition"), [(False, "add.v4.f32"), (True, "cp.reduce.async")])
def test_five_products_are_pipelined_on_hopper(causal, addition):
    heads = [np.zeros((2, 2, 256, 128), BF16) for _ in range(5)]
    lse = np.zeros((2, 2, 256), np.float32)
    (code,) = compiled(ops.attention_backward, *heads, lse, causal, only="gradients").values()
    ops_checks.assert_takes_the_fast_paths(code)
    assert addition in code.ptx and "convert_layout" not in code.lowered_ir
    assert code.lowered_ir.count("tma_load %statistics") == 2


def norm_gradients(grad, x, weight, eps, centres):
    centred = lambda y: y - y.mean(-1, keepdims=True) if centres else y
    grad, x = wide(grad), centred(wide(x))
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    normal, weighted, rows = x * scale, grad * wide(weight), tuple(range(x.ndim - 1))
    of_x = (centred(weighted) - normal * (weighted * normal).mean(-1, keepdims=True)) * scale
    return of_x, (grad * normal).sum(rows), grad.sum(rows)


@pytest.mark.parametrize(
    ("shape", "dtype", "centres"),
    cases(
        [((37, 1100), BF16, False), ((37, 1100), BF16, True), ((0, 1100), BF16, True)],
        [((3, 301, 7), np.float32, False), ((2, 140_001), np.float64, True)],
    ),
)
def test_norms(device, shape, dtype, centres):
    x = (noise(1, *shape) + np.linspace(3, 9, shape[-1])).astype(dtype)
    grad, weight = noise(2, *shape, dtype=dtype), noise(3, shape[-1], dtype=dtype)
    backward = ops.layer_norm_backward if centres else ops.rms_norm_backward
    found = checked(device, lambda *x: backward(*x, 0.25), grad, x, *[weight] * (1 + centres))
    assert len(found) == 2 + centres
    for ours, theirs in zip(found, norm_gradients(grad, x, weight, 0.25, centres)):
        assert_close(ours, theirs, dtype, roundings=4)


def test_norms_of_views_without_weights_or_eps():
    grad, x = noise(1, 5, 3, 50).swapaxes(0, 1), noise(2, 3, 5, 100)[..., ::2]
    bias, out = noise(3, 50, dtype=np.float16), np.empty((5, 3, 50), np.float32).swapaxes(0, 1)
    for _ in range(3):  # The last call is a replay.
        of_x, of_weight, of_bias = ops.layer_norm_backward(
            grad, x, None, bias, 0, out=(out, None, None)
        )
    expected = norm_gradients(grad, x, 1, 0, True)
    assert of_x is out and of_weight is None
    assert_close(of_x, expected[0], np.float32)
    assert_close(of_bias, expected[2], np.float16)
    of_weight = ops.rms_norm_backward(grad, x, bias.astype(np.float32), 0)[1]
    assert_close(of_weight, norm_gradients(grad, x, 1, 0, False)[1], np.float32)


def test_the_gradient_of_a_weight_has_the_same_bits_in_any_schedule(monkeypatch):
    monkeypatch.setattr(Call, "workers", 9)
    grad, x = noise(1, 2, 5000, 64)
    backward = lambda _: ops.layer_norm_backward(grad, x, x[0], x[1])[1:]
    runs = [ct.comm.run(backward, 1, "cpu", seed=seed) for seed in (1, 2, 3)]
    np.testing.assert_array_equal(runs[1:], [runs[0]] * 2)


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    cases([((5, 1100), BF16, -1)], [((9, 4, 30), np.float32, 0), ((2, 140_001), np.float32, 1)]),
)
def test_softmax_in_place(device, shape, dtype, axis):
    grad, y = noise(1, *shape, dtype=dtype), ops.softmax(noise(2, *shape, dtype=dtype), axis)
    placed = device.array(grad)
    assert ops.softmax_backward(placed, device.array(y), axis, out=placed) is placed
    expected = wide(y) * (wide(grad) - (wide(grad) * wide(y)).sum(axis, keepdims=True))
    assert_close(device.numpy(placed), expected, dtype)


def test_a_norm_holds_its_row_in_registers():
    grad, x = np.zeros((2, 8, 4096), BF16)
    (code,) = compiled(ops.rms_norm_backward, grad, x, x[0], only="norm").values()
    assert (code.spilled_bytes, code.remarks) == (0, ())


X, HEAD = noise(1, 4, 8), noise(1, 1, 1, 4, 8)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: ops.rms_norm_backward(X[:2], X), r"grad must have the shape \(4, 8\)"),
        (lambda: ops.rms_norm_backward(X, X, out=X.copy()), "out must be a tuple of 2"),
        (lambda: ops.rms_norm_backward(X, X, out=(None, X[0].copy())), r"out\[1\] must be None"),
        (lambda: ops.layer_norm_backward(X, X, out=(X, None, None)), r"out\[0\] overlaps x"),
        (lambda: ops.softmax_backward(X.astype(BF16), X), "grad must be float32"),
        (lambda: ops.softmax_backward(X, X, 2), "result has no axis 2"),
        (lambda: ops.attention_backward(*[HEAD] * 6), "lse must have the shape"),
    ],
)
def test_refusals(call, text):
    with pytest.raises((TypeError, ValueError), match=f"_backward: {text}"):
        call()
