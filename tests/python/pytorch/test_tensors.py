"""`tilewire.ops` respects what torch attaches to a tensor, or raises."""

import pytest

import tilewire as ct
from tilewire import ops

torch = pytest.importorskip("torch", reason="needs PyTorch")
forward_ad = torch.autograd.forward_ad


def matrix(seed=0):
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(seed))


def plus(tile, bias):
    return tile + bias


M, IDS = matrix(), torch.zeros(4, 4, dtype=torch.int32)
HEADS = M[None, None]
WRITES = {
    "out": lambda t: ops.matmul(M, M, out=t),
    "a view": lambda t: ops.softmax(M[0], out=t[1]),
    "in place": lambda t: ops.rms_norm(t, out=t),
    "a list": lambda t: ops.grouped_matmul([M, M], [M, M], out=[matrix(), t])[1],
    "first of a pair": lambda t: ops.all_reduce_rms_norm(M, M, out=(t, None))[0],
    "second of a pair": lambda t: ops.all_reduce_rms_norm(M, t, out=(None, t))[1],
    "through a copy": lambda t: ops.all_gather(M, out=t.T),
}
READS = {
    "operand": lambda t: ops.matmul(M, t),
    "scale": lambda t: ops.matmul(M, M, scale_a=t[0]),
    "epilogue_args": lambda t: ops.matmul(M, M, epilogue=plus, epilogue_args=[t]),
    "list": lambda t: ops.grouped_matmul([M, t], [M, M])[1],
    "weight": lambda t: ops.layer_norm(M, M[0], t[0]),
    "values": lambda t: ops.attention(HEADS, HEADS, t[None, None]),
    "collective": lambda t: ops.all_reduce(t),
    "expert_weights": lambda t: ops.moe(M, IDS, t, M[None], M[None, :2], 4),
}
USES = WRITES | READS


@pytest.fixture(autouse=True)
def world():
    with ct.comm.init("cpu") as alone:
        yield alone


@pytest.mark.parametrize("name", WRITES)
def test_a_backward_pass_notices_a_write(name):
    saved = matrix(1)
    loss = (matrix().requires_grad_() * saved).sum()
    WRITES[name](saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", READS)
def test_a_read_is_no_write(name):
    tensor = matrix(1)
    READS[name](tensor)
    assert tensor._version == 0


@pytest.mark.parametrize("name", USES)
def test_no_graph_is_cut(name):
    use, tensor = USES[name], matrix(1).requires_grad_()
    with pytest.raises(RuntimeError, match=r"requires grad.* use tilewire\.torch"):
        use(tensor)
    assert torch.equal(tensor, matrix(1))
    with forward_ad.dual_level(), torch.no_grad():
        with pytest.raises(RuntimeError, match="has a forward-mode tangent"):
            use(forward_ad.make_dual(matrix(1), matrix(2)))
        expected = use(matrix(1))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert torch.equal(use(matrix(1).requires_grad_()), expected)


def test_a_function_of_ones_own_gives_the_derivatives():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return ops.matmul(x, x)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return ops.matmul(grad, x.T) + ops.matmul(x.T, grad)

        @staticmethod
        def jvp(ctx, tangent):
            (x,) = (x.detach() for x in ctx.saved_tensors)
            return ops.matmul(tangent, x) + ops.matmul(x, tangent)

    assert torch.autograd.gradcheck(
        Square.apply, M.double().requires_grad_(), check_forward_ad=True
    )


def negated(tensor):
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg() and torch.equal(view, tensor)
    return view


@pytest.mark.parametrize("name", READS)
def test_a_lazily_negated_input_has_its_values(name):
    torch.testing.assert_close(READS[name](negated(matrix(1))), READS[name](matrix(1)))


def test_a_lazily_negated_out_is_refused():
    with pytest.raises(ValueError, match="out .*lazily negated"):
        ops.softmax(M, out=negated(matrix()))


def fake(tensor):
    return torch._subclasses.FakeTensorMode().from_tensor(tensor)


def pending(tensor):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor(tensor)


def freed():
    view = matrix()[1:]
    view.untyped_storage().resize_(0)
    return view


# A view that starts past the first element has an address, even where there is no memory.
NO_MEMORY = {
    "sparse": (lambda: ops.softmax(M.to_sparse()), "pass a dense tensor"),
    "meta": (lambda: ops.softmax(M.to("meta")), "meta"),
    "fake": (lambda: ops.softmax(fake(M[1:])), "FakeTensor has no memory of its own"),
    "wrapper": (lambda: ops.softmax(pending(M[1:])), r"to_local\(\) or wait\(\)"),
    "zero": (lambda: ops.softmax(torch._efficientzerotensor(4, 4)[1:]), "no memory"),
    "freed": (lambda: ops.softmax(freed()), "no memory"),
    "vmap": (lambda: torch.vmap(ops.softmax)(M), "inside a torch.func transform"),
    "functionalize": (
        lambda: torch.func.functionalize(lambda x: ops.softmax(x[1:]))(M),
        "inside a torch.func transform",
    ),
}


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("name", NO_MEMORY)
def test_a_tensor_without_memory_is_refused(name):
    call, text = NO_MEMORY[name]
    with pytest.raises(ValueError, match=f"softmax: x cannot be used: .*{text}"):
        call()


def test_transforms_that_differentiate_are_refused():
    with pytest.raises(RuntimeError, match="has a forward-mode tangent"):
        torch.func.jvp(ops.softmax, (M,), (M,))
    with pytest.raises(RuntimeError, match="requires grad"):
        torch.func.grad(lambda x: ops.softmax(x).sum())(M)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_trace_that_would_miss_the_kernel_is_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    for trace in torch.jit.trace, lambda function, x: make_fx(function)(x):
        with pytest.raises(RuntimeError, match=r"softmax: torch cannot trace tilewire\.ops"):
            trace(lambda x: ops.softmax(x), M)


def test_a_compiled_function_runs_the_operations_eagerly():
    def function(x, out):
        ops.matmul(x * 2, x, out=out)
        return ops.all_reduce(ops.softmax(ops.matmul(x, x))) + out

    compiled, out = torch.compile(function, backend="aot_eager"), matrix()
    for seed in 1, 2:
        x = matrix(seed)
        torch.testing.assert_close(compiled(x, out), (x @ x).softmax(-1) + 2 * x @ x)
        assert out._version == seed
