"""The gated and the scaled GEMMs of `tilewire.torch`, against plain torch."""

import numpy as np
import pytest

import tilewire as ct

torch = pytest.importorskip("torch", reason="needs PyTorch")
tt = pytest.importorskip("tilewire.torch")
PES, M, K, N = 2, 8, 256, 256
FP8 = torch.float8_e4m3fn


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def swiglu(both):
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def traced(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("prepare", [lambda function: function, traced], ids=["eager", "traced"])
def test_a_gated_product_and_its_gradients(prepare):
    def plain(a, b):
        return swiglu(a.flatten(0, 1) @ b)

    a, b = noise(1, PES, 3, 16).requires_grad_(), noise(2, PES, 16, 12).requires_grad_()
    grad, whole = noise(3, PES, PES * 3, 6), plain(a, b)
    expected = list(zip(whole, whole, *torch.autograd.grad(whole, (a, b), grad)))
    ours = prepare(lambda a, b: tt.all_gather_matmul(a, b, gated=True))

    def main(world):
        mine = [x[world.my_pe].detach().requires_grad_() for x in (a, b)]
        with torch.no_grad():
            fused = ours(*mine)
        result = ours(*mine)
        return fused, result, *torch.autograd.grad(result, mine, grad[world.my_pe])

    torch.testing.assert_close(ct.comm.run(main, PES, "cpu", timeout=200), expected)


def test_a_gated_product_has_every_derivative():
    a, b = (noise(1, *shape).double().requires_grad_() for shape in [(3, 2), (2, 4)])
    gated = lambda a, b: tt.matmul(a, b, gated=True)
    assert torch.autograd.gradcheck(gated, (a, b), check_forward_ad=True)
    hessians = (
        torch.func.hessian(lambda a, f=f: f(a, b.detach()).sum())(a.detach())
        for f in (gated, lambda a, b: swiglu(a @ b))
    )
    torch.testing.assert_close(*hessians)
    with pytest.raises(ValueError, match=r"needs b to be \(K, 2 \* N\), not \(2, 3\)"):
        gated(a, b[:, :3])


def quantised(seed, *shape, block):
    """8-bit values, their block scales, and what the two stand for."""
    values = noise(seed, *shape).to(FP8)
    scales = noise(seed + 1, *shape[:-2], shape[-2] // block[0], shape[-1] // block[1]).exp() / 8
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return values, scales, values.float() * spread


def every_scaled_product(a, b, of_a, of_b):
    scales, ends = {"scale_a": of_a, "scale_b": of_b}, torch.tensor([M - 1])
    gathered = {"scale_a": of_a.repeat(PES, 1), "scale_b": of_b}
    return [
        tt.matmul(a, b, **scales),
        tt.matmul(a, b, **scales, gated=True),
        tt.matmul(a, b, scale_a=0.5),
        tt.grouped_matmul(a, b[None], ends, scale_a=of_a, scale_b=of_b[None]),
        tt.all_gather_matmul(a, b, **gathered, gated=True),
        tt.matmul_reduce_scatter(a, b, **scales),
        tt.matmul_all_reduce(a, b, **scales),
    ]


def test_products_take_block_scales():
    a, of_a, x = quantised(1, M, K, block=(1, 128))
    b, of_b, w = quantised(3, K, N, block=(128, 128))
    y, compiled = x @ w, traced(every_scaled_product)

    def main(world):
        expected = [
            y,
            swiglu(y),
            a.float() @ b.float() / 2,
            torch.cat([y[:-1], 0 * y[-1:]]),
            swiglu(y).repeat(PES, 1),
            PES * y.chunk(PES)[world.my_pe],
            PES * y,
        ]
        found = compiled(a, b, of_a, of_b)
        torch.testing.assert_close(found, [each.bfloat16() for each in expected])

    ct.comm.run(main, PES, "cpu", timeout=200)


def test_moe_takes_block_scales_and_has_no_gradient_with_them():
    gate_up, of_gate_up, first = quantised(1, 1, K, 2 * N, block=(128, 128))
    down, of_down, second = quantised(3, 1, N, K, block=(128, 128))
    x, ids = noise(5, M, K).requires_grad_(), torch.zeros((M, 1), dtype=torch.int32)
    with ct.comm.init("cpu"):
        scales = {"gate_up_scales": of_gate_up, "down_scales": of_down}
        y = tt.moe(x, ids, torch.ones(M, 1), gate_up, down, M, **scales)
        with pytest.raises(NotImplementedError, match="scaled_moe has no derivative"):
            y.sum().backward()
    expected = swiglu(x @ first[0]) @ second[0]
    assert (y - expected).norm() < 0.08 * expected.norm()  # Both products' rows have 8 bits.


def test_a_scaled_product_refuses_a_gradient_by_name():
    x, scale = noise(1, 4, 4), torch.ones(1, requires_grad=True)
    with pytest.raises(NotImplementedError, match="scaled_matmul has no derivative"):
        tt.matmul(x, x, scale_a=scale).sum().backward()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
def test_the_traced_results_are_like_the_real_ones(dtype):
    x, scale, operators = (4 * noise(1, 4, 4)).to(dtype), torch.ones(1), torch.ops.tilewire
    for operator, args in [
        (operators.gated_matmul, ()),
        (operators.scaled_matmul, (scale, None, False)),
    ]:
        torch.library.opcheck(operator.default, (x, x, *args), test_utils="test_faketensor")


def test_a_scale_may_be_a_numpy_scalar():
    a = noise(0, 16, 16)
    torch.testing.assert_close(tt.matmul(a, a, scale_a=np.float32(2)), 2 * a @ a)
