"""The training loop, and its checkpoints."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

from examples.moe_transformer.model import AXES, LENGTH, VOCABULARY, build, my_part

BATCH, LEARNING_RATE = 8, 3e-3


def batch_of(step: int) -> Tensor:
    """Sequences that count in steps of 1 to 3, with one token more than the model takes."""
    random = torch.Generator().manual_seed(step)
    start = torch.randint(VOCABULARY, (BATCH, 1), generator=random)
    stride = torch.randint(1, 4, (BATCH, 1), generator=random)
    return (start + stride * torch.arange(LENGTH + 1)) % VOCABULARY


class Trainer:
    def __init__(self, device: str, **sizes: int) -> None:
        """`sizes` gives the ranks along each of `AXES` that has more than one."""
        shape = tuple(sizes.get(name, 1) for name in AXES)
        self.mesh = init_device_mesh(device, shape, mesh_dim_names=AXES)
        self.model, self.steps = build(self.mesh), 0
        # One call cannot update parameters of different meshes.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, foreach=False)

    def step(self) -> float:
        """Returns the loss of the whole batch."""
        batch = batch_of(self.steps)
        tokens, positions, targets = (
            my_part(each, self.mesh).to(self.mesh.device_type)
            for each in (batch[:, :-1], torch.arange(LENGTH).expand(BATCH, -1), batch[:, 1:])
        )
        logits = self.model(tokens, positions)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        # FSDP takes the mean over "dp". Along the other axes the gradients add up.
        (loss * self.mesh["dp"].size() / self.mesh.size()).backward()
        self._add_gradients_of_copies()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        return mean.item()

    def _add_gradients_of_copies(self) -> None:
        """A parameter has a copy on each rank of an axis that does not split it."""
        for name in filter(lambda name: self.mesh[name].size() > 1, AXES[1:]):
            group = self.mesh.get_group(name)
            for parameter in self.model.parameters():
                if name not in parameter.device_mesh.mesh_dim_names:
                    dist.all_reduce(parameter.grad.to_local(), group=group)

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "steps": self.steps}

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), checkpoint_id=folder)

    def resume(self, folder: Path) -> None:
        """From a checkpoint of any mesh."""
        dcp.load(state := self._state(), checkpoint_id=folder)
        found = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **found)
        self.steps = state["steps"]
