"""Linear layers whose weights are split over a team.

Every PE is taken to compute the same loss from activations that all hold, or its part of one loss
from rows that it alone holds. Then each gradient is that of the layer before it was split.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

import tilewire as ct
from tilewire import ops
from tilewire._language.teams import WORLD
from tilewire.ops._joint_call import team_or_world
from tilewire.torch import _communicating as joint
from tilewire.torch._local import outer_products
from tilewire.torch._registration import numbers_of

OUTPUTS, INPUTS = 0, 1  # the axes of a weight


def _add(tile: ct.Tile, bias: ct.Tile) -> ct.Tile:
    return tile + bias


def _forward(x: Tensor, w: Tensor, bias: Any, axis: int, by_rows: bool, team: Any) -> Any:
    options: Any = {} if bias is None else {"epilogue": _add, "epilogue_args": [bias]}
    if axis == INPUTS:
        fused = ops.matmul_reduce_scatter if by_rows else ops.matmul_all_reduce
        return fused(x, w, team=team, **options)
    return (
        ops.all_gather_matmul(x, w, team=team, **options)
        if by_rows
        else ops.matmul(x, w, **options)
    )


def _fake(x: Tensor, w: Tensor, _bias: Any, axis: int, by_rows: bool, _: int, pes: int) -> Tensor:
    rows = x.shape[0] * pes if axis == OUTPUTS else x.shape[0] // pes
    return x.new_empty((rows if by_rows else x.shape[0], *x.shape[1:-1], w.shape[1]))


def _gradients(
    grad: Tensor, wanted: Any, x: Tensor, w: Tensor, bias: Any, axis: int, by_rows: bool, *team: int
) -> Any:
    of_bias = grad.flatten(0, -2).sum(0) if bias is not None and wanted[2] else None
    if axis == INPUTS and by_rows:
        of_bias = None if of_bias is None else joint.all_reduce_op(of_bias, "sum", *team)
        return *joint.scatter_gradients(grad, wanted, x, w, *team), of_bias
    if axis == INPUTS:
        return *joint.local_gradients(grad, wanted, x, w), of_bias
    if by_rows:
        return *joint.gather_gradients(grad, wanted, x, w, *team), of_bias
    of_x = joint.matmul_all_reduce_op(grad, w.T, *team) if wanted[0] else None
    return of_x, outer_products(x, grad) if wanted[1] else None, of_bias


_parallel_linear = joint.define_joint(
    "parallel_linear",
    "Tensor x, Tensor w, Tensor? bias, int axis, bool by_rows",
    _fake,
    _gradients,
    run=_forward,
)


class _ParallelLinear(torch.nn.Module):
    _axis: ClassVar[int]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sequence_parallel: bool = False,
        team: Any = WORLD,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.in_features, self.out_features = in_features, out_features
        self.sequence_parallel, self._team = sequence_parallel, team
        members = team_or_world(name, team)
        shape = [out_features, in_features]
        if shape[self._axis] % members.n_pes:
            raise ValueError(
                f"{name}: {shape[self._axis]} features cannot be split over {members.n_pes} PEs"
            )
        shape[self._axis] //= members.n_pes
        # PEs that seed torch alike must still start with different parts of the weight.
        seed = int(torch.randint(1 << 62, (), device="cpu")) + members.my_pe
        random, bound = torch.Generator().manual_seed(seed), max(in_features, 1) ** -0.5
        weight = torch.empty(shape, device=device, dtype=dtype)
        if not weight.is_meta:
            weight.copy_(torch.empty(shape, device="cpu").uniform_(-bound, bound, generator=random))
        self.weight = torch.nn.Parameter(weight)
        self.bias = torch.nn.Parameter(weight.new_zeros(shape[0])) if bias else None

    @classmethod
    def from_linear(cls, linear: Any, *, sequence_parallel: bool = False, team: Any = WORLD) -> Any:
        """A copy of this PE's part of a `torch.nn.Linear` that every PE holds."""
        sizes = linear.in_features, linear.out_features, linear.bias is not None
        layer = cls(*sizes, sequence_parallel=sequence_parallel, team=team, device="meta")
        members = team_or_world(cls.__name__, team)
        for name, whole in linear.named_parameters():
            is_split = name == "weight" or cls._axis == OUTPUTS
            part = whole.chunk(members.n_pes, cls._axis)[members.my_pe] if is_split else whole
            copy = part.detach().clone(memory_format=torch.contiguous_format)
            setattr(layer, name, torch.nn.Parameter(copy, whole.requires_grad))
        return layer

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 1 and not self.sequence_parallel:
            return self.forward(x[None])[0]
        numbers = numbers_of(type(self).__name__, self._team)
        options = self._axis, self.sequence_parallel
        return _parallel_linear(x, self.weight.T, self.bias, *options, *numbers)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, sequence_parallel={self.sequence_parallel}"
        )


class ColumnParallelLinear(_ParallelLinear):
    """Each PE computes its part of the output features, from all of the input.

    With `sequence_parallel`, each PE brings its part of the input's first axis.
    """

    _axis = OUTPUTS


class RowParallelLinear(_ParallelLinear):
    """Each PE brings its part of the input features, and gets all of the output.

    With `sequence_parallel`, it gets its part of the output's first axis.
    """

    _axis = INPUTS
