"""Makes the tensors of the GPU rows, and checks results."""

import torch

from bench.mode import DEVICE

# A bfloat16 result that was rounded a few times on its way errs by less.
ROUNDING = 0.03
ELEMENTS_AT_ONCE = 1 << 26


def noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    if not dtype.is_floating_point:
        return torch.randint(-127, 128, shape, dtype=dtype, device=DEVICE)
    wide = dtype if dtype.itemsize > 1 else torch.bfloat16
    return torch.randn(shape, dtype=wide, device=DEVICE).to(dtype)


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """By a kernel, which unlike a copy engine stays on the partition and in the stream's queue."""
    return torch.mul(source, 1, out=target)


def poison(tensor: torch.Tensor) -> None:
    tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min)


def assert_close(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float = ROUNDING, floor: float = 0
) -> None:
    """Each element must be within `tolerance` of its size, its row's typical one, and `floor`."""
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}")
    width = actual.shape[-1]
    step = max(ELEMENTS_AT_ONCE // width, 1)
    pieces = (each.reshape(-1, width).split(step) for each in (actual, expected))
    for piece, (got, wanted) in enumerate(zip(*pieces, strict=True)):
        got, wanted = got.float(), wanted.float()
        typical = wanted.square().mean(1, keepdim=True).sqrt() + floor
        is_wrong = ~((got - wanted).abs() <= tolerance * (wanted.abs() + typical))  # as is a NaN
        if is_wrong.any():
            row, column = divmod(int(is_wrong.flatten().byte().argmax()), width)
            raise AssertionError(
                f"element {column} of row {piece * step + row} is {got[row, column]:.6g}, not "
                f"{wanted[row, column]:.6g}; {int(is_wrong.sum())} of {got.numel()} are wrong"
            )


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.float() @ b.float()


def attended(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, window: int | None = None
) -> torch.Tensor:
    """Attention in float32. A causal query sees the `window` keys up to its own, or all of them."""
    (queries, width), keys = q.shape[2:], k.shape[2]
    out = empty(*q.shape, dtype=torch.float32)
    step = max(ELEMENTS_AT_ONCE // keys, 1)
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        own = torch.arange(keys - queries, keys, device=q.device)[rows, None]
        age = own - torch.arange(keys, device=q.device)
        is_hidden = (age < 0) | (age >= (window or keys))
        for head_out, *head in zip(*(each.flatten(0, 1) for each in (out, q, k, v)), strict=True):
            scores = product(head[0][rows].float() * width**-0.5, head[1].T)
            if causal:
                scores.masked_fill_(is_hidden, -torch.inf)
            head_out[rows] = product(scores.softmax(1), head[2])
    return out
