"""A PE's part of a tensor, and how it is labelled in a state dict.

`torch.distributed.checkpoint` takes a plain tensor to be equal on all ranks, and stores one rank's.
So wherever it could run, a part is a DTensor. Elsewhere it is a plain tensor with an attribute.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as ShardPlacement

# The attribute holds (axis, index, count). It is a part of the stored format.
LABEL = "tilewire_shard"


@dataclass(frozen=True)
class Shard:
    """Part `index` of `count` equal parts along `axis`."""

    axis: int
    index: int
    count: int
    device: str  # the PE's

    def of(self, whole: Tensor) -> Tensor:
        axis = self._axis_of(whole)
        size = whole.shape[axis] // self.count
        part = whole.detach().narrow(axis, self.index * size, size)
        return part.clone(memory_format=torch.contiguous_format)

    def labelled(self, part: Tensor) -> Tensor:
        """`part` for a state dict. It shares the memory, so a checkpoint can load in place."""
        if self.count == 1 or part.ndim == 0:
            return part
        part, axis = part.detach(), self._axis_of(part)
        if not dist.is_initialized() or dist.get_world_size() < self.count:
            setattr(part, LABEL, (axis, self.index, self.count))
            return part
        # FSDP may have split the part once more.
        placements = ShardPlacement(axis), *(part.placements if isinstance(part, DTensor) else ())
        return _as_dtensor(part, self._mesh(part), placements, self._whole_shape(part))

    def unlabelled(self, stored: Tensor, like: Tensor) -> Tensor:
        """What `stored` holds for the part `like`. Raises ValueError if it is another part."""
        if stored.ndim == 0:
            return stored
        if not isinstance(stored, DTensor):
            if label := getattr(stored, LABEL, None):
                self._expect(stored, *label)
            elif self.count > 1 and stored.shape == self._whole_shape(like):
                return self.of(stored)
            return stored
        mesh, (first, *others) = stored.device_mesh, stored.placements
        if isinstance(like, DTensor) and mesh == like.device_mesh:
            return stored
        if not first.is_shard() or (others and not isinstance(like, DTensor)):
            raise ValueError(f"it is placed as {stored.placements}; load its full_tensor()")
        self._expect(stored, first.dim, mesh.get_coordinate()[0], mesh.size(0))
        if not others:
            return stored.to_local()
        shape = list(stored.shape)
        shape[first.dim] //= self.count
        return _as_dtensor(stored, like.device_mesh, others, shape)

    def _expect(self, stored: Tensor, axis: int, index: int, count: int) -> None:
        if (axis, index, count) != (mine := (self._axis_of(stored), self.index, self.count)):
            found, wanted = (
                f"shard {i} of {n} along axis {a}" for a, i, n in [(axis, index, count), mine]
            )
            raise ValueError(
                f"it is {found}, but this PE holds {wanted}. Load what this member of the team "
                "saved, or reshard with torch.distributed.checkpoint"
            )

    def _axis_of(self, tensor: Tensor) -> int:
        """A tensor that only goes with the weight, as an optimizer's may, can have fewer axes."""
        return min(self.axis, int(tensor.ndim) - 1)

    def _whole_shape(self, part: Tensor) -> tuple[int, ...]:
        shape = list(part.shape)
        shape[self._axis_of(part)] *= self.count
        return tuple(shape)

    def _mesh(self, part: Tensor) -> DeviceMesh:
        device = self.device if part.is_meta else part.device.type
        rank, ranks = dist.get_rank(), dist.get_world_size()
        if (self.index, self.count) == (rank, ranks) and not isinstance(part, DTensor):
            return DeviceMesh.from_group(dist.group.WORLD, device)
        # Making a process group would be collective. A checkpoint needs only this rank's
        # coordinates, so the other members get numbers that no rank has.
        own = (
            part.device_mesh.mesh if isinstance(part, DTensor) else torch.tensor(rank, device="cpu")
        )
        rows = [own + (member - self.index) % self.count * ranks for member in range(self.count)]
        return DeviceMesh(device, torch.stack(rows), _init_backend=False)


def _as_dtensor(tensor: Tensor, mesh: DeviceMesh, placements: Any, shape: Any) -> Tensor:
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
