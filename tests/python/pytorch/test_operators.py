"""`tilewire.torch`, against plain torch on whole tensors."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilewire as ct

torch = pytest.importorskip("torch", reason="needs PyTorch")
tt = pytest.importorskip("tilewire.torch")
PES = 3


def noise(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def with_gradients(function, *inputs, seed=0):
    """The result, and the inputs' gradients for a random loss."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return result, torch.autograd.grad(result, inputs, noise(seed, *result.shape))


@pytest.fixture(autouse=True)
def forget_compiles():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 7), (7, 3)],
        [(2, 5, 7), (7, 3)],
        [(2, 1, 5, 7), (3, 7, 4)],
        [(7,), (2, 7, 3)],
        [(7,)] * 2,
    ],
)
def test_matmul_gradients(shapes):
    inputs = [noise(i, *shape) for i, shape in enumerate(shapes)]
    torch.testing.assert_close(
        with_gradients(tt.matmul, *inputs), with_gradients(torch.matmul, *inputs)
    )


def test_grouped_matmul_gradients():
    offsets, inputs = torch.tensor([4, 4, 150]), (noise(1, 152, 7), noise(2, 3, 7, 5))

    def plain(a, b):
        return torch.cat([a[:4] @ b[0], a[4:150] @ b[2], a.new_zeros(2, 5)])

    ours = with_gradients(lambda a, b: tt.grouped_matmul(a, b, offsets), *inputs)
    torch.testing.assert_close(ours, with_gradients(plain, *inputs))


COUNTS = torch.tensor([[1, 0, 3], [2, 2, 2], [0, 0, 1]])


def unevenly(xs, _, pe):
    parts = [x[: sent.sum()].split(sent.tolist())[pe] for x, sent in zip(xs, COUNTS)]
    return torch.cat([*parts, xs.new_zeros(7 - COUNTS[:, pe].sum(), 2, 4)])


# Ours on a PE's tensors, and the same from the stacked tensors of all.
JOINT = {
    "all_reduce": (lambda x, w, pe: tt.all_reduce(x) @ w, lambda x, w, pe: x.sum(0) @ w[pe]),
    "all_gather": (lambda x, w, pe: tt.all_gather(x) @ w, lambda x, w, pe: x.flatten(0, 1) @ w[pe]),
    "reduce_scatter": (
        lambda x, w, pe: tt.reduce_scatter(x) @ w,
        lambda x, w, pe: x.sum(0).chunk(PES)[pe] @ w[pe],
    ),
    "all_to_all": (
        lambda x, w, pe: tt.all_to_all(x) @ w,
        lambda x, w, pe: x.chunk(PES, 1)[pe].flatten(0, 1) @ w[pe],
    ),
    "uneven": (
        lambda x, w, pe: tt.all_to_all(x, COUNTS[pe], max_rows=7)[0] @ w,
        lambda x, w, pe: unevenly(x, w, pe) @ w[pe],
    ),
    "all_gather_matmul": (
        lambda x, w, pe: tt.all_gather_matmul(x, w),
        lambda x, w, pe: x.flatten(0, 1) @ w[pe],
    ),
    "matmul_reduce_scatter": (
        lambda x, w, pe: tt.matmul_reduce_scatter(x, w),
        lambda x, w, pe: (x @ w[:, None]).sum(0).chunk(PES)[pe],
    ),
    "matmul_all_reduce": (
        lambda x, w, pe: tt.matmul_all_reduce(x, w),
        lambda x, w, pe: (x @ w[:, None]).sum(0),
    ),
}


@pytest.mark.parametrize("name", JOINT)
def test_gradients_are_those_of_the_sum_of_the_losses(name):
    ours, plain = JOINT[name]
    xs, ws = noise(1, PES, 6, 2, 4), noise(2, PES, 4, 5)

    def main(world):
        pe = world.my_pe
        return with_gradients(lambda x, w: ours(x, w, pe), xs[pe], ws[pe], seed=pe)

    results, gradients = zip(*ct.comm.run(main, PES, "cpu"))
    each = [with_gradients(lambda x, w: plain(x, w, pe), xs, ws, seed=pe) for pe in range(PES)]
    torch.testing.assert_close(list(results), [result for result, _ in each])
    for i in range(2):
        expected = sum(theirs[i] for _, theirs in each)
        torch.testing.assert_close(torch.stack([mine[i] for mine in gradients]), expected)


def test_only_a_sum_has_a_gradient():
    with pytest.raises(NotImplementedError, match="not for 'max'"):
        ct.comm.run(
            lambda _: with_gradients(lambda x: tt.all_reduce(x, "max"), noise(1, 3)), 2, "cpu"
        )


