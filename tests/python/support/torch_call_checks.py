"""What each rank of `torch_backend.py` checks of the less common calls, and of bad ones."""

import datetime
import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp


def check_short_forms(device):
    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    last, ranks = size - 1, list(range(size))

    def mine(offset=0):
        return torch.tensor([rank + offset], device=device)

    def each():
        return [mine(10 * other) for other in ranks]

    def after(work, result):
        work.wait()
        return torch.cat(result).tolist() if isinstance(result, list) else result.item()

    assert after(group.allreduce(x := mine()), x) == sum(ranks)
    assert after(group.allreduce([x := mine()], ReduceOp.MAX), x) == last
    assert after(group.allreduce(tensors=[x := mine()], op=ReduceOp.MIN), x) == 0
    assert after(group.allreduce(tensors=[x := mine()]), x) == sum(ranks)
    assert after(group.broadcast(x := mine(), root=last), x) == last
    assert after(group.reduce(x := mine(1), 0, ReduceOp.MAX), x) == (rank + 1 if rank else size)
    assert after(group.allgather(xs := each(), mine()), xs) == ranks
    assert after(group.scatter(x := mine(), each() if rank == 1 else [], 1), x) == 1 + 10 * rank
    assert after(group.reduce_scatter(x := mine(), each(), ReduceOp.MIN), x) == 10 * rank
    group.gather(xs := each() if rank == 1 else [], mine(), 1).wait()
    assert [x.item() for x in xs] == (ranks if rank == 1 else [])


