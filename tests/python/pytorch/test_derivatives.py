"""Forward mode, higher orders and `torch.func`, for the operators of `tilewire.torch`."""

import pytest

import tilewire as ct

torch = pytest.importorskip("torch", reason="needs PyTorch")
tt = pytest.importorskip("tilewire.torch")
forward_ad = torch.autograd.forward_ad
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def layer(kind, **options):
    def run(x, w):
        parameters = {"weight": w, "bias": w[0] * 2}
        return torch.func.functional_call(kind(2, 2, **options), parameters, x)

    return run


ROW = noise(3, 2, 5)  # Rows of two elements would normalise to nearly constants.
DIFFERENTIABLE = {
    "matmul": tt.matmul,
    "grouped_matmul": lambda x, w: tt.grouped_matmul(x, torch.stack([w, x]), torch.tensor([1, 2])),
    "rms_norm": lambda x, w: tt.rms_norm(tt.rms_norm(x @ ROW, w[0] @ ROW, 0.5), None, 0.1),
    "layer_norm": lambda x, w: tt.layer_norm(tt.layer_norm(x @ ROW, *w @ ROW, 0.5), eps=0.1),
    "softmax": lambda x, w: tt.softmax(x @ ROW, 0) * tt.softmax(w @ ROW),
    "collectives": lambda x, w: tt.all_to_all(
        tt.reduce_scatter(tt.all_gather(tt.all_reduce(x * w)))
    ),
    "all_reduce_rms_norm": lambda x, w: torch.mul(
        *tt.all_reduce_rms_norm(x @ ROW, w @ ROW, w[0] @ ROW, 0.5, scale=torch.tensor([0.25]))
    ),
    "uneven": lambda x, w: tt.all_to_all(x * w, torch.tensor([1]))[0],
    "all_gather_matmul": tt.all_gather_matmul,
    "matmul_reduce_scatter": tt.matmul_reduce_scatter,
    "matmul_all_reduce": tt.matmul_all_reduce,
    "column": layer(tt.ColumnParallelLinear),
    "row": layer(tt.RowParallelLinear, sequence_parallel=True),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_two_orders_of_both_modes_match_finite_differences(name):
    function, inputs = DIFFERENTIABLE[name], [noise(i, 2, 2).requires_grad_() for i in (1, 2)]
    with ct.comm.init("cpu"):
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("names", [["weight", "bias"], ["bias"]])
def test_tangents_cross_between_pes(names):
    whole, x = torch.nn.Linear(4, 6).double(), noise(1, 3, 4)
    tangents = {"weight": noise(2, 6, 4), "bias": noise(3, 6)}

    def tangent(module, x, tangents):
        duals = {
            name: forward_ad.make_dual(getattr(module, name), tangents[name]) for name in names
        }
        return forward_ad.unpack_dual(torch.func.functional_call(module, duals, x)).tangent

    def main(world):
        mine = tangents | {"weight": tangents["weight"].chunk(2, 1)[world.my_pe]}
        return tangent(tt.RowParallelLinear.from_linear(whole), x.chunk(2, 1)[world.my_pe], mine)

    with forward_ad.dual_level():  # There is one for all threads.
        torch.testing.assert_close(ct.comm.run(main, 2, "cpu"), [tangent(whole, x, tangents)] * 2)


TRANSFORMS = {
    "grad": torch.func.grad,
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f: lambda x: torch.vmap(torch.func.grad(f))(torch.stack([x, x.cos()])),
    "hessian": torch.func.hessian,
    "forward twice": lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
    "reverse twice": lambda f: torch.func.jacrev(torch.func.jacrev(f)),
    "reverse of forward": lambda f: torch.func.jacrev(torch.func.jacfwd(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_torchs(name):
    def transformed(matmul):
        return TRANSFORMS[name](lambda x: matmul(x, x.T).sin().sum())(noise(1, 2, 3))

    torch.testing.assert_close(transformed(tt.matmul), transformed(torch.matmul))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_the_norms_and_softmax_agree_with_torchs(name):
    def transformed(rms_norm, layer_norm, softmax):
        loss = lambda x: softmax(layer_norm(rms_norm(x, x[0]), x[1], x[0]), 1).sin().sum()
        return TRANSFORMS[name](loss)(noise(1, 2, 3))

    theirs = transformed(
        lambda x, w: x * w / (x.square().mean(1, True) + 1e-6).sqrt(),
        lambda x, w, b: (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt() * w + b,
        torch.softmax,
    )
    torch.testing.assert_close(transformed(tt.rms_norm, tt.layer_norm, tt.softmax), theirs)


def test_attention_has_only_first_gradients():
    x = noise(1, 1, 1, 3, 16).float()
    loss = lambda x: tt.attention(x, x, x).sin().sum()
    theirs = lambda x: ((x @ x.mT / 4).softmax(3) @ x).sin().sum()
    torch.testing.assert_close(TRANSFORMS["vmap"](loss)(x), TRANSFORMS["vmap"](theirs)(x))
    with pytest.raises(NotImplementedError, match="has no derivative in forward mode"):
        TRANSFORMS["jvp"](loss)(x)
    with pytest.raises(NotImplementedError, match="attention_backward has no derivative"):
        TRANSFORMS["reverse twice"](loss)(x)


@pytest.mark.parametrize("name", ["attention", "ring_attention"])
def test_the_log_sum_exp_is_written_only_for_a_gradient(name):
    def writes_it(x):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            getattr(tt, name)(x, x, x)
        return f"tilewire::{name}_with_lse" in {event.name for event in profile.events()}

    x = noise(1, 1, 1, 3, 16).float()
    with ct.comm.init("cpu"):
        assert not writes_it(x) and writes_it(x.requires_grad_())
        assert not torch.no_grad()(writes_it)(x)
        # Only the outer of two transforms differentiates it.
        scaled = lambda x: torch.func.grad(lambda s: s * getattr(tt, name)(x, x, x).sum())(x.sum())
        (expected,) = torch.autograd.grad(getattr(tt, name)(x, x, x).sum(), x)
        torch.testing.assert_close(torch.func.grad(scaled)(x), expected)


def test_a_compiled_function_has_its_tangent():
    def tangent(matmul, x):
        return torch.func.jvp(lambda y: matmul(y, y) + y, (x,), (x.cos(),))[1]

    compiled, x = torch.compile(tangent, backend="aot_eager", fullgraph=True), noise(1, 2, 2)
    torch.testing.assert_close(compiled(tt.matmul, x), tangent(torch.matmul, x))


def attend_to_a_page(x):
    q, one = x[0].float().expand(1, 1, 16), torch.ones(1, dtype=torch.int32)
    return tt.paged_attention(q, q[None], q[None], one[None] - 1, one)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (attend_to_a_page, "tilewire::paged_attention has no derivative"),
        (lambda x: tt.all_reduce(x, "max"), "not for 'max'"),
    ],
)
def test_a_missing_derivative_is_never_zero(function, text):
    x = noise(1, 3)
    with ct.comm.init("cpu"):
        with pytest.raises(NotImplementedError, match=text):
            torch.func.jvp(function, (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=text):
            function(forward_ad.make_dual(x, x))
        result = function(x.requires_grad_())
        with pytest.raises(NotImplementedError, match=text):
            result.sum().backward()


def test_a_learned_scale_is_refused():
    x = torch.ones(1, 1, 2, 16)
    with pytest.raises(TypeError, match="scale has no gradient"):
        tt.attention(x, x, x, scale=torch.ones((), requires_grad=True))


def test_a_tangent_on_a_number_is_refused():
    x, one, forward_ad = torch.ones(1, 1, 2, 16), torch.ones(()), torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(TypeError, match="scale has no gradient"):
        tt.attention(x, x, x, scale=forward_ad.make_dual(one, one))
    with pytest.raises(TypeError, match="eps has no gradient"):
        torch.func.jvp(lambda eps: tt.rms_norm(x, None, eps), (one,), (one,))


def test_lazy_and_inference_tensors_have_their_values():
    x = noise(1, 3, 3)
    torch.testing.assert_close(tt.matmul(torch.complex(x, x).conj().imag, x), -x @ x)
    with torch.inference_mode():
        copy = x.clone()
    torch.testing.assert_close(tt.matmul(copy, x), x @ x)
    assert not tt.matmul(torch._efficientzerotensor(3, 3, dtype=x.dtype), x).any()
