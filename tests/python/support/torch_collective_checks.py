"""What each rank of a job checks of torch.distributed's calls. Gloo gives the right answers."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
INTEGERS = torch.int8, torch.uint8, torch.int32, torch.int64
ARITHMETIC = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX
BITWISE = ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR
REDUCTIONS = [
    *itertools.product(FLOATS, [*ARITHMETIC, ReduceOp.AVG]),
    *itertools.product([*INTEGERS, torch.bool], ARITHMETIC + BITWISE),
    (torch.complex64, ReduceOp.SUM),
]


def results_of(group, device, dtype, shape, op, is_strided=False, async_op=False):
    """By name, what the reductions give; or without `op` the calls that only move data."""
    rank, size = group.rank(), group.size()
    random, options = torch.Generator().manual_seed(rank), {"group": group, "async_op": async_op}

    def new(rows=shape[0]):
        x = torch.randint(-3, 4, (rows, *shape[1:]), generator=random).to(device, dtype)
        return torch.stack([x, x], -1)[..., 1] if is_strided else x

    def each():
        return [new() for _ in range(size)]

    found, works, root, many = {}, [], size - 1, size * shape[0]

    def call(name, result, *args, **more):
        found[name] = result
        works.append(getattr(dist, name.split()[0])(*args, **more, **options))

    if op is not None:
        call("all_reduce", x := new(), x, op)
        x = new()
        call("reduce", x if rank == root else None, x, op=op, group_dst=root)
        call("reduce_scatter_tensor", x := new(), x, new(many), op)
        call("reduce_scatter", x := new(), x, each(), op)
    else:
        call("broadcast", x := new(), x, group_src=root)
        call("all_gather", xs := each(), xs, new())
        call("all_gather_into_tensor", x := new(many), x, new())
        call("gather", xs := each() if rank == root else None, new(), xs, group_dst=root)
        call("scatter", x := new(), x, each() if rank == root else None, group_src=root)
        call("all_to_all_single", x := new(many), x, new(many))
        rows = [(rank + other) % 3 * shape[0] for other in range(size)]
        call("all_to_all_single unevenly", x := new(sum(rows)), x, new(sum(rows)), rows, rows)
    for work in filter(None, works):
        work.wait()
    return found


def check_agreement_with_gloo(device):
    gloo, size = dist.new_group(backend="gloo"), dist.get_world_size()
    moves = [(dtype, None) for dtype in (*FLOATS, *INTEGERS, torch.bool, torch.complex64)]
    usual = [(torch.float32, ReduceOp.SUM), (torch.int32, ReduceOp.MAX), (torch.bfloat16, None)]
    # On a GPU each reduction costs two compiles, and the operations have their own tests there.
    every = REDUCTIONS + moves if device == "cpu" else [(torch.bool, ReduceOp.SUM)]
    cases = [(*case, (3, 5), False) for case in every]
    cases += [(*case, shape, True) for case in usual for shape in [(3, 5), (0, 2), (2, 0), (1,)]]
    cases += [(torch.float32, op, (300_000,), False) for op in (ReduceOp.AVG, None)]
    for i, (dtype, op, shape, is_strided) in enumerate(cases):
        ours = results_of(dist.group.WORLD, device, dtype, shape, op, is_strided, i % 2 == 1)
        theirs = results_of(gloo, "cpu", dtype.to_real(), shape, op)  # It gathers no complex.
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=0,
            atol=0,
            check_device=False,
            check_dtype=False,
            msg=lambda m: f"{cases[i]}: {m}",
        )


def check_what_gloo_lacks(device):
    rank, size = dist.get_rank(), dist.get_world_size()

    def full(length, value):
        return torch.full((length,), float(value), device=device)

    outs = [full(other + rank, -1) for other in range(size)]
    dist.all_to_all(outs, [full(rank + other, 10 * rank + other) for other in range(size)])
    assert [x.tolist() for x in outs] == [[10 * p + rank] * (p + rank) for p in range(size)]
    dist.all_gather(outs := [full(other, -1) for other in range(size)], full(rank, rank))
    assert [x.tolist() for x in outs] == [[p] * p for p in range(size)]
    dist.reduce_scatter(out := full(rank, -1), [full(other, other) for other in range(size)])
    assert out.tolist() == [size * rank] * rank
    dist.all_reduce(x := full(2, 3), dist._make_nccl_premul_sum(0.5))
    assert x.tolist() == [1.5 * size] * 2
    dist.all_gather_into_tensor(x := full(size, rank), x[rank : rank + 1])  # in place
    assert x.tolist() == list(range(size))

    leaf = full(2, 1).requires_grad_()
    dist.all_reduce(leaf)
    assert (leaf.tolist(), leaf._version) == ([size] * 2, 0)
    with torch.inference_mode():
        dist.broadcast(x := full(4, rank)[::2], 0, async_op=True).wait()
    assert x.tolist() == [0, 0]
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": other} for other in range(size)]
    with pytest.raises(ValueError, match=f"needs a tensor of {2 * size} elements"):
        dist.all_gather_into_tensor(full(1, 0), full(2, 0))


def check_sparse_gradients(device):
    if device != "cpu":
        return
    rank, size = dist.get_rank(), dist.get_world_size()
    table = torch.nn.Embedding(size + 1, 2, sparse=True, device=device)
    model = torch.nn.parallel.DistributedDataParallel(table)
    model(torch.arange(rank, device=device)).sum().backward()  # Rank 0 has no row.
    expected = [[max(size - 1 - row, 0) / size] * 2 for row in range(size + 1)]
    assert table.weight.grad.is_sparse and table.weight.grad.to_dense().tolist() == expected


def check_functional_collectives(device):
    world, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    x = torch.arange(size, device=device) + 10.0 * rank
    table = torch.arange(size) + 10.0 * torch.arange(size)[:, None]
    assert functional.all_reduce(x, "avg", world).tolist() == table.mean(0).tolist()
    assert functional.all_gather_tensor(x, 0, world).tolist() == table.flatten().tolist()
    assert functional.reduce_scatter_tensor(x, "sum", 0, world).item() == table.sum(0)[rank]
    assert functional.all_to_all_single(x, None, None, world).tolist() == table[:, rank].tolist()
    assert functional.broadcast(x, 1, world).tolist() == table[1].tolist()
    both = functional.all_reduce_coalesced([x, -x], "max", world)
    assert [y.tolist() for y in both] == [table[-1].tolist(), (-table[0]).tolist()]


def check_point_to_point(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    left, right = (rank - 1) % size, (rank + 1) % size
    for length in 3, 0, 400_000:  # The last is more than a buffer holds.
        mine = (torch.arange(2 * length, device=device) + rank)[::2]
        theirs = torch.zeros(2 * length + 1, dtype=torch.int64, device=device)[1:]
        theirs = theirs[::2] if length == 3 else theirs[:length]
        calls = [dist.P2POp(dist.irecv, theirs, left), dist.P2POp(dist.isend, mine, right)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        assert torch.equal(theirs, mine - rank + left)
    mine = torch.complex(*torch.arange(6.0, device=device).view(2, 3) + rank)
    theirs = torch.zeros_like(mine).conj().imag  # lazily negated
    for work in dist.irecv(theirs, left), dist.isend(mine.conj().imag, right):
        work.wait()
    assert torch.equal(theirs, rank - left - mine.imag)
    if device != "cpu":
        return
    sends = [dist.isend(torch.full((400_000,), tag), right, tag=tag) for tag in (1, 2, 3)]
    dist.barrier()  # which the sends do not hold up
    for tag in 2, 1:
        dist.recv(x := torch.full((400_000,), 0), left, tag=tag)
        assert (x == tag).all()
    with pytest.raises(dist.DistBackendError, match=f"rank {left} sent 3200000 bytes"):
        dist.recv(x[1:], left, tag=3)
    assert all(work.wait() for work in sends)


def check_the_order_of_streams(device):
    if device == "cpu":
        return
    x, size = torch.zeros(1 << 20, device=device), dist.get_world_size()
    dist.all_reduce(x)
    x.add_(0).clone()  # The first use of an operator waits for the GPU.
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    dist.barrier()
    with torch.cuda.stream(first):
        torch.cuda._sleep(100_000_000)
        work = dist.all_reduce(x.add_(1), async_op=True)
    with torch.cuda.stream(second):
        work.wait()
        assert (x.clone() == size).all()


def check_groups_of_any_ranks(device):
    """It is last, since the groups free their memory in the background, which waits for the GPU."""
    rank, size = dist.get_rank(), dist.get_world_size()
    groups = [(ranks, dist.new_group(ranks)) for ranks in ([0, 1, 3][: size - 1], [size - 1, 0])]
    groups = [
        (ranks, group, torch.tensor([rank], device=device))
        for ranks, group in groups
        if rank in ranks
    ]
    # On the host, asynchronous calls of different groups need no common order.
    order = groups[::-1] if rank and device == "cpu" else groups
    for work in [dist.all_reduce(x, group=group, async_op=True) for _, group, x in order]:
        assert work.get_future().wait()[0].shape == (1,)
    for ranks, group, x in order:
        assert x.item() == sum(ranks)
        dist.destroy_process_group(group)