def check_coalescing(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    x, y, z = (torch.tensor([rank], device=device) for _ in range(3))
    with dist._coalescing_manager(device=torch.device(device), async_ops=True) as manager:
        dist.irecv(x, (rank - 1) % size)
        time.sleep(0.1 * (rank == 0))  # so that rank 1 has something to wait for
        dist.isend(torch.tensor([rank], device=device), (rank + 1) % size)
    manager.wait()
    assert x.item() == (rank - 1) % size
    with dist._coalescing_manager(device=torch.device(device)):
        dist.all_reduce(y)
        dist.all_reduce(z)
        dist.all_reduce(z)
    assert y.item() == z.item() == sum(range(size))


def check_sends_to_oneself(device):
    rank, x = dist.get_rank(), torch.arange(6, device=device).view(2, 3)
    for order in 1, -1:
        y = torch.zeros_like(x).view(3, 2)
        calls = [dist.P2POp(dist.isend, x.T, rank), dist.P2POp(dist.irecv, y, rank)]
        for work in dist.batch_isend_irecv(calls[::order]):
            work.wait()
        assert torch.equal(y, x.T)


def check_a_receive_from_oneself_holds_up_no_other(device):
    if device != "cpu":
        return
    group, x, y = dist.new_group(), torch.zeros(1), torch.zeros(1)
    if dist.get_rank() == 0:
        own = group.recv([y], 0, 5)
        assert dist.recv(x, group=group) == 1
        group.send([x + 1], 0, 5).wait()
        own.wait()
        assert y.item() == 8
    elif dist.get_rank() == 1:
        dist.send(x + 7, 0, group=group)
    dist.barrier(group)


def check_receives_from_any_rank(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    x = torch.zeros(400_000, device=device)  # more than a buffer holds
    if device != "cpu":
        with pytest.raises(ValueError, match="needs its src"):
            dist.recv(x)
        return
    group = dist.new_group()  # whose ranks have not talked yet
    if rank == 0:
        for tag in 1, 2:
            senders = []
            for _ in range(size - 1):
                senders.append(dist.recv(x, group=group, tag=tag))
                assert (x == 10 * senders[-1] + tag).all()
            assert sorted(senders) == list(range(1, size))
        first, second = dist.irecv(x, group=group), dist.irecv(y := x.clone(), 1, group=group)
    else:
        for tag in 2, 1:
            dist.send(x.fill_(10 * rank + tag), 0, group=group, tag=tag)
    dist.barrier()
    if rank == 0:
        assert first.wait() and second.wait() and (x[0], y[0], first.source_rank()) == (3, 4, 1)
    elif rank == 1:
        for value in 3, 4:
            dist.send(x.fill_(value), 0, group=group)
    dist.destroy_process_group(group)


def check_the_average_of_integers(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    x, mean = torch.tensor([rank, -rank], device=device), (size - 1) // 2
    dist.reduce_scatter(y := torch.zeros_like(x), [x] * size, ReduceOp.AVG)
    dist.all_reduce(x, ReduceOp.AVG)
    assert x.tolist() == y.tolist() == [mean, -mean]
    with pytest.raises(ValueError, match="Boolean tensors have no .*AVG"):
        dist.all_reduce(x.bool(), ReduceOp.AVG)


def check_the_operators_of_compiled_graphs(device):
    rank, size, operators = dist.get_rank(), dist.get_world_size(), torch.ops._c10d_functional
    left, right = (rank - 1) % size, (rank + 1) % size
    for group, place in (dist.group.WORLD, device), (dist.new_group(backend="gloo"), "cpu"):
        x, out = torch.tensor([rank], device=place), torch.full((size,), -1, device=place)
        time.sleep(0.1 * (rank == 0))  # so that the others have something to wait for
        gathered = operators.all_gather_into_tensor_out(x, size, group.group_name, out=out)
        assert operators.wait_tensor(gathered).tolist() == out.tolist() == list(range(size))
    if hasattr(operators, "batch_p2p_ops"):
        tensors = list(torch.tensor([[-1], [rank]], device=device).unbind())
        batch = ["irecv", "isend"], [left, right], [0, 0], tensors, dist.group.WORLD.group_name
        received, _ = map(operators.wait_tensor, operators.batch_p2p_ops(*batch))
        assert received.item() == left


def check_the_results_of_functional_collectives(device):
    """They are wrappers until their first use, as is `to_local()` of a DTensor that has moved."""
    rank, size = dist.get_rank(), dist.get_world_size()

    def pending():
        x = functional.all_reduce(torch.ones(1, device=device), "sum", dist.group.WORLD)
        assert isinstance(x, functional.AsyncCollectiveTensor)
        return x

    dist.all_reduce(x := pending())
    assert x.item() == size * size
    dist.all_gather(parts := [pending() * 0 for _ in range(size)], pending(), async_op=True).wait()
    assert torch.cat(parts).tolist() == [size] * size
    y = pending()
    for work in dist.irecv(x, (rank - 1) % size), dist.isend(y, (rank + 1) % size):
        work.wait()
    assert x.item() == size


def check_the_timeout_of_a_barrier(device):
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match="has not ended within"):
            dist.group.WORLD.barrier(timeout=datetime.timedelta(milliseconds=10)).wait()
        dist.send(torch.ones(1), 1)
    else:
        if dist.get_rank() == 1:
            dist.recv(torch.ones(1), 0)
        dist.barrier()


def check_that_a_destroyed_group_is_freed(device):
    """With no help from the collector, which in a forked data loader would abort on its store."""
    gc.disable()
    group, x = dist.new_group(), torch.ones(1)
    if dist.get_rank() < 2:
        (dist.recv if dist.get_rank() else dist.send)(x, 1 - dist.get_rank(), group)
    dist.destroy_process_group(group)
    group, deadline = weakref.ref(group), time.monotonic() + 20
    while group() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    gc.enable()


def check_bad_calls(device):
    group, size, x = dist.group.WORLD, dist.get_world_size(), torch.ones(2, device=device)
    calls = {
        f"the root is rank {size}, in a group of {size}": lambda: group.gather([], x, size),
        "the root is rank -1": lambda: group.reduce(x, -1),
        f"the destination is rank {size}": lambda: group.send([x], size, 0),
        "a list of one, not of 2": lambda: group.allreduce([x, x]),
        "has 2 outputs for 1 inputs": lambda: group.allgather_coalesced([[x, x]] * size, [x]),
        "this one is torch.sparse_coo": lambda: dist.broadcast(x.to_sparse(), 0),
        "this tensor has none": lambda: dist.all_to_all_single(x[0], x[1]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(UserWarning, match="keeps the timeout"):
        group.set_timeout(datetime.timedelta(seconds=1))
