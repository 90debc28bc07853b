"""The expert layer and its halves, as operators.

A gradient goes to the experts as a token does, and comes back as a result does. `places` keeps its
rows in the order of the forward pass.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewire import ops
from tilewire._interop import dtype_of
from tilewire._language.teams import WORLD
from tilewire.comm import Team
from tilewire.ops import _moe_backward as row_ops
from tilewire.ops._autocast import POLICIES
from tilewire.ops._grouped_matmul import grouped_outer_products
from tilewire.torch._communicating import define_joint
from tilewire.torch._derivatives import Derivatives
from tilewire.torch._local import like_first
from tilewire.torch._registration import numbers_of

_CHOICES = "Tensor ids, Tensor weights"
_SIZES = "SymInt max_tokens, SymInt? max_rows, ScalarType? dispatch_dtype"
_LAYER = f"Tensor x, {_CHOICES}, Tensor gate_up, Tensor down, {_SIZES}"


def _dispatch(x: Tensor, *args: Any, team: Team) -> tuple[Tensor, Any]:
    """The rows in the dtype of `x`, and what `ops.moe_dispatch` gave."""
    *rest, max_rows, dtype = args
    sent = ops.moe_dispatch(x, *rest, max_rows=max_rows, dispatch_dtype=dtype, team=team)
    if sent.scales is None:
        return sent.rows, sent
    return row_ops.dequantize_rows(sent.rows, sent.scales, sent.offsets, dtype_of(x.dtype)), sent


def _dispatch_again(
    x: Tensor, ids: Tensor, weights: Any, offsets: Tensor, places: Tensor, rows: int, team: Team
) -> Any:
    """Without `weights`, the way back is a plain sum."""
    weights = x.new_ones(()).expand(ids.shape) if weights is None else weights
    sizes = len(offsets), places.shape[1]
    return ops.moe_dispatch(x, ids, weights, *sizes, max_rows=rows, places=places, team=team)


def _weights_of_all(weights: Tensor, places: Tensor, rows: Tensor, team: Team) -> Any:
    """In the order of `places`, and in the dtype in which `rows` are summed."""
    mine = weights.new_zeros(places.shape[1:], dtype=torch.promote_types(rows.dtype, torch.float32))
    mine[: len(weights)] = weights
    return ops.all_gather(mine.flatten(), team=team)


def _my_share(of_all: Tensor, weights: Tensor, team: Team) -> Tensor:
    mine = ops.reduce_scatter(of_all, team=team)
    return mine[: weights.numel()].view(weights.shape).to(weights.dtype)


def _fake_dispatch(x: Tensor, ids: Tensor, _weights: Tensor, experts: int, *args: Any) -> Any:
    max_tokens, max_rows, _, _, pes = args
    rows = pes * max_tokens * ids.shape[1] if max_rows is None else max_rows
    tables = (experts,), (pes, max_tokens, ids.shape[1])
    return x.new_empty((rows, x.shape[1])), *(x.new_empty(s, dtype=torch.int32) for s in tables)


# ---- The whole layer


def _forward(x: Tensor, ids: Tensor, weights: Tensor, *args: Any, team: Team) -> Any:
    """Unlike `ops.moe`, it keeps what the first product took and gave."""
    gate_up, down, *sizes = args
    if (
        down.ndim != 3
        or gate_up.shape != (len(down), *x.shape[1:], 2 * down.shape[1])
        or down.shape[2:] != x.shape[1:]
    ):
        raise ValueError(
            "moe: x, gate_up and down must have the shapes (tokens, H), (E, H, 2 * I) and "
            f"(E, I, H), not {tuple(x.shape)}, {tuple(gate_up.shape)} and {tuple(down.shape)}"
        )
    rows, sent = _dispatch(x, ids, weights, len(down), *sizes, team=team)
    projected = ops.grouped_matmul(rows, gate_up, sent.offsets)
    results = ops.grouped_matmul(row_ops.swiglu(projected, sent.offsets), down, sent.offsets)
    return ops.moe_combine(results, sent), rows, projected, sent.offsets, sent.places


def _fake_forward(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, *args: Any) -> Any:
    rows, *tables = _fake_dispatch(x, ids, weights, gate_up.shape[0], *args[1:])
    return like_first(x), rows, x.new_empty((rows.shape[0], gate_up.shape[2])), *tables


def _backward(grad: Tensor, ids: Tensor, weights: Tensor, *args: Any, team: Team) -> Any:
    """The weight of a choice applies before the second product, so its results need not be kept."""
    gate_up, down, rows, projected, offsets, places, trains_experts = args
    shares = _weights_of_all(weights, places, rows, team)
    sent = _dispatch_again(grad, ids, None, offsets, places, len(rows), team)
    hidden = ops.grouped_matmul(sent.rows, down.mT, offsets)
    of_projected, of_shares = row_ops.swiglu_backward(
        projected, shares, places.flatten(), offsets, out=hidden
    )
    of_experts = [
        grouped_outer_products(*pair, offsets) if trains_experts else grad.new_empty(0)
        for pair in [(rows, of_projected), (hidden, sent.rows)]
    ]
    of_rows = ops.grouped_matmul(of_projected, gate_up.mT, offsets, out=sent.rows)
    return ops.moe_combine(of_rows, sent), _my_share(of_shares, weights, team), *of_experts


def _fake_backward(grad: Tensor, _ids: Tensor, weights: Tensor, *args: Any) -> Any:
    of_experts = (like_first(x) if args[-3] else grad.new_empty(0) for x in args[:2])
    return like_first(grad), like_first(weights), *of_experts


def _gradients(grad: Tensor, wanted: Any, _x: None, *args: Any) -> Any:
    tensors, team, kept = args[:4], args[7:9], args[9:]
    of_x, of_weights, *of_experts = _moe_backward(grad, *tensors, *kept, any(wanted[3:5]), *team)
    return of_x, None, of_weights, *(of_experts if any(wanted[3:5]) else ())


_moe_backward = define_joint(
    "moe_backward",
    f"Tensor grad, {_CHOICES}, Tensor gate_up, Tensor down, Tensor rows, Tensor projected, "
    "Tensor offsets, Tensor places, bool trains_experts",
    _fake_backward,
    run=_backward,
    results="(Tensor, Tensor, Tensor, Tensor)",
)
_moe_for_training = define_joint(
    "moe_for_training",
    _LAYER,
    _fake_forward,
    Derivatives(_gradients, None, slice(1, None), only_first=True),
    run=_forward,
    results="(Tensor, Tensor, Tensor, Tensor, Tensor)",
    autocast=POLICIES["moe"],
)
_moe = define_joint(
    "moe",
    _LAYER,
    like_first,
    _moe_for_training,
    run=lambda *args, team: ops.moe(*args[:6], max_rows=args[6], dispatch_dtype=args[7], team=team),
)


def _with_scales(*args: Any, team: Team) -> Any:
    names = "max_rows", "dispatch_dtype", "gate_up_scales", "down_scales"
    return ops.moe(*args[:6], **dict(zip(names, args[6:], strict=True)), team=team)


_scaled_moe = define_joint(
    "scaled_moe",
    f"{_LAYER}, Tensor? gate_up_scales, Tensor? down_scales",
    like_first,
    run=_with_scales,
    autocast=POLICIES["moe"],
)


# ---- The halves


def _dispatch_and_clear(*args: Any, team: Team) -> Any:
    rows, sent = _dispatch(*args, team=team)
    if sent.scales is None:
        row_ops.clear_unused_rows(sent.offsets, out=rows)
    return rows, sent.offsets, sent.places


def _combine(
    rows: Tensor, ids: Tensor, weights: Any, offsets: Tensor, places: Tensor, team: Team
) -> Any:
    """An operator can take only tensors, so tokens of one element find the route again."""
    sent = _dispatch_again(
        rows.new_zeros((len(ids), 1)), ids, weights, offsets, places, len(rows), team
    )
    return ops.moe_combine(rows, sent)


def _combine_backward(grad: Tensor, rows: Tensor, ids: Tensor, *route: Any, team: Team) -> Any:
    weights, offsets, places = route
    shares = _weights_of_all(weights, places, rows, team)
    of_rows = _dispatch_again(grad, ids, None, offsets, places, len(rows), team).rows
    of_shares = row_ops.weighting_backward(rows, shares, places.flatten(), offsets, out=of_rows)
    return row_ops.clear_unused_rows(offsets, out=of_rows), _my_share(of_shares, weights, team)


def _dispatch_gradients(grad: Tensor, _wanted: Any, _x: None, ids: Tensor, *args: Any) -> Any:
    *_, team, pes, offsets, places = args
    return (_moe_combine(grad, ids, None, offsets, places, team, pes),)


def _combine_gradients(grad: Tensor, _wanted: Any, rows: Tensor, *args: Any) -> Any:
    if args[1] is None:  # It is the gradient of `moe_dispatch`.
        raise NotImplementedError("tilewire::moe_dispatch has no second derivative")
    of_rows, of_weights = _moe_combine_backward(grad, rows, *args)
    return of_rows, None, of_weights


_ROUTE = "Tensor ids, Tensor? weights, Tensor offsets, Tensor places"
_moe_dispatch = define_joint(
    "moe_dispatch",
    f"Tensor x, {_CHOICES}, SymInt experts_per_pe, {_SIZES}",
    _fake_dispatch,
    Derivatives(_dispatch_gradients, None, slice(1, 2), only_first=True),
    run=_dispatch_and_clear,
    results="(Tensor, Tensor, Tensor)",
)
_moe_combine = define_joint(
    "moe_combine",
    f"Tensor rows, {_ROUTE}",
    lambda rows, ids, *_: rows.new_empty((ids.shape[0], rows.shape[1])),
    Derivatives(_combine_gradients, None),
    run=_combine,
)
_moe_combine_backward = define_joint(
    "moe_combine_backward",
    f"Tensor grad, Tensor rows, {_ROUTE}",
    lambda _grad, rows, _ids, weights, *_: (like_first(rows), like_first(weights)),
    run=_combine_backward,
    results="(Tensor, Tensor)",
)


class Dispatched(NamedTuple):
    """What `moe_dispatch` gives, and `moe_combine` takes."""

    rows: Tensor  # sorted by expert; those past the last offset are zero
    offsets: Tensor  # int32: where each expert's rows end
    places: Tensor  # int32 (PE, token, choice): the row here of every PE's choices, or -1
    expert_ids: Tensor
    expert_weights: Tensor
    team: tuple[int, int]  # as an operator takes it


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    max_tokens: int,
    *,
    max_rows: int | None = None,
    dispatch_dtype: torch.dtype | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    team: Any = WORLD,
) -> Tensor:
    """`tilewire.ops.moe`. It has gradients unless it has scales."""
    args = x, expert_ids, expert_weights, gate_up, down, max_tokens, max_rows, dispatch_dtype
    if gate_up_scales is None and down_scales is None:
        return _moe(*args, *numbers_of("moe", team))
    return _scaled_moe(*args, gate_up_scales, down_scales, *numbers_of("moe", team))


def moe_dispatch(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    experts_per_pe: int,
    max_tokens: int,
    *,
    max_rows: int | None = None,
    dispatch_dtype: torch.dtype | None = None,
    team: Any = WORLD,
) -> Dispatched:
    """`tilewire.ops.moe_dispatch`, with a gradient. The rows always have the dtype of `x`."""
    numbers, sizes = numbers_of("moe_dispatch", team), (experts_per_pe, max_tokens, max_rows)
    # The weights apply on the way back, and get their gradient there.
    results = _moe_dispatch(
        x, expert_ids, expert_weights.detach(), *sizes, dispatch_dtype, *numbers
    )
    return Dispatched(results[0], results[1], results[2], expert_ids, expert_weights, numbers)


def moe_combine(rows: Tensor, dispatched: Dispatched) -> Tensor:
    """`tilewire.ops.moe_combine`, with gradients of `rows` and of the experts' weights."""
    if not isinstance(dispatched, Dispatched):
        raise TypeError(
            "moe_combine: dispatched must be what tilewire.torch.moe_dispatch returned, not "
            f"{type(dispatched).__module__}.{type(dispatched).__name__}"
        )
    sent, offsets, places, ids, weights, team = dispatched
    if rows.ndim != 2 or rows.shape[0] != sent.shape[0]:
        raise ValueError(
            f"moe_combine: rows must be a matrix of {sent.shape[0]} rows, not {tuple(rows.shape)}"
        )
    return _moe_combine(rows, ids, weights, offsets, places, *team)
