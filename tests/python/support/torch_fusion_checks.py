"""What each rank of a job checks of Inductor's graphs: they fuse, and give what eager code does."""

import collections
import re
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._inductor.fx_passes import pad_mm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def whole_numbers(device, *shapes):
    """So few and so small that their products are exact."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    return [torch.randint(-1, 2, shape).to(device, dtype) for shape in shapes]


def calls_of(action):
    """Its result, and a count of its fused operators and of its plain collectives."""
    action()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = action()
    pattern = r"tilewire::fused_(\w+)|_c10d_functional::(all_reduce|all_gather|reduce_scatter)"
    found = filter(None, (re.match(pattern, event.name) for event in profile.events()))
    return result, collections.Counter(match[1] or match[2] for match in found)


def check_collectives_next_to_a_matmul(device):
    world, other, size = dist.group.WORLD, dist.new_group(backend="gloo"), dist.get_world_size()
    linear, is_first = torch.nn.functional.linear, dist.get_rank() == 0

    def step(x, w, bias):
        shared = functional.all_gather_tensor(x, 1, world)
        needed = x @ w.T
        fused = (
            functional.all_gather_tensor(x[0], 0, world) @ w.T,
            linear(shared, w, bias),
            functional.reduce_scatter_tensor(linear(x, w, bias), "sum", 1, world),
            functional.reduce_scatter_tensor(x[1] @ w.T, "sum", 0, world),
            functional.all_reduce(linear(x, w.flip(0), bias if is_first else None), "sum", world),
        )
        plain = (
            shared,
            needed,
            functional.all_reduce(needed, "sum", world),
            functional.all_reduce(x[0] @ w.T, "max", world),
            functional.all_reduce(x[1] @ w[:4].T, "sum", other),
            functional.reduce_scatter_tensor(x[0] @ w.flip(1).T, "sum", 1, world),
            x[0] @ functional.all_gather_tensor(w, 0, world).T,
        )
        return [y + 0 for y in (*fused, *plain)]

    torch.manual_seed(dist.get_rank())
    inputs = whole_numbers(device, (2, 2 * size, 16), (8, 16), (8,))
    # Else PyTorch 2.11 refuses to trace its own gather along the second axis, on any backend.
    compiled = torch.compile(torch._dynamo.dont_skip_tracing(step), fullgraph=True)
    found, calls = calls_of(lambda: compiled(*inputs))
    torch.testing.assert_close(found, step(*inputs), rtol=0, atol=0)
    fused = {"all_gather_matmul": 2, "matmul_reduce_scatter": 2, "matmul_all_reduce": 1}
    assert calls == fused | {"all_reduce": 3, "reduce_scatter": 1, "all_gather": 1}, calls

    product = lambda x, w: functional.all_reduce(x[0] @ w.T, "sum", world)
    unfused = torch.compile(product, options={"post_grad_custom_post_pass": None})
    assert calls_of(lambda: unfused(*inputs[:2]) + 0)[1] == {"all_reduce": 1}


def check_a_rank_that_pads_fuses_as_the_others_do(device):
    world, linear, pad = dist.group.WORLD, torch.nn.functional.linear, torch.nn.functional.pad

    def step(x, w, bias):
        results = (
            linear(functional.all_gather_tensor(x, 0, world), w, bias),
            functional.reduce_scatter_tensor(x @ w.T, "sum", 0, world),
            functional.all_reduce(linear(x, w.flip(0), bias), "sum", world),
            # With padding of the program's own, and with a bias that Inductor leaves as it is.
            functional.all_gather_tensor(x.flip(0), 0, world) @ pad(w.T, (0, 2)),
            pad(functional.all_gather_tensor(x.flip(1), 0, world), (0, 1)) @ pad(w.T, (0, 0, 0, 1)),
            functional.reduce_scatter_tensor(pad(x[1:], (0, 0, 0, 1)) @ w.T, "sum", 0, world),
            functional.all_reduce(torch.addmm(bias[:1], x, w.T), "sum", world),
        )
        return [y + 0 for y in results]

    inputs = whole_numbers(device, (3 * dist.get_world_size(), 10), (5, 10), (5,))
    pads = dist.get_rank() == 0
    options = {"shape_padding": pads, "force_shape_pad": pads, "fx_graph_cache": False}
    compiled = torch.compile(step, fullgraph=True, options=options)
    # Inductor pads only on a GPU.
    with (
        mock.patch.multiple(pad_mm, check_device=lambda *_: True, has_triton=lambda: True),
        mock.patch.object(pad_mm, "pad_mat1", wraps=pad_mm.pad_mat1) as padded,
    ):
        found, calls = calls_of(lambda: compiled(*inputs))
    assert padded.called or not pads
    torch.testing.assert_close(found, step(*inputs), rtol=0, atol=0)
    fused = {"all_gather_matmul": 3, "matmul_reduce_scatter": 2, "matmul_all_reduce": 2}
    assert calls == fused, calls


def check_torchs_own_styles_with_any_length(device):
    size = dist.get_world_size()
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(8, 32, False), torch.nn.Linear(32, 8, False))
    for layer in block:
        layer.weight.data = whole_numbers(device, layer.weight.shape)[0]
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(1)),
        "1": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(block, init_device_mesh(device, (size,)), plan)
    compiled = torch.compile(block, fullgraph=True)

    def step(model, x):
        y = model(x)
        of_x, *of_weights = torch.autograd.grad(y, [x, *block.parameters()], x.detach())
        return [y + 0, of_x + 0, *(each.to_local() for each in of_weights)]

    torch.manual_seed(dist.get_rank())
    for length in 3, 5:
        x = whole_numbers(device, (2, length, 8))[0].requires_grad_()
        torch._dynamo.mark_dynamic(x, 1)
        found, calls = calls_of(lambda: step(compiled, x))
        torch.testing.assert_close(found, step(block, x), rtol=0, atol=0)
        assert calls == {"all_gather_matmul": 2, "matmul_reduce_scatter": 2}, calls
