"""Styles for `parallelize_module` whose linear layers run the fused GEMMs, forward and backward."""

from __future__ import annotations

import types
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel

from tilewire.torch._linear_operator import INPUTS, OUTPUTS, parallel_linear
from tilewire.torch._registration import numbers_of


class _FusedStyle(parallel.ParallelStyle):
    _axis: ClassVar[int]

    def _apply(self, module: Any, device_mesh: Any) -> Any:
        is_plain = type(module).forward is torch.nn.Linear.forward and "forward" not in vars(module)
        if not is_plain or self.output_layouts[0].is_partial():
            return super()._apply(module, device_mesh)  # There is nothing to fuse.
        for name, whole in list(module.named_parameters(recurse=False)):
            is_split = name == "weight" or self._axis == OUTPUTS
            placements = [Shard(self._axis) if is_split else Replicate()]
            part = distribute_tensor(
                whole, device_mesh, placements, src_data_rank=self.src_data_rank
            )
            module.register_parameter(name, torch.nn.Parameter(part, whole.requires_grad))
        module._tilewire_style = (
            self._axis,
            self.input_layouts,
            self.output_layouts,
            self.use_local_output,
        )
        module.forward = types.MethodType(forward, module)
        return module


class ColwiseParallel(_FusedStyle, parallel.ColwiseParallel):
    """As torch's. An input that is sharded along the sequence is gathered inside the GEMM."""

    _axis = OUTPUTS


class RowwiseParallel(_FusedStyle, parallel.RowwiseParallel):
    """As torch's. The GEMM does the all-reduce, or the reduce-scatter along the sequence."""

    _axis = INPUTS


def forward(layer: Any, input: Tensor) -> Tensor:
    axis, input_layouts, output_layouts, use_local_output = layer._tilewire_style
    mesh, x = layer.weight.device_mesh, input
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, input_layouts, run_check=False)
    features = Shard(x.ndim - 1)
    if axis == OUTPUTS:
        sequence = _sequence_axis(x.placements[0], x, mesh)
        taken, given = Replicate() if sequence is None else Shard(sequence), features
    else:
        sequence = _sequence_axis(output_layouts[0], x, mesh)
        taken, given = features, Replicate() if sequence is None else Shard(sequence)

    rows = _placed(x, taken).to_local()
    rows = rows[None] if x.ndim == 1 else rows.movedim(sequence or 0, 0)
    bias = None if layer.bias is None else layer.bias.to_local()
    options = axis, sequence is not None, *numbers_of("parallelize_module", mesh)
    rows = parallel_linear(rows, layer.weight.to_local().T, bias, *options)
    # Models take views of a linear layer's result.
    local = rows[0] if x.ndim == 1 else rows.movedim(0, sequence or 0).contiguous()

    whole = torch.empty((*x.shape[:-1], layer.weight.shape[0]), device="meta")
    y = DTensor.from_local(
        local, mesh, [given], run_check=False, shape=whole.shape, stride=whole.stride()
    )
    y = _placed(y, output_layouts[0])
    return y.to_local() if use_local_output else y


def _sequence_axis(placement: Any, x: Tensor, mesh: Any) -> int | None:
    """The axis that `placement` splits, if the fused GEMMs can gather or scatter along it."""
    if type(placement) is not Shard:
        return None
    axis: int = placement.dim % x.ndim
    return axis if axis < x.ndim - 1 and x.shape[axis] % mesh.size() == 0 else None


def _placed(x: Any, placement: Any) -> Any:
    if type(placement) is Shard:
        placement = Shard(placement.dim % x.ndim)
    return x if x.placements[0] == placement else x.redistribute(placements=[placement])
