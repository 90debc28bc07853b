"""Teams: sets of PEs that allocate, meet and run collectives together."""

from __future__ import annotations

import itertools
import math
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from tilewire import _core
from tilewire._core import Workspace
from tilewire._dtypes import DType
from tilewire._errors import CommError
from tilewire._interop import dtype_of, is_torch_tensor, row_major_strides
from tilewire._language.channels import Counters, Gathered, Queue, ScatteredSum
from tilewire._strided_array import element_bytes
from tilewire.comm._array import RegisteredTensor, SymmetricArray, to_host
from tilewire.comm._channels import ChannelMaker

if TYPE_CHECKING:
    from tilewire.comm._streams import Stream
    from tilewire.comm._world import World

Shape = SupportsIndex | Iterable[SupportsIndex]

# So that a team can pass where only numbers can, as into a torch operator.
by_number: weakref.WeakValueDictionary[int, Team] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _extents(shape: Any) -> tuple[int, ...]:
    extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if min(extents, default=0) < 0:
        raise ValueError(f"An array cannot have the shape {extents}")
    return extents


def _integer(name: str, value: Any) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if abs(number := operator.index(value)) > sys.maxsize:
        raise OverflowError(f"{name} is {number}, which does not fit 64 bits")
    return number


def _channel_shape(name: str, shape: Any) -> list[int]:
    extents = shape if isinstance(shape, Iterable) else [shape]
    return [_integer(f"An extent of {name}", extent) for extent in extents]


