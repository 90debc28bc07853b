"""The backward passes: attention's beside cuDNN and torch's flash, and the norms' beside a copy."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import mode, tensors, whole_gpu
from bench.case import Case, Contender, copy_of
from bench.groups.bandwidth import EPS, ROW_COUNT, ROW_FUNCTIONS
from bench.mode import counted, sized
from bench.row import Row
from bench.tensors import noise
from tilewire import ops

TOKENS, MODEL_WIDTH = 16384, 2048
NORM_TARGET = 0.85
NEARBY = 8

Gradients = Sequence[Tensor]


def backward_of(
    function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor
) -> Callable[[], Gradients]:
    """Torch's backward pass. The first call also runs the forward pass, which is then kept."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = cache(partial(function, *leaves))
    return lambda: torch.autograd.grad(result(), leaves, grad, retain_graph=True)


def both_passes(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> Gradients:
    """The result, and then the gradients of the inputs."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, grad)


def in_float32(function: Callable[..., Tensor], *arguments: Tensor) -> Gradients:
    return backward_of(function, *(each.float() for each in arguments))()


def sdpa(backend: SDPBackend, causal: bool, *heads: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH if mode.REHEARSAL else backend):
        return functional.scaled_dot_product_attention(*heads, is_causal=causal)


def attention_gradients(causal: bool, *arguments: Tensor) -> Gradients:
    """In float32, given the result's gradient, the queries, the keys and the values."""
    heads = zip(*(each.flatten(0, 1).split(1) for each in arguments), strict=True)
    found = [in_float32(partial(sdpa, SDPBackend.MATH, causal), *head) for head in heads]
    return [torch.cat(each).view(arguments[0].shape) for each in zip(*found, strict=True)]


def check_attention_gradients(gradients: Gradients, expected: Gradients) -> None:
    for found, wanted in zip(gradients, expected, strict=True):
        # A row's terms may cancel, which leaves the error that the rounding of the forward result
        # makes in each. So the measure is the largest size of the rows at nearby positions.
        size = wanted.square().mean((0, 1, 3)).sqrt()
        size = functional.max_pool1d(size[None], 2 * NEARBY + 1, 1, NEARBY).T.clamp_min(size.mean())
        tensors.assert_close(found / size, wanted / size, 0.05, floor=1)


def attention(length: int, width: int, causal: bool, deterministic: bool = False) -> Row:
    shape = counted(TOKENS // length), counted(MODEL_WIDTH // width), sized(length), width
    grad, q, k, v = arguments = [noise(*shape) for _ in range(4)]
    expected = cache(partial(attention_gradients, causal, *arguments))

    def peer(name: str, backend: SDPBackend, target: float | None) -> Contender:
        action = backward_of(partial(sdpa, backend, causal), *arguments)
        return Contender(name, action, None if deterministic else target)

    forward = ops.attention(q, k, v, causal, return_lse=True)
    out = tuple(map(torch.empty_like, (q, k, v)))
    ours = partial(ops.attention_backward, grad, q, k, v, *forward, causal, out=out)
    case = Case(
        partial(ours, deterministic=deterministic),
        lambda gradients: check_attention_gradients(gradients, expected()),
        peer("cuDNN", SDPBackend.CUDNN_ATTENTION, 0.9 if width == 128 else None),
        peer("torch's flash", SDPBackend.FLASH_ATTENTION, None if width == 128 else 1.0),
    )
    work = (5 if causal else 10) * q.numel() * k.shape[2]
    return whole_gpu.measure(case).with_rate("TFLOP/s", work / 1e12)


def along_rows(name: str, width: int) -> Row:
    _, theirs, vectors = ROW_FUNCTIONS[name]
    grad, x = (noise(sized(ROW_COUNT), sized(width)) for _ in range(2))
    inputs = x, *(noise(x.shape[1]) for _ in range(vectors))
    out = tuple(map(torch.empty_like, inputs))
    if name == "softmax":
        ours = partial(ops.softmax_backward, grad, ops.softmax(x), out=out[0])
    else:
        backward = ops.rms_norm_backward if name == "RMSNorm" else ops.layer_norm_backward
        ours = partial(backward, grad, *inputs, EPS, out=out)
    expected = cache(partial(in_float32, theirs, grad, *inputs))

    def check(gradients: Gradients | Tensor) -> None:
        gradients = [gradients] if isinstance(gradients, Tensor) else gradients
        for found, wanted in zip(gradients, expected(), strict=True):
            tensors.assert_close(found, wanted)

    # On the CPU, torch sums the gradients of 16-bit weights in 16 bits.
    given = (each.float() if mode.REHEARSAL else each for each in (grad, *inputs))
    case = Case(
        ours,
        check,
        copy_of(3 * x.nbytes // 2, NORM_TARGET),
        Contender("torch", backward_of(theirs, *given)),
    )
    return whole_gpu.measure(case).with_rate("TB/s", 3 * x.nbytes / 1e12)


def name_of(length: int, width: int, causal: bool) -> str:
    shape = TOKENS // length, MODEL_WIDTH // width, length, width
    return f"backward of {'causal ' * causal}attention, {' x '.join(map(str, shape))}"


SIZES = [(4096, 128), (8192, 128), (16384, 128), (8192, 64), (8192, 256)]
ROWS = {
    **{
        name_of(*size, causal): partial(attention, *size, causal)
        for size in SIZES
        for causal in (False, True)
    },
    f"{name_of(8192, 128, True)}, deterministic": partial(attention, 8192, 128, True, True),
    **{
        f"backward of {name}, {ROW_COUNT} x {width}": partial(along_rows, name, width)
        for width in (1024, 4096, 5120, 8192, 16384)
        for name in ROW_FUNCTIONS
    },
}