def test_a_backward_pass_on_another_thread_finds_its_world():
    def forward():
        x = torch.ones(3, requires_grad=True)
        return x, tt.all_reduce(x).sum()

    with ThreadPoolExecutor(1) as autograd, ThreadPoolExecutor(1) as second:
        with ct.comm.init("cpu"):
            own = second.submit(ct.comm.init, "cpu").result()
            (x, loss), (_, of_closed) = forward(), second.submit(forward).result()
            second.submit(own.close).result()
            autograd.submit(loss.backward).result()
            assert x.grad.tolist() == [1, 1, 1]
            with pytest.raises(ct.comm.CommError, match="ended"):  # It does not take the first's.
                autograd.submit(of_closed.backward).result()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with a GPU")
def test_a_backward_pass_on_a_gpu_can_communicate():
    def main(world):
        x = torch.ones(8, device="cuda", requires_grad=True)
        tt.all_reduce(x).sum().backward()
        return x.grad.tolist()

    assert ct.comm.run(main, 2, "cuda") == [[2.0] * 8] * 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("by_rows", [False, True])
def test_parallel_layers_train_as_whole_ones(by_rows, compiled):
    torch.manual_seed(0)
    whole = torch.nn.Sequential(
        torch.nn.Linear(5, 8), torch.nn.GELU(), torch.nn.Linear(8, 3)
    ).double()
    x, target = noise(1, 4, 3, 5).requires_grad_(), noise(2, 4, 3, 3)
    layers = copy.deepcopy(whole)
    loss = (whole(x) * target).sum()
    loss.backward()

    def rows(tensor, team):
        return tensor.chunk(2)[team.my_pe] if by_rows else tensor

    def main(world):
        team = world.split_2d(2)[1]
        options = {"sequence_parallel": by_rows, "team": team}
        first = tt.ColumnParallelLinear.from_linear(layers[0], **options)
        second = tt.RowParallelLinear.from_linear(layers[2], **options)
        model = torch.nn.Sequential(first, torch.nn.GELU(), second)
        if compiled:
            model = torch.compile(model, backend="aot_eager", fullgraph=True)
        mine = rows(x, team).detach().requires_grad_()
        y = model(mine)
        (y * rows(target, team)).sum().backward()
        torch.testing.assert_close(y, rows(layers(x), team))
        torch.testing.assert_close(mine.grad, rows(x.grad, team))
        for ours, theirs, axis in [
            (first.weight, whole[0].weight, 0),
            (first.bias, whole[0].bias, 0),
            (second.weight, whole[2].weight, 1),
        ]:
            torch.testing.assert_close(ours.grad, theirs.grad.chunk(2, axis)[team.my_pe])
        torch.testing.assert_close(second.bias.grad, whole[2].bias.grad)

    ct.comm.run(main, 4, "cpu")


def test_new_layers_differ_in_their_parts_and_agree_in_their_results():
    def main(world):
        with pytest.raises(ValueError, match="7 features cannot be split over 2 PEs"):
            tt.ColumnParallelLinear(4, 7)
        layer = tt.RowParallelLinear(8, 3)
        return layer.weight, layer(torch.ones(4))

    (first, y), (second, other_y) = ct.comm.run(main, 2, "cpu")
    assert not torch.equal(first, second) and torch.equal(y, other_y)
    torch.testing.assert_close(y, (first + second).sum(1))


def every_operator(x, ids, gate_up, down):
    heads, ends = x.reshape(1, 2, -1, 8), torch.tensor([2, 6])
    return (
        tt.matmul(x, x.T),
        tt.grouped_matmul(x, gate_up, ends),
        tt.softmax(tt.layer_norm(tt.rms_norm(x.T), x[:, 0]), 0),
        tt.attention(heads, heads, heads[..., :4], True),
        tt.ring_attention(heads, heads[:, :1], heads[:, :1], True, scale=0.5),
        tt.all_to_all(tt.reduce_scatter(tt.all_gather(tt.all_reduce(x, "max")))),
        tt.all_to_all(x, ends[:1].repeat(x.shape[0])[: tt.all_gather(ends[:1]).shape[0]]),
        tt.matmul_all_reduce(tt.matmul_reduce_scatter(tt.all_gather_matmul(x, x.T), x), x.T),
        tt.all_reduce_rms_norm(x, x, x[0], out_dtype=torch.float16),
        tt.moe(x, ids, x[:, :2], gate_up, down, x.shape[0]),
    )


@pytest.mark.parametrize("backend", ["inductor"])
def test_one_compiled_function_serves_worlds_of_any_size(backend):
    compiled = torch.compile(every_operator, fullgraph=True, backend=backend)

    def main(world):
        x, *experts = (noise(world.my_pe, *s).float() for s in [(6, 16), (2, 16, 8), (2, 4, 16)])
        ids = torch.arange(12).reshape(6, 2) % 4
        torch.testing.assert_close(compiled(x, ids, *experts), every_operator(x, ids, *experts))

    for pes in 2, 3:
        ct.comm.run(main, pes, "cpu", timeout=200)
