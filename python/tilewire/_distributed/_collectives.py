"""torch.distributed's collectives, in terms of `tilewire.ops`. They run on the current stream.

Data that only moves does so as bytes, so one kernel serves every dtype. Tensors are written through
`.data`, since torch's own backends are invisible to autograd too.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from tilewire import ops
from tilewire.comm import Team

# By a `ReduceOp`'s hash, which is its number. torch's enum is slow to fetch and to compare.
_OPS = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "and",
    ReduceOp.BOR.value: "or",
    ReduceOp.BXOR.value: "xor",
}
_OF_BOOLEANS = {"sum": "max", "prod": "min"}


def bytes_of(tensor: Tensor) -> Tensor:
    """A view if the tensor is packed, and else a copy."""
    if tensor.layout is not torch.strided:
        raise ValueError(f"Only dense tensors can be sent, and this one is {tensor.layout}")
    packed = tensor.data.resolve_conj().resolve_neg().contiguous()
    # With one element or none, a contiguous tensor may have any stride.
    return packed.as_strided((packed.numel(),), (1,)).view(torch.uint8)


@contextlib.contextmanager
def filling(tensor: Tensor) -> Iterator[Tensor]:
    """Bytes to write, which are then the tensor's."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        yield bytes_of(tensor)
    else:
        packed = tensor.new_empty(tensor.shape)
        yield bytes_of(packed)
        tensor.data.copy_(packed)


def _apart(x: Tensor, out: Tensor) -> Tensor:
    """For the calls in place, where one is a part of the other, as in FSDP."""
    return x.clone() if x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr() else x


def _expect(name: str, tensor: Tensor, like: Tensor, count: int) -> None:
    if tensor.dtype != like.dtype or tensor.numel() != count:
        raise ValueError(
            f"{name} needs a tensor of {count} elements of {like.dtype}, not one of "
            f"{tensor.numel()} of {tensor.dtype}"
        )


def _expect_one_each(name: str, items: Sequence[object], team: Team) -> None:
    if len(items) != team.n_pes:
        raise ValueError(
            f"{name} needs a list of {team.n_pes}, one for each rank, not {len(items)}"
        )


def _reduce(operation: Callable[..., Any], team: Team, x: Tensor, out: Tensor, op: Any) -> None:
    """`operation` is that of `tilewire.ops`, and `op` torch's. `out` may be `x`."""
    dtype, name = x.dtype, _OPS.get(hash(op))
    if name is None:  # PREMUL_SUM
        x, name = x * op.__getstate__()[1], "sum"
    if dtype.is_floating_point:
        operation(x, name, team=team, out=out)
    elif dtype.is_complex:
        if name not in ("sum", "avg"):
            raise ValueError(f"Complex tensors have no {op.op}")
        operation(torch.view_as_real(x), name, team=team, out=torch.view_as_real(out))
    elif dtype is torch.bool:
        if name == "avg":
            raise ValueError(f"Boolean tensors have no {op.op}")
        name = _OF_BOOLEANS.get(name, name)
        operation(x.view(torch.uint8), name, team=team, out=out.view(torch.uint8))
    elif name == "avg":  # as NCCL's of integers
        operation(x, "sum", team=team, out=out).div_(team.n_pes, rounding_mode="trunc")
    else:
        operation(x, name, team=team, out=out)


def all_reduce(team: Team, tensor: Tensor, op: Any) -> None:
    if tensor.is_sparse and tensor.is_cpu:
        _add_sparse(team, tensor, op)
    else:
        _reduce(ops.all_reduce, team, x := tensor.data, x, op)


def _add_sparse(team: Team, tensor: Tensor, op: Any) -> None:
    """As DDP needs for a sparse embedding."""
    if op.op != ReduceOp.SUM:
        raise ValueError(f"Sparse tensors have no {op.op}")
    mine = tensor.detach().coalesce()
    count = torch.tensor([len(mine.values())], device="cpu")
    counts, joined = ops.all_gather(count, team=team).tolist(), []
    for rows in mine.indices().T, mine.values():
        joined.append(rows.new_empty((sum(counts), *rows.shape[1:])))
        all_gather(team, list(joined[-1].split(counts)), rows)
    total = torch.sparse_coo_tensor(joined[0].T, joined[1], tensor.shape, check_invariants=True)
    with torch.no_grad():
        tensor.copy_(total.coalesce())


def reduce(team: Team, tensor: Tensor, op: Any, root: int) -> None:
    all_reduce(team, tensor if team.my_pe == root else tensor.data.clone(), op)


def reduce_scatter_single(team: Team, out: Tensor, tensor: Tensor, op: Any) -> None:
    _expect("reduce_scatter", tensor, out, out.numel() * team.n_pes)
    rows = _apart(tensor.data, out).reshape(team.n_pes, *out.shape)
    _reduce(ops.reduce_scatter, team, rows, out.data[None], op)