class Team:
    """One PE's handle on evenly spaced PEs of its world. It can be a kernel's argument.

    PEs count from 0 within a team. Every member must make the collective calls (the allocators,
    `register`, `barrier` and the splits) in the same order, with the same arguments.
    """

    def __init__(self, world: World | None, team: _core.Team) -> None:
        self._world = world  # None in the world itself, which a cycle would keep alive
        self._team = team
        start, stride, size = team.members
        self._members = range(start, start + stride * size, stride)
        self._my_pe = self._members.index(team.pe)
        self._number = next(_numbers)
        by_number[self._number] = self
        self._revision = self._number  # what plans of operations know the team by
        self._workspaces: defaultdict[Hashable, Workspace] = defaultdict(Workspace)

    def _outdate_plans(self) -> None:
        """Those of every thread, as when the memory that they point into has moved."""
        self._revision = next(_numbers)

    @property
    def my_pe(self) -> int:
        """This PE's rank in the team, from 0."""
        return self._my_pe

    @property
    def n_pes(self) -> int:
        """The number of members."""
        return len(self._members)

    @property
    def world(self) -> World:
        """The world that the team is a part of."""
        assert self._world is not None
        return self._world

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda"."""
        return "cpu" if self.world._gpu is None else "cuda"

    @property
    def stream(self) -> Stream | None:
        """The stream to launch on; None on the CPU."""
        return self.world.stream

    def translate(self, pe: int, other: Team) -> int:
        """The number in `other` of this team's member `pe`, or -1 if either team lacks it."""
        if not isinstance(other, Team):
            raise TypeError(f"translate needs a team or the world, not {other!r}")
        if other.world._shared is not self.world._shared:
            raise CommError("translate needs two teams of one world")
        if not 0 <= operator.index(pe) < self.n_pes or self._members[pe] not in other._members:
            return -1
        return other._members.index(self._members[pe])

    def barrier(self) -> None:
        """Collective, on the stream: what any member launched before is complete and visible."""
        self._own().barrier()

    def split(self, start: int, stride: int, size: int) -> Team | None:
        """Collective: the team of `size` members from `start` on, `stride` apart.

        A PE outside it gets None.
        """
        start, stride, size = map(operator.index, (start, stride, size))
        call = f"split({start}, {stride}, {size})"
        if size < 1 or start < 0 or (stride < 1 and size > 1):
            raise ValueError(f"{call}: size and stride must be positive, and start not negative")
        if (last := start + (size - 1) * stride) >= self.n_pes:
            raise ValueError(f"{call} ends at PE {last}, but the PEs are 0 to {self.n_pes - 1}")
        is_member = self.my_pe in range(start, last + 1, max(stride, 1))
        team = self._own().split(call, "member" if is_member else "")
        return None if team is None else Team(self.world, team)

    def split_2d(self, x: int) -> tuple[Team, Team]:
        """Collective: lays the members out in rows of `x`, and gives this PE's row and column.

        The last row may be short.
        """
        if (x := operator.index(x)) < 1:
            raise ValueError(f"split_2d needs rows of at least 1 PE, not {x}")
        row, column = divmod(self.my_pe, x)
        call = f"split_2d({x})"
        return self._split_by(call, str(row)), self._split_by(call, str(column))

    def split_shared(self) -> Team:
        """Collective: the members whose memory this PE reaches by plain loads and stores."""
        return self._split_by("split_shared()", self.world._shared.memory_domain(self._team.pe))

    def split_multicast(self) -> Team:
        """Collective: the members that one `multimem` instruction reaches, or this PE alone."""
        domain = self.world._shared.multicast_domain(self._team.pe)
        return self._split_by("split_multicast()", domain)

    def _split_by(self, call: str, colour: str) -> Team:
        team = self._own().split(call, colour)
        assert team is not None
        return Team(self.world, team)

    def empty(self, shape: Shape, dtype: object) -> SymmetricArray:
        """Collective: a symmetric array with any content."""
        return self._allocate(shape, dtype_of(dtype))

    def zeros(self, shape: Shape, dtype: object) -> SymmetricArray:
        """Collective: a symmetric array, zero on every member."""
        return self._allocate(shape, dtype_of(dtype), zeroed=True)

    def array(self, values: object) -> SymmetricArray:
        """Collective: a symmetric array that holds a copy of this PE's `values`."""
        import numpy

        # `values` may be on the GPU, where a copy must not wait in the driver.
        self.world.synchronize()
        packed = numpy.asarray(to_host(values), order="C")
        return self._allocate(packed.shape, dtype_of(packed.dtype), values=packed.ctypes.data)

    def _allocate(
        self,
        shape: Any,
        dtype: DType,
        zeroed: bool = False,
        values: int | None = None,
        purpose: str = "",
    ) -> SymmetricArray:
        extents, width = _extents(shape), element_bytes(dtype)
        if math.prod(max(extent, 1) for extent in extents) * width > sys.maxsize // 2:
            raise MemoryError(f"No memory can hold an array of shape {extents}")
        # The PEs must agree on this text. They are free to fill their copies differently.
        call = f"an allocation of shape {extents} and dtype {dtype}{purpose}"
        layout = _core.Array(0, dtype, extents, row_major_strides(extents), None, False)
        size = math.prod(extents) * width
        return self._wrap(self._own().allocate(call, layout, size, zeroed, values))

    def register(self, tensor: object) -> SymmetricArray:
        """Collective: makes each member's own `tensor` symmetric, without a copy.

        It may be any library's array, with the same shape, strides and dtype on every member. It
        is kept alive, and stays symmetric, until the world ends. The result is a view of it.

        Between processes it must be GPU memory that the driver can export, as PyTorch's symmetric
        memory, NVSHMEM's heap and what `ncclMemAlloc` gives are.
        """
        array = _core.read_array(tensor)
        if array is None:
            raise TypeError(f"register needs an array, not {type(tensor).__name__}")
        call = (
            f"the registration of a buffer of shape {array.shape}, strides {array.strides} and "
            f"dtype {array.dtype}"
        )
        view = self._wrap(self._own().adopt(call, array, tensor))
        source = tensor._tensor if isinstance(tensor, RegisteredTensor) else tensor
        return RegisteredTensor(view, source) if is_torch_tensor(source) else view

    def gathered(self, shard: Any, dtype: object = None, *, name: str = "") -> Gathered:
        """Collective: a channel in which a kernel reads the members' shards as one matrix.

        Given a shape and a `dtype` in place of a shard, it is a matrix that the blocks store.
        Two channels of one kind in one launch need different names.
        """
        maker = self._channel_maker("gathered", name)
        if dtype is None:
            return maker.gathered(shard)
        if _core.read_array(shard) is not None:
            raise TypeError("gathered takes a dtype only with a shape; a shard has its own")
        return maker.gathered_from_blocks(_channel_shape("the shape", shard), dtype_of(dtype))

    def scattered_sum(
        self,
        shape: Shape,
        dtype: object,
        tile: Shape,
        *,
        round_rows: int | None = None,
        name: str = "",
    ) -> ScatteredSum:
        """Collective: a channel that sums, for each member, a matrix of `shape` from every member.

        The parts travel in `dtype`, a `tile` at a time. With `round_rows`, `tile_order` finishes
        so many rows of every owner before it begins the next.
        """
        return self._channel_maker("scattered_sum", name).scattered_sum(
            _channel_shape("the shape", shape),
            dtype_of(dtype),
            _channel_shape("the tile", tile),
            None if round_rows is None else _integer("round_rows", round_rows),
        )

    def queue(
        self,
        *arrays: tuple[Shape, object],
        slots: int,
        writers: int = 1,
        readers: int = 1,
        shift: int = 1,
        name: str = "",
    ) -> Queue:
        """Collective: a channel to the member `shift` places on, with room for `slots` messages.

        A message has an array for each (shape, dtype) given. It is whole after `writers` calls of
        `send` or `forward`, and its slot is free after `readers` calls of `release`.
        """
        if not arrays or not all(isinstance(x, tuple) and len(x) == 2 for x in arrays):
            raise TypeError(f"queue needs a (shape, dtype) for each array of a message: {arrays}")
        return self._channel_maker("queue", name).queue(
            [(_channel_shape("a message", shape), dtype_of(dtype)) for shape, dtype in arrays],
            _integer("slots", slots),
            _integer("writers", writers),
            _integer("readers", readers),
            _integer("shift", shift),
        )

    def counters(self, count: int, *, name: str = "") -> Counters:
        """Collective: so many flags on each member, which count from zero in every launch."""
        return self._channel_maker("counters", name).counters(_integer("count", count))

    def _channel_maker(self, kind: str, name: str) -> ChannelMaker:
        def grow(shape: tuple[int, ...], dtype: DType, zeroed: bool) -> SymmetricArray:
            gpu, stream = self.world._gpu, self.stream
            if gpu is not None and _core.is_capturing(gpu, int(stream or 0)):
                raise CommError(
                    f"{kind}: the channel must grow, which a CUDA graph cannot capture; make the "
                    "same call once before the capture"
                )
            return self._allocate(shape, dtype, zeroed, purpose=f" for {kind}(name={name!r})")

        return ChannelMaker(self, self._workspaces[kind, name], grow)

    def _wrap(self, array: _core.Array) -> SymmetricArray:
        return SymmetricArray(array, self.world._shared, self._team.pe)

    def _own(self) -> _core.Team:
        self.world._own_pe()
        return self._team

    _as_kernel_team = _own

    def __repr__(self) -> str:
        return f"Team(my_pe={self.my_pe}, n_pes={self.n_pes}, world_pes={list(self._members)})"
