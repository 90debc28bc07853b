"""What each rank of a job checks of models that are split over it, against whole ones."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import tilewire.torch as tt
from tilewire import ops


def model_and_input(device, *shape, hidden=8):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, 4)
    model = torch.nn.Sequential(*layers).to(device, torch.float64)
    return model, torch.randn(*shape, 4, dtype=torch.float64).to(device)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [whole(parameter) for parameter in model.parameters()]


def styles(layout, **options):
    return {
        "0": tt.ColwiseParallel(input_layouts=layout, **options),
        "2": tt.RowwiseParallel(output_layouts=layout, **options),
    }


def check_data_parallel_training(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    model, x = model_and_input(device, 8, 3)
    expected, mine = trained(copy.deepcopy(model), x), x.chunk(size)[rank]
    torch.testing.assert_close(
        trained(DistributedDataParallel(copy.deepcopy(model)), mine), expected
    )
    sharded = fully_shard(copy.deepcopy(model), mesh=init_device_mesh(device, (size,)))
    torch.testing.assert_close(trained(sharded, mine), expected)

    mesh = init_device_mesh(device, (size // 2, 2), mesh_dim_names=("dp", "tp"))
    fully_shard(parallelize_module(model, mesh["tp"], styles(Replicate())), mesh=mesh["dp"])
    mine = x.chunk(size // 2)[mesh["dp"].get_local_rank()]
    torch.testing.assert_close(trained(model, mine), expected)
    with pytest.raises(ValueError, match="one axis"):
        ops.all_reduce(x, team=mesh)


def check_parallel_styles(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    scatters = "tilewire::matmul_reduce_scatter"
    cases = [
        (Replicate(), (2, 3), 8, "tilewire::matmul_all_reduce"),
        (Replicate(), (), 7, "tilewire::matmul_all_reduce"),
        (Shard(0), (4, 3), 8, scatters),
        (Shard(-2), (3, 8), 7, scatters),
        (Shard(1), (2, 7), 8, "tilewire::matmul_all_reduce"),  # uneven, so DTensor gathers it
    ]
    # On a GPU each case costs up to six compiles.
    for layout, shape, hidden, in_backward in cases if device == "cpu" else cases[2:3]:
        plain, x = model_and_input(device, *shape, hidden=hidden)
        split = parallelize_module(
            copy.deepcopy(plain), mesh, styles(layout, use_local_output=False)
        )
        mine = distribute_tensor(x, mesh, [layout]).requires_grad_()
        y, expected = split(mine), plain(x.requires_grad_())
        assert y.to_local().is_contiguous() and y.placements == mine.placements
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y.full_tensor().square().sum().backward()
        assert in_backward in {event.name for event in profile.events()}
        expected.square().sum().backward()
        torch.testing.assert_close(
            [whole(each) for each in (y, mine.grad, *(p.grad for p in split.parameters()))],
            [expected, x.grad, *(p.grad for p in plain.parameters())],
        )

    plain, x = model_and_input(device, 4, 8)
    split = parallelize_module(copy.deepcopy(plain), mesh, styles(Shard(1)))
    compiled = torch.compile(copy.deepcopy(split), backend="aot_eager", fullgraph=True)
    mine, expected = (each.chunk(mesh.size(), 1)[dist.get_rank()] for each in (x, plain(x)))
    torch.testing.assert_close(compiled(mine), expected)


def check_groups_as_teams(device):
    size = dist.get_world_size()
    for team in dist.group.WORLD, init_device_mesh(device, (size,)), dist.new_group(backend="gloo"):
        x = torch.ones(3, device=device)
        for _ in range(3):  # The third call is a replay.
            assert ops.all_reduce(x, team=team).tolist() == [size] * 3
        with torch.autocast(device):
            assert ops.all_reduce(x, team=team).tolist() == [size] * 3
        gather = torch.compile(
            lambda x: tt.all_gather(x, team=team), backend="aot_eager", fullgraph=True
        )
        gather(x.requires_grad_()).sum().backward()
        assert x.grad.tolist() == [size] * 3

        model, x = model_and_input(device, 2)
        first = tt.ColumnParallelLinear.from_linear(model[0], team=team)
        torch.save(tt.RowParallelLinear.from_linear(model[2], team=team), file := io.BytesIO())
        second = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        torch.testing.assert_close(second(copy.deepcopy(first)(x).tanh()), model(x))


def check_the_gradients_of_a_norm_of_a_sum(device):
    torch.manual_seed(0)
    x, residual, weight, grad = torch.randn(4, dist.get_world_size(), 5, 12).to(device)
    inputs = [each.clone().requires_grad_() for each in (x, residual, weight[:, 0])]
    normed = torch.nn.functional.rms_norm(inputs[0].sum(0) + inputs[1], (12,), eps=0.1)
    expected = torch.autograd.grad(normed * inputs[2][:, None], inputs, grad)

    rank = dist.get_rank()
    mine = [each[rank].detach().requires_grad_() for each in inputs]
    normed, _ = tt.all_reduce_rms_norm(*mine, 0.1, team=dist.group.WORLD)
    found = torch.autograd.grad(normed, mine, grad[rank])
    torch.testing.assert_close(found, [each[rank] for each in expected], atol=1e-4, rtol=1e-4)


def check_calls_that_break_a_graph(device):
    @torch.compile(backend="eager")
    def step(x, group):
        dist.barrier(group)
        dist.all_reduce(y := x + 1, group=group, async_op=True).wait()
        return 2 * y

    assert step(torch.zeros(1, device=device), dist.group.WORLD) == 2 * dist.get_world_size()