def reduce_scatter(team: Team, out: Tensor, tensors: list[Tensor], op: Any) -> None:
    _expect_one_each("reduce_scatter", tensors, team)
    _expect("reduce_scatter", out, mine := tensors[team.my_pe], mine.numel())
    joined, sizes = torch.cat([x.data.reshape(-1) for x in tensors]), [x.numel() for x in tensors]
    if len(set(sizes)) == 1:
        reduce_scatter_single(team, out, joined, op)
    else:
        all_reduce(team, joined, op)
        out.data.copy_(joined.split(sizes)[team.my_pe].view(out.shape))


def broadcast(team: Team, tensor: Tensor, root: int) -> None:
    if team.my_pe == root:
        ops.broadcast(x := bytes_of(tensor), root, team=team, out=x)
    else:
        with filling(tensor) as x:
            ops.broadcast(x, root, team=team, out=x)


def all_gather_single(team: Team, out: Tensor, tensor: Tensor) -> None:
    _expect("all_gather", out, tensor, tensor.numel() * team.n_pes)
    with filling(out) as target:
        ops.all_gather(_apart(bytes_of(tensor), target), team=team, out=target)


def all_gather(team: Team, outs: list[Tensor], tensor: Tensor) -> None:
    _expect_one_each("all_gather", outs, team)
    _expect("all_gather", outs[team.my_pe], tensor, tensor.numel())
    if len({out.nbytes for out in outs}) == 1:
        _unpack(ops.all_gather(bytes_of(tensor), team=team), outs)
    else:
        all_to_all(team, outs, [tensor] * team.n_pes)


def all_to_all_single(
    team: Team, out: Tensor, tensor: Tensor, out_rows: list[int], rows: list[int]
) -> None:
    is_even = not out_rows and not rows
    _expect("all_to_all_single", out, tensor, (tensor if is_even else out).numel())
    sent, awaited = _parts(team, tensor, rows), _parts(team, out, out_rows)
    with filling(out) as target:
        source = _apart(bytes_of(tensor), target)
        if is_even:
            ops.all_to_all(source, team=team, out=target)
        else:
            width = math.prod(tensor.shape[1:]) * tensor.element_size()
            _exchange(team, target, source, awaited, sent, max(width, 1))


def _parts(team: Team, tensor: Tensor, rows: list[int]) -> list[int]:
    """The bytes for each rank. Without `rows` they are equal."""
    if tensor.dim() == 0:
        raise ValueError("all_to_all_single splits the first axis, and this tensor has none")
    rows = rows or [len(tensor) // team.n_pes] * team.n_pes
    _expect_one_each("all_to_all_single", rows, team)
    if sum(rows) != len(tensor) or min(rows) < 0:
        raise ValueError(f"all_to_all_single cannot split {len(tensor)} rows into {rows}")
    return [count * math.prod(tensor.shape[1:]) * tensor.element_size() for count in rows]


def all_to_all(team: Team, outs: list[Tensor], tensors: list[Tensor]) -> None:
    _expect_one_each("all_to_all", outs, team)
    _expect_one_each("all_to_all", tensors, team)
    source, awaited = torch.cat(list(map(bytes_of, tensors))), [out.nbytes for out in outs]
    target = source.new_empty(sum(awaited))
    _exchange(team, target, source, awaited, [x.nbytes for x in tensors], 1)
    _unpack(target, outs)


def gather(team: Team, outs: list[Tensor], tensor: Tensor, root: int) -> None:
    nothing = [tensor.new_empty(0)] * team.n_pes
    sent = [*nothing[:root], tensor, *nothing[root + 1 :]]
    all_to_all(team, outs if team.my_pe == root else nothing, sent)


def scatter(team: Team, out: Tensor, tensors: list[Tensor], root: int) -> None:
    nothing = [out.new_empty(0)] * team.n_pes
    awaited = [*nothing[:root], out, *nothing[root + 1 :]]
    all_to_all(team, awaited, tensors if team.my_pe == root else nothing)


def _exchange(
    team: Team, target: Tensor, source: Tensor, awaited: list[int], sent: list[int], width: int
) -> None:
    """The counts are of bytes, which move in rows of `width`."""
    counts = torch.tensor(sent, device="cpu").to(source.device, non_blocking=True) // width
    _, arrived = ops.all_to_all(
        source.view(-1, width), counts, team=team, out=target.view(-1, width)
    )
    if target.is_cpu and (sizes := (arrived * width).tolist()) != awaited:  # A GPU would stall.
        raise ValueError(f"The ranks sent {sizes} bytes, but the outputs have {awaited}")


def _unpack(joined: Tensor, outs: list[Tensor]) -> None:
    for out, part in zip(outs, joined.split([out.nbytes for out in outs]), strict=True):
        with filling(out) as target:
            target.copy_(part)
