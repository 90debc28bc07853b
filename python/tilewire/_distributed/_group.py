"""The process group: which world serves a call, in what order, and how the worlds end."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tilewire._distributed import _collectives as collectives
from tilewire._distributed import _transfers as transfers
from tilewire._distributed._closing import await_closed, close_after
from tilewire._distributed._cuda_streams import CudaStreams
from tilewire._distributed._host_links import Link
from tilewire._distributed._host_queue import HostQueue, HostWork
from tilewire._distributed._members import Members
from tilewire._distributed._untraced import untraced
from tilewire.comm import CommError, Team
from tilewire.comm._init import ProcessWorld
from tilewire.comm._joining import uncaught_exception

Tensors = list[Tensor]

open_groups: list[Group] = []
os.register_at_fork(after_in_child=open_groups.clear)

_SUM, _FROM_ZERO = dist.AllreduceOptions(), dist.BroadcastOptions()
_DONE = HostWork([])
_DONE.end()


@untraced
class Group(dist.ProcessGroup):
    """The methods have the names and arguments that torch gives them."""

    # torch asks these of a group's backend, and here the group is its own.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(
        self, members: Members, host: ProcessWorld | None, gpu: ProcessWorld | None
    ) -> None:
        super().__init__(members.rank, len(members.ranks))
        self._members, self._host, self._queue = members, host, HostQueue()
        self.gpu_world, self._streams = gpu, CudaStreams()
        self._links: dict[tuple[int, int], Link] = {}
        self._is_open = True
        self._name = self._description = ""
        open_groups.append(self)

    def getBackendName(self) -> str:
        return "tilewire"

    def get_group_store(self) -> Any:
        return self._members.store

    def _get_backend(self, _device: object) -> Group:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *([] if self.gpu_world is None else [torch.device("cuda")])]

    # The base class keeps the name and the description in its backends, and has none.
    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    # ---- Collectives

    def allreduce(self, tensors: Tensors, opts: Any = _SUM) -> Any:
        (x,) = tensors
        return self._run(opts, tensors, [], collectives.all_reduce, x, opts.reduceOp)

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        (x,) = tensors
        return self._run(opts, tensors, [], collectives.reduce, x, opts.reduceOp, opts.rootRank)

    def broadcast(self, tensors: Tensors, opts: Any = _FROM_ZERO) -> Any:
        (x,) = tensors
        return self._run(opts, tensors, [], collectives.broadcast, x, opts.rootRank)

    def allgather(self, outs: list[Tensors], tensors: Tensors, opts: Any = None) -> Any:
        (parts,), (x,) = outs, tensors
        return self._run(opts, parts, tensors, collectives.all_gather, parts, x)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        return self._run(opts, [out], [x], collectives.all_gather_single, out, x)

    def reduce_scatter(self, outs: Tensors, tensors: list[Tensors], opts: Any = _SUM) -> Any:
        (out,), (parts,) = outs, tensors
        return self._run(opts, outs, parts, collectives.reduce_scatter, out, parts, opts.reduceOp)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = _SUM) -> Any:
        return self._run(opts, [out], [x], collectives.reduce_scatter_single, out, x, opts.reduceOp)

    def alltoall(self, outs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        return self._run(opts, outs, tensors, collectives.all_to_all, outs, tensors)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], rows: list[int], opts: Any = None
    ) -> Any:
        return self._run(opts, [out], [x], collectives.all_to_all_single, out, x, out_rows, rows)

    def gather(self, outs: list[Tensors], tensors: Tensors, opts: Any) -> Any:
        parts, (x,) = outs[0] if outs else [], tensors
        return self._run(opts, parts, tensors, collectives.gather, parts, x, opts.rootRank)

    def scatter(self, outs: Tensors, tensors: list[Tensors], opts: Any) -> Any:
        (out,), parts = outs, tensors[0] if tensors else []
        return self._run(opts, outs, parts, collectives.scatter, out, parts, opts.rootRank)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _SUM) -> Any:
        calls = [(x, opts.reduceOp) for x in tensors]
        return self._run(opts, tensors, [], _each, collectives.all_reduce, calls)

    def allgather_coalesced(self, outs: list[Tensors], tensors: Tensors, opts: Any = None) -> Any:
        calls = list(zip(map(list, zip(*outs, strict=True)), tensors, strict=True))
        return self._run(opts, tree_leaves(outs), tensors, _each, collectives.all_gather, calls)

    def all_gather_single_coalesced(self, outs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        calls = list(zip(outs, tensors, strict=True))
        return self._run(opts, outs, tensors, _each, collectives.all_gather_single, calls)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, tensors: Tensors, opts: Any = _SUM
    ) -> Any:
        calls = [(out, x, opts.reduceOp) for out, x in zip(outs, tensors, strict=True)]
        return self._run(opts, outs, tensors, _each, collectives.reduce_scatter_single, calls)

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts: Any = None) -> Any:
        if self.gpu_world is not None:
            self._call(self._world_for(True), self._streams.synchronize)
        return self._host_barrier(opts)

    def _host_barrier(self, opts: Any) -> Any:
        return self._run(opts, [], [], Team.barrier)

    def _run(self, opts: Any, results: Tensors, inputs: Tensors, *call: Any) -> Any:
        """`call` is a function that takes a world first, and its other arguments."""
        tensors = results or inputs
        world = self._world_for(is_cuda := bool(tensors) and tensors[0].is_cuda)
        if getattr(opts, "asyncOp", True):
            job = functools.partial(self._call, world, *call)
            if is_cuda:
                return self._streams.submit(job, results, inputs)
            return self._queue.submit(job, results)
        if not is_cuda:  # On a GPU the world orders its collectives, whatever their streams.
            self._queue.drain()
        self._call(world, *call)
        return _DONE

    def _call(self, world: ProcessWorld, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(world, *args)
        except CommError as error:
            raise self._members.explain(error, world) from error

    def _world_for(self, is_cuda: bool) -> ProcessWorld:
        if not self._is_open:
            raise dist.DistBackendError("tilewire: the process group has been destroyed")
        world = self.gpu_world if is_cuda else self._host
        if world is None:
            raise dist.DistBackendError(
                "tilewire: CUDA tensors need a GPU on every rank of the group"
            )
        return world

    def _as_team(self, is_cuda: bool) -> Team | None:
        """For `team=`, whose operation must follow the asynchronous calls before it."""
        if not is_cuda and self._host is None:
            return None
        if not is_cuda:
            self._queue.drain()
        return self._world_for(is_cuda)

    def _serves(self, device: torch.device) -> bool:
        return {"cpu": self._host, "cuda": self.gpu_world}.get(device.type) is not None

    def _call_as_team(self, function: Callable[..., Any], first: Tensor, *args: Any) -> Any:
        if not first.is_cuda:
            self._queue.drain()
        return self._call(self._world_for(first.is_cuda), function, first, *args)

    # ---- Point to point

    def send(self, tensors: Tensors, rank: int, tag: int = 0) -> Any:
        (x,) = tensors
        if x.is_cuda:
            return self._transfer_on_gpu(transfers.send, x, rank)
        return self._link(self._members.rank, rank).send(x, tag)

    def recv(self, tensors: Tensors, rank: int, tag: int = 0) -> Any:
        (x,) = tensors
        if x.is_cuda:
            return self._transfer_on_gpu(transfers.recv, x, rank)
        return self._link(rank, self._members.rank).recv(x, tag)

    def recv_anysource(self, _tensors: Tensors, _tag: int = 0) -> Any:
        raise NotImplementedError("tilewire: recv needs its src, as with NCCL")

    def _transfer_on_gpu(self, transfer: Callable[..., None], x: Tensor, rank: int) -> Any:
        job = functools.partial(self._call, self._world_for(True), transfer, x, rank)
        return self._streams.submit(job, [x], [], lane=(transfer, rank))

    def _link(self, sender: int, receiver: int) -> Link:
        self._check_host()
        if sender == receiver or not {sender, receiver} <= set(range(self.size())):
            raise ValueError(
                f"tilewire: rank {sender} of {self.size()} cannot send to rank {receiver}"
            )
        if (sender, receiver) not in self._links:
            pair = self._members.pair(sender, receiver)
            self._links[sender, receiver] = Link(pair, self._check_host)
        return self._links[sender, receiver]

    def _check_host(self) -> None:
        self._call(self._world_for(False), _raise_failure)

    def _raise_failure_among(self, ranks: list[int]) -> None:
        for world in self._worlds():
            culprit = world._shared.failed_pe
            if culprit is not None and culprit >= 0 and self._members.ranks[culprit] in ranks:
                self._call(world, _raise_failure)

    # ---- The end

    def shutdown(self) -> None:
        error = sys.exc_info()[1]  # as under `finally: destroy_process_group()`
        if self is dist.group.WORLD:
            _close_all(error)
        else:
            self._close(error)

    def abort(self) -> None:
        self._close(dist.DistBackendError("the process group was aborted"))

    def _close(self, error: BaseException | None) -> None:
        """Does not wait, since the other ranks may destroy their groups in another order."""
        if not self._is_open:
            return
        self._is_open = False
        open_groups.remove(self)
        close_after(self._queue, self._worlds, error)
        for link in self._links.values():
            close_after(link.queue, link.worlds, error)

    def _worlds(self) -> list[ProcessWorld]:
        return list(filter(None, [self._host, self.gpu_world]))


def _raise_failure(world: ProcessWorld) -> None:
    world._shared.raise_failure(world.my_pe)


def _each(team: Team, collective: Callable[..., None], calls: list[tuple[Any, ...]]) -> None:
    for args in calls:
        collective(team, *args)


def _close_all(error: BaseException | None) -> None:
    while open_groups:
        open_groups[-1]._close(error)
    await_closed()


atexit.register(lambda: _close_all(uncaught_exception()))
