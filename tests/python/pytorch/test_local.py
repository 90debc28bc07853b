"""The norms, softmax and attention as operators, against torch's own."""

import pytest

from tilewire import ops

torch = pytest.importorskip("torch", reason="needs PyTorch")
tt = pytest.importorskip("tilewire.torch")
F = torch.nn.functional


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with a GPU")
    yield request.param
    torch.compiler.reset()


def ours(x, weight, bias):
    heads = tt.layer_norm(tt.rms_norm(x, weight), weight, bias).transpose(1, 2)
    out, lse = tt.attention(heads[:, :, 3:], heads[:, :2], heads[:, 2:], True, return_lse=True)
    return tt.softmax(tt.attention(out, out, out, scale=0.5), 2), lse


def theirs(x, weight, bias):
    heads = F.layer_norm(F.rms_norm(x, [16], weight, 1e-6), [16], weight, bias).transpose(1, 2)
    k, v = (each.repeat_interleave(2, 1) for each in heads.chunk(2, 1))
    seen = x.new_ones(x.shape[1] - 3, x.shape[1], dtype=torch.bool).tril(3)
    scores = (heads[:, :, 3:] @ k.mT / 4).masked_fill(~seen, -torch.inf)
    out = scores.softmax(3).to(v.dtype) @ v
    out = F.scaled_dot_product_attention(out, out, out, scale=0.5)
    return out.softmax(2), scores.float().logsumexp(3)


def trained(model, place, length, autocast=False):
    inputs = noise(1, 2, length, 4, 16), noise(2, 16) / 2, noise(3, 16) / 2
    inputs = [x.to(place).requires_grad_() for x in inputs]
    with torch.autocast(place, torch.bfloat16, autocast):
        out, lse = model(*inputs)
    loss = (out * noise(4, *out.shape).to(place)).sum() + lse.mean()
    return out, lse, *torch.autograd.grad(loss, inputs)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_match_torchs(place, compiled, autocast):
    model = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    for length in 9, 14:  # The second compiles with a symbolic length.
        expected = trained(theirs, place, length, autocast)
        for found, wanted in zip(trained(model, place, length, autocast), expected, strict=True):
            tolerance = (0.05 if autocast else 1e-4) * wanted.abs().max().item()
            torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)


def test_torchs_switch_makes_attention_deterministic(place, monkeypatch):
    asked, backward = [], ops.attention_backward

    def spy(*args, **options):
        asked.append(options["deterministic"])
        return backward(*args, **options)

    monkeypatch.setattr(ops, "attention_backward", spy)
    x = noise(1, 1, 2, 600, 64).to(place, torch.bfloat16).requires_grad_()
    gradient = lambda: torch.autograd.grad(tt.attention(x, x, x, True).sum(), x)[0]
    gradient()
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(gradient(), gradient())
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [False, True, True]


def pages():
    table, lengths = torch.tensor([[2, 0], [1, -1]]), torch.tensor([7, 3])
    return noise(1, 3, 4, 16), noise(2, 3, 4, 2, 16), noise(3, 3, 4, 2, 8), table, lengths


def test_paged_attention_compiles_and_follows_autocast():
    options = {"q_offsets": torch.tensor([2, 3]), "scale": 0.5, "window": 3, "return_lse": True}
    compiled = torch.compile(tt.paged_attention, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        compiled(*pages(), **options), ops.paged_attention(*pages(), **options)
    )
    with torch.autocast("cpu", torch.bfloat16):
        for library in tt, ops:
            assert library.paged_attention(*pages(), **options)[0].dtype == torch.bfloat16


def leaves(*shapes):
    return [noise(i, *shape).requires_grad_() for i, shape in enumerate(shapes)]


HEADS = (1, 2, 3, 16), (1, 1, 5, 16), (1, 1, 5, 8)
SAMPLES = {
    "rms_norm": lambda: (*leaves((3, 5)), None, 0.1),
    "layer_norm": lambda: (*leaves((3, 5), (5,), (5,)), 0.1),
    "softmax": lambda: (leaves((3, 5))[0].T, 0),
    "attention": lambda: (*leaves(*HEADS), True, None),
    "attention_with_lse": lambda: (*leaves(*HEADS), False, 0.5),
    "paged_attention": lambda: (*pages(), torch.tensor([2, 3]), None, 2),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.tilewire, name).default, SAMPLES[name]())
    assert set(results.values()) == {"SUCCESS"}


def test_the_profiler_names_operators_and_operations():
    x = noise(1, 4, 4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(4):  # The last two are replays.
            ops.matmul(x, x)
        tt.rms_norm(x.requires_grad_()).sum().backward()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["tilewire.ops.matmul"] == 4
    assert {"tilewire::rms_norm", "tilewire::rms_norm_backward"} <= counts.keys()
