"""Saves and loads parallel layers in the folder that its argument names, as one of four ranks."""

import copy
import io
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import prune
from torch.utils._pytree import tree_map_only

import tilewire as ct
from tilewire.torch import ColumnParallelLinear, RowParallelLinear

FOLDER = Path(sys.argv[1])
X = torch.linspace(-1, 1, 12).view(3, 4)


def make(seed, team=None):
    """A model and its optimizer; the model is split over `team`, if there is one."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    if team is not None:
        model[0] = ColumnParallelLinear.from_linear(model[0], team=team)
        model[2] = RowParallelLinear.from_linear(model[2], team=team)
    return with_optimizer(model)


def with_optimizer(model):
    return model, torch.optim.Adam(model.parameters(), 0.1)


def train(model, optimizer):
    """Two steps, so that the result shows the optimizer's state too."""
    for _ in range(2):
        model(X).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(X).detach()


def state_of(pair, **options):
    both = states.get_state_dict(*pair, options=states.StateDictOptions(**options))
    return dict(zip(["model_state_dict", "optim_state_dict"], both))


def resume(pair, name):
    state = state_of(pair)
    dcp.load(state, checkpoint_id=FOLDER / name)
    states.set_state_dict(*pair, **state)
    return train(*pair)


def check_resharding(world, teams):
    whole = make(0)
    train(*whole)
    expected = train(*whole)
    for i, team in enumerate([world, *teams]):
        pair = make(0, team)
        train(*pair)
        if team is world:
            dcp.async_save(state_of(pair), checkpoint_id=FOLDER / str(i)).result()
        else:
            dcp.save(state_of(pair), checkpoint_id=FOLDER / str(i))
        for target in world, teams[1], None:
            torch.testing.assert_close(resume(make(1, target), str(i)), expected)


def check_full_state_dicts(world):
    pair, other = make(0, world), make(1, world)
    train(*pair)
    state = copy.deepcopy(state_of(pair, full_state_dict=True))
    assert state["model_state_dict"]["0.weight"].shape == (8, 4)
    states.set_state_dict(*other, **state, options=states.StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(train(*other), train(*pair))


def check_plain_files(team):
    pair, other, file = make(0, team), make(1, team), io.BytesIO()
    train(*pair)
    torch.save([each.state_dict() for each in pair], file)
    files = [None] * 4
    dist.all_gather_object(files, file.getvalue())
    mine, wrong = (torch.load(io.BytesIO(files[r]), weights_only=True) for r in (rank, rank ^ 1))
    with pytest.raises(RuntimeError, match=f"but this PE holds shard {team.my_pe} of {team.n_pes}"):
        other[0].load_state_dict(wrong[0])
    for each, state in zip(other, mine):
        each.load_state_dict(state)
    torch.testing.assert_close(train(*other), train(*pair))


def check_optimizers_that_made_no_step(world):
    """Adagrad has state from the start, and any optimizer has once it has loaded a file."""
    saved, loaded, resumed = (
        (model, torch.optim.Adagrad(model.parameters(), 0.1))
        for model, _ in (make(seed, world) for seed in range(3))
    )
    train(*saved)
    for source, target in zip(saved, loaded):
        unlabelled = tree_map_only(DTensor, DTensor.to_local, source.state_dict())
        target.load_state_dict(copy.deepcopy(unlabelled))
    dcp.save(state_of(loaded), checkpoint_id=FOLDER / "no step")
    torch.testing.assert_close(resume(resumed, "no step"), train(*saved))


def check_pruned_layers(world):
    pair, other = make(0, world), make(1, world)
    for model, _ in pair, other:
        prune.l1_unstructured(model[0], "weight", 0.5)
    dcp.save(pair[0].state_dict(), checkpoint_id=FOLDER / "pruned")
    dcp.load(other[0].state_dict(), checkpoint_id=FOLDER / "pruned")
    torch.testing.assert_close(other[0](X), pair[0](X))


def check_fsdp(world, row):
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("data", "tensor"))["data"]
    pair, other = (with_optimizer(fully_shard(make(seed, row)[0], mesh=mesh)) for seed in (0, 1))
    train(*pair)
    pair[0].reshard()
    dcp.save(state_of(pair), checkpoint_id=FOLDER / "fsdp")
    expected = train(*pair)
    for target in other, make(1, world):
        torch.testing.assert_close(resume(target, "fsdp"), expected)


dist.init_process_group("gloo")
rank = dist.get_rank()
with ct.comm.init("cpu", dist.group.WORLD) as everyone:
    row_and_column = everyone.split_2d(2)
    check_resharding(everyone, row_and_column)
    check_full_state_dicts(everyone)
    check_plain_files(everyone)
    check_plain_files(row_and_column[0])
    check_optimizers_that_made_no_step(everyone)
    check_pruned_layers(everyone)
    check_fsdp(everyone, row_and_column[0])
dist.destroy_process_group()
print(f"{rank} kept every shard\n", end="")
