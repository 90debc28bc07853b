"""The gradients of `moe` and of its halves, against torch on every PE's tokens at once."""

import pytest

import tilewire as ct

torch = pytest.importorskip("torch", reason="needs PyTorch")
tt = pytest.importorskip("tilewire.torch")
EXPERTS, WIDTH, INNER, CHOICES = 2, 24, 12, 3
TOKENS = 11, 0, 5
NAMES = "result", "x", "weights", "gate_up", "down"


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def swiglu(projected):
    gate, up = projected.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def plain(ids, x, weights, gate_up, down):
    shares = (weights[..., None] * (ids[..., None] == torch.arange(len(down)))).sum(1)
    return torch.einsum("te,eth->th", shares, swiglu(x @ gate_up) @ down)


def whole(ids, x, weights, gate_up, down, **options):
    return tt.moe(x, ids, weights, gate_up, down, max(TOKENS), **options)


def halves(ids, x, weights, gate_up, down, **options):
    sent = tt.moe_dispatch(x, ids, weights, EXPERTS, max(TOKENS), **options)
    hidden = swiglu(tt.grouped_matmul(sent.rows, gate_up, sent.offsets))
    return tt.moe_combine(tt.grouped_matmul(hidden, down, sent.offsets), sent)


def with_gradients(layer, grad, ids, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = layer(ids, *inputs)
    return dict(zip(NAMES, [result, *torch.autograd.grad(result, inputs, grad)]))


def compare(layer, dtype=torch.float64, **tolerance):
    tokens, experts = sum(TOKENS), len(TOKENS) * EXPERTS
    # Some choose nothing, and some one expert twice.
    ids = torch.randint(-1, experts, (tokens, CHOICES), generator=torch.Generator().manual_seed(0))
    x, grad = noise(1, tokens, WIDTH).to(dtype), noise(2, tokens, WIDTH).to(dtype)
    weights = noise(3, tokens, CHOICES).to(torch.promote_types(dtype, torch.float32))
    gate_up = (noise(4, experts, WIDTH, 2 * INNER) / WIDTH**0.5).to(dtype)
    down = (noise(5, experts, INNER, WIDTH) / INNER**0.5).to(dtype)

    def part(tensors, pe):
        return [x.split(TOKENS if x.ndim == 2 else EXPERTS)[pe] for x in tensors]

    inputs = grad, ids, x, weights, gate_up, down
    mine = [part(inputs, pe) for pe in range(len(TOKENS))]
    main = lambda world: [with_gradients(layer, *mine[world.my_pe]) for _ in range(3)][-1]
    found = ct.comm.run(main, len(TOKENS), "cpu", timeout=100)
    expected = with_gradients(plain, *(x if x is ids else x.double() for x in inputs))
    for pe, results in enumerate(found):
        wanted = dict(zip(NAMES, part(expected.values(), pe)))
        torch.testing.assert_close(results, wanted, check_dtype=False, **tolerance)


@pytest.mark.parametrize("layer", [whole, halves])
def test_gradients(layer):
    compare(layer)
    compare(lambda *args: layer(*args, max_rows=25), torch.bfloat16, atol=0.15, rtol=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with a GPU")
@pytest.mark.parametrize("layer", [whole, halves])
def test_gradients_on_a_gpu(layer):
    """With one PE, since torch's first use of a kernel would wait for the others'."""
    ids = torch.randint(-1, EXPERTS, (max(TOKENS), CHOICES)).cuda()
    shapes = (len(ids), WIDTH), ids.shape, (EXPERTS, WIDTH, 2 * INNER), (EXPERTS, INNER, WIDTH)
    inputs = [(noise(seed, *shape) / 3).bfloat16().cuda() for seed, shape in enumerate(shapes)]
    expected = with_gradients(
        plain, inputs[0].double().cpu(), ids.cpu(), *(x.double().cpu() for x in inputs)
    )
    torch.cuda.synchronize()
    (found,) = ct.comm.run(lambda _: with_gradients(layer, inputs[0], ids, *inputs), 1, "cuda")
    torch.testing.assert_close(
        found, expected, atol=0.01, rtol=0.05, check_dtype=False, check_device=False
    )


@pytest.mark.parametrize("layer", [whole, halves])
def test_compiled_gradients(layer):
    compare(torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True))


@pytest.mark.parametrize("layer", [whole, halves])
def test_a_gradient_passes_the_rounding_to_8_bits(layer):
    rounded = lambda *args: layer(*args, dispatch_dtype=torch.float8_e4m3fn)
    compare(rounded, torch.float32, atol=0.7, rtol=0.1)
    with pytest.raises(AssertionError, match="not close"):
        compare(rounded, torch.float32, atol=1e-3, rtol=1e-3)


def one_token():
    ids, shapes = torch.tensor([[1]]), [(1, 4), (1, 1), (2, 4, 6), (2, 3, 4)]
    return ids, *(noise(seed, *shape) for seed, shape in enumerate(shapes))


def test_frozen_experts_and_unused_rows():
    ids, x, weights, *experts = one_token()
    with ct.comm.init("cpu"):
        torch.autograd.gradcheck(
            lambda *two: whole(ids, *two, *experts), [x.requires_grad_(), weights.requires_grad_()]
        )
        sent = tt.moe_dispatch(x, ids, weights, EXPERTS, 300)
        (of_rows,) = torch.autograd.grad(tt.moe_combine(sent.rows, sent).sum(), sent.rows)
    assert sent.rows[0].equal(x[0]) and (of_rows[0] == weights).all()
    assert not sent.rows[1:].any() and not of_rows[1:].any()


@pytest.mark.parametrize("layer", [whole, halves])
def test_other_derivatives_are_refused(layer):
    ids, x, *rest = one_token()
    with ct.comm.init("cpu"):
        with pytest.raises(NotImplementedError, match="forward mode"):
            torch.func.jvp(lambda x: layer(ids, x, *rest), (x,), (x,))
        loss = layer(ids, x.requires_grad_(), *rest).square().sum()
        with pytest.raises(NotImplementedError, match="has no (second )?derivative"):
            torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()


def test_wrong_arguments_are_named():
    ids, x, weights, gate_up, down = one_token()
    with ct.comm.init("cpu"):
        with pytest.raises(ValueError, match=r"moe: .* \(2, 4, 5\) and"):
            whole(ids, x.requires_grad_(), weights, gate_up[..., 1:], down)
        with pytest.raises(ValueError, match="a matrix of 2 rows"):
            tt.moe_combine(x, tt.moe_dispatch(x, ids, weights, EXPERTS, 2))
