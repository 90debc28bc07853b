"""The process group: which world serves a call, in what order, and how the worlds end."""

from __future__ import annotations

import atexit
import datetime
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tilewire._distributed import _collectives as collectives
from tilewire._distributed import _short_forms as short
from tilewire._distributed import _transfers as transfers
from tilewire._distributed._closing import await_closed, close_after
from tilewire._distributed._cuda_streams import CudaStreams
from tilewire._distributed._host_queue import HostQueue, HostWork
from tilewire._distributed._host_transfers import HostTransfers
from tilewire._distributed._joined_work import JoinedWork
from tilewire._distributed._loopback import Loopback
from tilewire._distributed._members import Members
from tilewire._distributed._untraced import untraced
from tilewire.comm import CommError, Team
from tilewire.comm._init import ProcessWorld
from tilewire.comm._joining import uncaught_exception

Tensors = list[Tensor]
_T = TypeVar("_T")

open_groups: list[Group] = []
os.register_at_fork(after_in_child=open_groups.clear)

_SUM, _SUM_AT_ZERO = dist.AllreduceOptions(), dist.ReduceOptions()
_ROOT_ZERO = dist.BroadcastOptions()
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
        self._host_transfers = HostTransfers(members, self._check_host)
        self._loopback = Loopback(functools.partial(self._streams.submit, lane="loopback"))
        self._coalesced: JoinedWork | None = None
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

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        warnings.warn(
            f"tilewire: a group keeps the timeout that it was made with, {self._members.timeout}",
            stacklevel=2,
        )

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

    @short.also(short.allreduce)
    def allreduce(self, tensors: Tensors, opts: Any = _SUM) -> Any:
        return self._run(opts, tensors, [], collectives.all_reduce, _only(tensors), opts.reduceOp)

    @short.also(short.reduce)
    def reduce(self, tensors: Tensors, opts: Any = _SUM_AT_ZERO) -> Any:
        x, root = _only(tensors), self._rank_of("root", opts.rootRank)
        return self._run(opts, tensors, [], collectives.reduce, x, opts.reduceOp, root)

    @short.also(short.broadcast)
    def broadcast(self, tensors: Tensors, opts: Any = _ROOT_ZERO) -> Any:
        x, root = _only(tensors), self._rank_of("root", opts.rootRank)
        return self._run(opts, tensors, [], collectives.broadcast, x, root)

    @short.also(short.allgather)
    def allgather(
        self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> Any:
        parts, x = _only(output_tensors), _only(input_tensors)
        return self._run(opts, parts, [x], collectives.all_gather, parts, x)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self._run(opts, [output], [input], collectives.all_gather_single, output, input)

    @short.also(short.reduce_scatter)
    def reduce_scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = _SUM
    ) -> Any:
        out, parts = _only(output_tensors), _only(input_tensors)
        return self._run(opts, [out], parts, collectives.reduce_scatter, out, parts, opts.reduceOp)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = _SUM) -> Any:
        return self._run(opts, [out], [x], collectives.reduce_scatter_single, out, x, opts.reduceOp)

    def alltoall(self, outs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        return self._run(opts, outs, tensors, collectives.all_to_all, outs, tensors)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
        timeout: object = None,
    ) -> Any:
        args = output, input, output_split_sizes, input_split_sizes
        return self._run(opts, [output], [input], collectives.all_to_all_single, *args)

    @short.also(short.gather)
    def gather(
        self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = _ROOT_ZERO
    ) -> Any:
        parts, x = _only(output_tensors or [[]]), _only(input_tensors)
        root = self._rank_of("root", opts.rootRank)
        return self._run(opts, parts, [x], collectives.gather, parts, x, root)

    @short.also(short.scatter)
    def scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = _ROOT_ZERO
    ) -> Any:
        out, parts = _only(output_tensors), _only(input_tensors or [[]])
        root = self._rank_of("root", opts.rootRank)
        return self._run(opts, [out], parts, collectives.scatter, out, parts, root)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _SUM) -> Any:
        # A tensor that is listed twice is reduced once, as by gloo.
        calls = [(x, opts.reduceOp) for x in dict.fromkeys(tensors)]
        return self._run(opts, tensors, [], _each, collectives.all_reduce, calls)

    def allgather_coalesced(self, outs: list[Tensors], tensors: Tensors, opts: Any = None) -> Any:
        for parts in outs:  # one list for each rank
            _pairs(parts, tensors)
        calls = [([parts[i] for parts in outs], x) for i, x in enumerate(tensors)]
        return self._run(opts, tree_leaves(outs), tensors, _each, collectives.all_gather, calls)

    def all_gather_single_coalesced(self, outs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        calls = _pairs(outs, tensors)
        return self._run(opts, outs, tensors, _each, collectives.all_gather_single, calls)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, tensors: Tensors, opts: Any = _SUM
    ) -> Any:
        calls = [(out, x, opts.reduceOp) for out, x in _pairs(outs, tensors)]
        return self._run(opts, outs, tensors, _each, collectives.reduce_scatter_single, calls)

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts: Any = None, timeout: datetime.timedelta | None = None) -> Any:
        if not isinstance(opts, dist.BarrierOptions):
            opts, timeout = dist.BarrierOptions(), timeout or opts
            opts.timeout = timeout or opts.timeout
        if self.gpu_world is not None:
            self._call(self._world_for(True), self._streams.synchronize)
        return self._host_barrier(opts)

    def _host_barrier(self, opts: Any) -> Any:
        if opts.timeout <= datetime.timedelta(0):  # It is unset.
            return self._run(opts, [], [], Team.barrier)
        # A world has one timeout for all its waits, so a shorter one can only end the caller's.
        work = self._run(None, [], [], Team.barrier)
        work.timeout = opts.timeout
        return work

    def _start_coalescing(self, _device: torch.device) -> None:
        """The calls start one by one as usual, since none of them waits for a later one."""
        self._coalesced = JoinedWork()

    def _end_coalescing(self, _device: torch.device) -> Any:
        work, self._coalesced = self._coalesced, None
        return work

    def _noted(self, work: Any) -> Any:
        if self._coalesced is not None:
            self._coalesced.parts.append(work)
        return work

    def _rank_of(self, role: str, rank: int) -> int:
        if not 0 <= rank < len(self._members.ranks):
            raise ValueError(f"tilewire: the {role} is rank {rank}, in a group of {self.size()}")
        return rank

    def _run(self, opts: Any, results: Tensors, inputs: Tensors, *call: Any) -> Any:
        """`call` is a function that takes a world first, and its other arguments."""
        for x in (*results, *inputs):
            if x.__class__ is not Tensor:
                results, inputs, call = tree_map(_awaited, (results, inputs, call))
                break
        tensors = results or inputs
        world = self._world_for(is_cuda := bool(tensors) and tensors[0].is_cuda)
        if getattr(opts, "asyncOp", True):
            job = functools.partial(self._call, world, *call)
            if is_cuda:
                return self._noted(self._streams.submit(job, results, inputs))
            return self._noted(self._queue.submit(job, results))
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
        x, rank = _awaited(_only(tensors)), self._rank_of("destination", rank)
        if x.is_cuda:
            return self._noted(self._transfer_on_gpu(transfers.send, x, rank))
        return self._noted(self._on_host().send(x, rank, tag))

    def recv(self, tensors: Tensors, rank: int, tag: int = 0) -> Any:
        x, rank = _awaited(_only(tensors)), self._rank_of("source", rank)
        if x.is_cuda:
            return self._noted(self._transfer_on_gpu(transfers.recv, x, rank))
        return self._noted(self._on_host().recv(x, rank, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        if (x := _awaited(_only(tensors))).is_cuda:
            raise ValueError("tilewire: recv of a CUDA tensor needs its src, as with NCCL")
        return self._noted(self._on_host().recv(x, None, tag))

    def _transfer_on_gpu(self, transfer: Callable[..., None], x: Tensor, rank: int) -> Any:
        world = self._world_for(True)
        if rank == self._members.rank:
            return self._loopback.post(x, sends=transfer is transfers.send)
        job = functools.partial(self._call, world, transfer, x, rank)
        return self._streams.submit(job, [x], [], lane=(transfer, rank))

    def _on_host(self) -> HostTransfers:
        self._check_host()
        return self._host_transfers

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
        self._host_transfers.close(error)
        # It refers back to the group. That cycle would keep the store and its port until the next
        # garbage collection, which aborts if it comes in the child of a fork.
        del self._host_transfers

    def _worlds(self) -> list[ProcessWorld]:
        return list(filter(None, [self._host, self.gpu_world]))


def _only(items: list[_T]) -> _T:
    """torch's lists date from the time when a rank could have several devices."""
    if len(items) != 1:
        raise ValueError(f"tilewire: a rank gives a call a list of one, not of {len(items)}")
    return items[0]


def _awaited(x: Any) -> Any:
    """Unwraps a functional collective's result, as the dispatcher does for torch's own groups."""
    return x.trigger_wait() if hasattr(x, "trigger_wait") else x


def _pairs(outs: Tensors, tensors: Tensors) -> list[tuple[Tensor, Tensor]]:
    if len(outs) != len(tensors):
        raise ValueError(
            f"tilewire: a coalesced call has {len(outs)} outputs for {len(tensors)} inputs"
        )
    return list(zip(outs, tensors, strict=True))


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
