"""The gradients of `ring_attention` and `all_reduce_rms_norm`, against torch on whole tensors."""

import pytest

import tilewire as ct

torch = pytest.importorskip("torch", reason="needs PyTorch")
tt = pytest.importorskip("tilewire.torch")
PES = 3


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gradients(function, inputs, grads):
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = function(*inputs)
    return torch.autograd.grad(results, inputs, grads)


@pytest.fixture(params=["eager", "aot_eager"])
def prepare(request):
    if request.param == "eager":
        yield lambda function: function
    else:
        yield torch.compile(fullgraph=True, backend=request.param)
        torch.compiler.reset()


@pytest.mark.parametrize(
    ("causal", "order", "queries", "keys"),
    [
        (True, "contiguous", 37, 37),
        (False, "contiguous", 5, 37),
        (True, "zigzag", 38, 38),
    ],
)
def test_ring_attention(prepare, causal, order, queries, keys):
    rows = 2, 4, PES * queries
    inputs = noise(1, *rows, 16), noise(2, 2, 2, PES * keys, 16), noise(3, 2, 2, PES * keys, 24)
    grads = noise(4, *rows, 24), noise(5, *rows)
    options = {"scale": 0.3, "order": order, "return_lse": True}
    ours = prepare(lambda *heads: tt.ring_attention(*heads, causal, **options))

    def plain(q, k, v):
        scores = 0.3 * q @ k.repeat_interleave(2, 1).mT
        if causal:
            scores = scores + torch.full(scores.shape[2:], -torch.inf).triu(1)
        return scores.softmax(3) @ v.repeat_interleave(2, 1), scores.logsumexp(3)

    def part(tensors, pe):
        chosen = (pe, -1 - pe) if order == "zigzag" else (pe,)
        return [torch.cat([x.chunk(len(chosen) * PES, 2)[i] for i in chosen], 2) for x in tensors]

    def main(world):
        mine = part(inputs, world.my_pe)
        return [*ours(*mine), *gradients(ours, mine, part(grads, world.my_pe))]

    whole = *plain(*inputs), *gradients(plain, inputs, grads)
    expected = [part(whole, pe) for pe in range(PES)]
    found = ct.comm.run(main, PES, "cpu", timeout=200)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_all_reduce_rms_norm(prepare):
    shape = PES, 2, 5, 12
    inputs = noise(1, *shape), noise(2, *shape), noise(3, PES, 12), noise(4, PES, 1).exp()
    grads = noise(5, *shape), noise(6, *shape)
    ours = prepare(lambda x, residual, w, s: tt.all_reduce_rms_norm(x, residual, w, 0.1, scale=s))

    def plain(x, residual, weight, scale):
        y = x.sum(0) + residual
        return y * (y.square().mean(3, True) + 0.1).rsqrt() * (weight / scale)[:, None, None], y

    def main(world):
        return gradients(ours, *([x[world.my_pe] for x in each] for each in (inputs, grads)))

    expected = list(zip(*gradients(plain, inputs, grads)))
    found = ct.comm.run(main, PES, "cpu", timeout=200)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_tangent_of_a_scale():
    x, scale = noise(1, 3, 8), torch.tensor([0.5])
    with ct.comm.init("cpu"):
        function = lambda scale: tt.all_reduce_rms_norm(x, x, scale=scale)[0]
        normed, tangent = torch.func.jvp(function, (scale,), (torch.ones(1),))
    torch.testing.assert_close(tangent, -normed / scale)


def test_an_8_bit_result_passes_its_gradient_on():
    x, grad = noise(1, 3, 8).bfloat16(), noise(2, 3, 8).to(torch.float8_e4m3fn)

    def gradient(dtype):
        function = lambda x: tt.all_reduce_rms_norm(x, x, out_dtype=dtype)[0]
        return gradients(function, [x], grad.to(dtype))

    with ct.comm.init("cpu"):
        torch.testing.assert_close(gradient(grad.dtype), gradient(x.dtype))
