"""Under `torch.autocast`, the operations and the layers follow torch's own."""

import pytest

import tilewire as ct
from tilewire import ops

torch = pytest.importorskip("torch", reason="needs PyTorch")
tt = pytest.importorskip("tilewire.torch")
F = torch.nn.functional
TOLERANCE = {"rtol": 0.03, "atol": 0.06}


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def one_expert(x, w):
    gate, up = (x @ w).chunk(2, 1)
    return (F.silu(gate) * up) @ w[:8]


def through_moe(library, x, w):
    ids, weights = x.new_zeros(16, 1, dtype=torch.int32), x.new_ones(16, 1, dtype=torch.float32)
    return library.moe(x, ids, weights, w[None], w[None, :8], 16)


def heads(*matrices):
    return [x[None, None] for x in matrices]


def product(name):
    return lambda library, x, w: getattr(library, name)(x, w), torch.matmul


def attention(name):
    return (
        lambda library, x, w: getattr(library, name)(*heads(x, w, w)),
        lambda x, w: F.scaled_dot_product_attention(*heads(x, w, w)),
    )


PRODUCTS = ["matmul", "all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"]
# Ours in a world of one PE, and torch's.
PAIRS = {
    **{name: product(name) for name in PRODUCTS},
    **{name: attention(name) for name in ("attention", "ring_attention")},
    "grouped_matmul": (
        lambda library, x, w: library.grouped_matmul(x, w[None], x.new_full((1,), 16).int()),
        torch.matmul,
    ),
    "moe": (through_moe, one_expert),
    "softmax": (lambda library, x, _: library.softmax(x), lambda x, _: x.softmax(-1)),
    "rms_norm": (
        lambda library, x, _: library.rms_norm(x),
        lambda x, _: F.rms_norm(x, [16], eps=1e-6),
    ),
    "layer_norm": (lambda library, x, _: library.layer_norm(x), lambda x, _: F.layer_norm(x, [16])),
    "all_reduce": (lambda library, x, _: library.all_reduce(x), lambda x, _: x),
    "all_reduce_rms_norm": (
        lambda library, x, w: library.all_reduce_rms_norm(x, w),
        lambda x, w: (F.rms_norm(x + w, [16], eps=1e-6), x + w),
    ),
}


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with a GPU")
    return request.param


@pytest.mark.parametrize("library", [ops, tt], ids=["ops", "operators"])
@pytest.mark.parametrize("name", PAIRS)
def test_results_have_the_dtypes_of_torchs(name, library, place):
    ours, theirs = PAIRS[name]
    half, single, double = torch.bfloat16, torch.float32, torch.float64
    cases = [(single, single), (half, single), (half, half), (double, double)]
    with ct.comm.init(place), torch.autocast(place, half):
        for first, second in cases[: 3 if "attention" in name else 4]:
            x, w = noise(1, 16, 16).to(place, first), noise(2, 16, 16).to(place, second) / 4
            torch.testing.assert_close(ours(library, x, w), theirs(x, w), **TOLERANCE)


def test_lists_are_cast_and_a_chosen_precision_stays():
    x = noise(1, 16, 16)
    exact = ops.matmul(x, x)
    with torch.autocast("cpu", torch.float16):
        assert ops.grouped_matmul([x], b=[x])[0].dtype == torch.float16
        assert torch.equal(ops.matmul(x, x, out=torch.empty(16, 16)), exact)
        assert torch.equal(ops.matmul(x, x, out_dtype=torch.float32), exact)
        assert torch.equal(ops.matmul(x, x.numpy()), exact)
        assert ops.matmul(x, x, precision="tf32").dtype == torch.float32


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("by_rows", [False, True])
def test_parallel_layers_train_as_whole_ones(by_rows, compiled, place):
    torch.manual_seed(0)
    torch.compiler.reset()
    whole = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Linear(32, 16))

    def train(model, x):
        x = x.detach().requires_grad_()
        with torch.autocast(place, torch.bfloat16):
            y = model(x)
        return y, *torch.autograd.grad(y.float().sum(), [x, *model.parameters()])

    x = noise(1, 4, 16)
    expected = [each.cpu() for each in train(whole.to(place), x.to(place))]
    whole.cpu()

    def main(world):
        model = torch.nn.Sequential(
            tt.ColumnParallelLinear.from_linear(whole[0], sequence_parallel=by_rows),
            tt.RowParallelLinear.from_linear(whole[1], sequence_parallel=by_rows),
        ).to(place)
        if compiled:
            model = torch.compile(model, backend="aot_eager", fullgraph=True)

        def mine(tensor, axis):
            return tensor if axis is None else tensor.chunk(2, axis)[world.my_pe]

        rows = 0 if by_rows else None
        found = train(model, mine(x, rows).to(place))
        parts = list(map(mine, expected, [rows, rows, 0, 0, 1, None]))
        torch.testing.assert_close([each.cpu() for each in found], parts, **TOLERANCE)

    ct.comm.run(main, 2, place, timeout=200)
