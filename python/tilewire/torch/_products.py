"""The GEMMs as functions, and the operators of their gated and scaled forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewire import ops
from tilewire._language.teams import WORLD
from tilewire.ops._autocast import POLICIES
from tilewire.ops._call import as_number
from tilewire.torch import _communicating as joint
from tilewire.torch import _local
from tilewire.torch._registration import define, numbers_of

Scale: TypeAlias = Tensor | float | None
_OPERANDS = "Tensor a, Tensor b"
_SCALES = "Tensor? scale_a, Tensor? scale_b"


def _finished(plain: Tensor, gated: bool = False) -> Tensor:
    """Like the result with a scale or a gate, given that with neither."""
    shape = (*plain.shape[:-1], plain.shape[-1] // 2) if gated else plain.shape
    return plain.new_empty(shape, dtype=plain.dtype if plain.is_floating_point() else torch.float32)


def _in_two_steps(product: Any) -> Callable[..., tuple[Tensor]]:
    """The derivatives need both halves of the product, which the fused form never stores."""

    def swiglu(*args: Any) -> tuple[Tensor]:
        gate, up = product(*args).tensor_split(2, -1)
        return (torch.nn.functional.silu(gate) * up,)

    return swiglu


def _scaled(operation: Any) -> Callable[..., Tensor]:
    def run(a: Tensor, b: Tensor, of_a: Any, of_b: Any, gated: bool = False, **team: Any) -> Any:
        gating = {"gated": True} if gated else {}
        return operation(a, b, scale_a=of_a, scale_b=of_b, **gating, **team)

    return run


def _define_scaled_sum(name: str, fake: Callable[..., Tensor]) -> Any:
    return joint.define_joint(
        f"scaled_{name}",
        f"{_OPERANDS}, {_SCALES}",
        lambda a, b, _of_a, _of_b, *team: _finished(fake(a, b, *team)),
        run=_scaled(getattr(ops, name)),
        autocast=POLICIES[name],
    )


def _zeros_for_scaled_groups(a: Tensor, b: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    return _finished(_local.fake_grouped_matmul(a, b, offsets)).zero_()


_gated_matmul = define(
    f"gated_matmul({_OPERANDS}) -> Tensor",
    lambda a, b: ops.matmul(a, b, gated=True),
    lambda a, b: _finished(_local.fake_matmul(a, b), True),
    _in_two_steps(_local.matmul_op),
    POLICIES["matmul"],
)
_gated_all_gather_matmul = joint.define_joint(
    "gated_all_gather_matmul",
    _OPERANDS,
    lambda *args: _finished(joint.fake_all_gather_matmul(*args), True),
    _in_two_steps(joint.all_gather_matmul_op),
    run=lambda a, b, team: ops.all_gather_matmul(a, b, gated=True, team=team),
    autocast=POLICIES["all_gather_matmul"],
)
# The scaled forms have no derivatives, and say so when one is asked for.
_scaled_matmul = define(
    f"scaled_matmul({_OPERANDS}, {_SCALES}, bool gated) -> Tensor",
    _scaled(ops.matmul),
    lambda a, b, _of_a, _of_b, gated: _finished(_local.fake_matmul(a, b), gated),
    autocast=POLICIES["matmul"],
)
_scaled_grouped_matmul = define(
    f"scaled_grouped_matmul({_OPERANDS}, Tensor offsets, {_SCALES}) -> Tensor",
    lambda *args: ops.grouped_matmul(
        *args[:3], scale_a=args[3], scale_b=args[4], out=_zeros_for_scaled_groups(*args)
    ),
    _zeros_for_scaled_groups,
    autocast=POLICIES["grouped_matmul"],
)
_scaled_all_gather_matmul = joint.define_joint(
    "scaled_all_gather_matmul",
    f"{_OPERANDS}, {_SCALES}, bool gated",
    lambda a, b, _of_a, _of_b, gated, *team: _finished(
        joint.fake_all_gather_matmul(a, b, *team), gated
    ),
    run=_scaled(ops.all_gather_matmul),
    autocast=POLICIES["all_gather_matmul"],
)
_scaled_matmul_reduce_scatter = _define_scaled_sum(
    "matmul_reduce_scatter", joint.fake_matmul_reduce_scatter
)
_scaled_matmul_all_reduce = _define_scaled_sum("matmul_all_reduce", joint.fake_matmul_all_reduce)


def _scales(a: Tensor, *given: Scale) -> list[Tensor | None]:
    """As an operator takes them; empty if there is none."""
    if all(scale is None for scale in given):
        return []
    return [
        scale if (x := as_number(scale)) is None else a.new_full((), x, dtype=torch.float32)
        for scale in given
    ]


def _is_gated(name: str, b: Tensor, gated: object) -> bool:
    if not isinstance(gated, bool):
        raise TypeError(f"{name}: gated must be True or False, not {type(gated).__name__}")
    if gated and (b.ndim < 2 or b.shape[-1] % 2):
        raise ValueError(f"{name}: gated=True needs b to be (K, 2 * N), not {tuple(b.shape)}")
    return gated


def matmul(
    a: Tensor, b: Tensor, *, scale_a: Scale = None, scale_b: Scale = None, gated: bool = False
) -> Tensor:
    """`tilewire.ops.matmul`. It has gradients unless it has scales."""
    gated = _is_gated("matmul", b, gated)
    if scales := _scales(a, scale_a, scale_b):
        return _scaled_matmul(a, b, *scales, gated)
    return (_gated_matmul if gated else _local.matmul_op)(a, b)


def grouped_matmul(
    a: Tensor, b: Tensor, offsets: Tensor, *, scale_a: Scale = None, scale_b: Scale = None
) -> Tensor:
    """`tilewire.ops.grouped_matmul`. It has gradients unless it has scales.

    Rows past the last offset are zero.
    """
    if scales := _scales(a, scale_a, scale_b):
        return _scaled_grouped_matmul(a, b, offsets, *scales)
    return _local.grouped_matmul_op(a, b, offsets)


def all_gather_matmul(
    a: Tensor,
    b: Tensor,
    *,
    scale_a: Scale = None,
    scale_b: Scale = None,
    gated: bool = False,
    team: Any = WORLD,
) -> Tensor:
    """`tilewire.ops.all_gather_matmul`. It has gradients unless it has scales."""
    gated, numbers = _is_gated("all_gather_matmul", b, gated), numbers_of("all_gather_matmul", team)
    if scales := _scales(a, scale_a, scale_b):
        return _scaled_all_gather_matmul(a, b, *scales, gated, *numbers)
    return (_gated_all_gather_matmul if gated else joint.all_gather_matmul_op)(a, b, *numbers)


def matmul_reduce_scatter(
    a: Tensor, b: Tensor, *, scale_a: Scale = None, scale_b: Scale = None, team: Any = WORLD
) -> Tensor:
    """`tilewire.ops.matmul_reduce_scatter`. It has gradients unless it has scales."""
    scales = _scales(a, scale_a, scale_b)
    operator = _scaled_matmul_reduce_scatter if scales else joint.matmul_reduce_scatter_op
    return operator(a, b, *scales, *numbers_of("matmul_reduce_scatter", team))


def matmul_all_reduce(
    a: Tensor, b: Tensor, *, scale_a: Scale = None, scale_b: Scale = None, team: Any = WORLD
) -> Tensor:
    """`tilewire.ops.matmul_all_reduce`. It has gradients unless it has scales."""
    scales = _scales(a, scale_a, scale_b)
    operator = _scaled_matmul_all_reduce if scales else joint.matmul_all_reduce_op
    return operator(a, b, *scales, *numbers_of("matmul_all_reduce", team))
