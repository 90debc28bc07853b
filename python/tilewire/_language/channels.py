"""Channels between PEs, as a kernel holds them. A team makes one for each launch.

The same object is the launch's argument and the kernel's parameter. Its fields are the kernel's
real parameters, and its methods are built in `src/ir/builder/channels/`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewire import _core
from tilewire._language import expect, memory
from tilewire._language.tracing import builder, builtin, current
from tilewire._language.values import Array, Index, Scalar, Shape, Tile, TileLike


@dataclass(frozen=True, eq=False)
class Channel:
    """What every kind of channel has."""

    team: Any
    """The team that made it."""
    state: Any
    signature: Any

    def _open(self) -> None:
        builder().open(self._built())

    def _built(self) -> Any:
        raise NotImplementedError

    def _end(self) -> _core.ChannelEnd:
        return _core.ChannelEnd(*_operands(self.team, self.state, self.signature))


def _operands(*values: Any) -> list[_core.Operand]:
    return [value._operand for value in values]


def _number(number: Scalar | None) -> _core.Operand:
    return expect.tile(memory.bid(0) if number is None else number, "number")


def _several(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


@dataclass(frozen=True, eq=False)
class Gathered(Channel):
    """A matrix of which each member has some rows, and reads all. `team.gathered` makes one."""

    buffer: Any
    shard: tuple[Any, ...]  # empty if the blocks store the rows
    piece: Any

    ndim = 2

    @property
    def shape(self) -> Any:
        """That of the whole matrix."""
        return self.buffer.shape

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return self.buffer.dtype

    @builtin
    def tile_order(
        self, result: Array, shape: Shape, number: Scalar | None = None
    ) -> tuple[Tile, Tile]:
        """The row and column of this block's tile of `result`, which has the matrix's rows.

        This member's rows come first, and then the others' as they arrive, in bands for L2.
        `number` takes the place of `bid(0)`.
        """
        operands = expect.array(result, "result"), expect.shape(shape), _number(number)
        row, column = map(Tile, builder().tile_order(self._built(), *operands))
        return row, column

    @builtin
    def load(self, index: Index, shape: Shape) -> Tile:
        """`ct.load` with zero padding, once the tile's rows have arrived."""
        at = expect.tiles(index, "index")
        return Tile(builder().load_gathered(self._built(), at, expect.shape(shape)))

    @builtin
    def store(self, index: Index, tile: Tile) -> None:
        """Gives every member this tile. The members together store each element once."""
        at = expect.tiles(index, "index")
        builder().store_gathered(self._built(), at, expect.tile(tile, "tile"))

    def _built(self) -> _core.Gathered:
        shard = self.shard[0]._operand if self.shard else None
        return _core.Gathered(self._end(), self.buffer._operand, shard, self.piece._operand)


@dataclass(frozen=True, eq=False)
class ScatteredSum(Channel):
    """For each owner, the sum of a matrix from every member. `team.scattered_sum` makes one."""

    buffer: Any
    tile_rows: Any
    tile_columns: Any
    round_rows: Any

    @property
    def shape(self) -> Any:
        """That of one owner's matrix."""
        return self.buffer.shape[1:]

    @property
    def dtype(self) -> Any:
        """The type in which the parts travel."""
        return self.buffer.dtype

    @property
    def tiles(self) -> Any:
        """The number of tiles of all owners: the grid for `tile_order`."""
        rows, columns = self.shape
        return self.team.n_pes * -(-rows // self.tile_rows) * -(-columns // self.tile_columns)

    @builtin
    def tile_order(self, number: Scalar | None = None) -> tuple[Tile, Tile, Tile]:
        """The owner, row and column of this block's tile. This member's own come last.

        `number` takes the place of `bid(0)`.
        """
        owner, row, column = map(Tile, builder().tile_order(self._built(), _number(number)))
        return owner, row, column

    @builtin
    def add(self, index: Index, tile: Tile) -> None:
        """Sends this member's part of the tile (owner, row, column), for another owner."""
        builder().add_to_sum(self._built(), expect.tiles(index, "index"), expect.tile(tile, "tile"))

    @builtin
    def total(self, index: Index, own: Tile) -> Tile:
        """`own` plus the others' parts of this member's tile (row, column), in its dtype."""
        at = expect.tiles(index, "index")
        return Tile(builder().total(self._built(), at, expect.tile(own, "own")))

    def _built(self) -> _core.ScatteredSum:
        fields = self.buffer, self.tile_rows, self.tile_columns, self.round_rows
        return _core.ScatteredSum(self._end(), *_operands(*fields))


@dataclass(frozen=True, eq=False)
class Queue(Channel):
    """Numbered messages to a neighbour, through a fixed number of slots. `team.queue` makes one."""

    buffers: tuple[Any, ...]
    """An array for each of a message's, with the slots as its first axis."""
    writers: Any
    readers: Any
    shift: Any

    @builtin
    def send(self, message: Scalar, tiles: Tile | tuple[Tile, ...], index: Index = ()) -> None:
        """Writes the tile at `index` of each of the message's arrays, once its slot is free."""
        sent = [expect.tile(tile, "tiles") for tile in _several(tiles)]
        number, at = expect.tile(message, "message"), expect.tiles(index, "index")
        builder().send(self._built(), number, sent, at)

    @builtin
    def forward(
        self, message: Scalar, arrays: Array | tuple[Array, ...], at: Scalar, part: Scalar = 0
    ) -> None:
        """Sends each `array[at]`, or with several `writers`, the `part`-th share of its rows."""
        sources = [expect.array(array, "arrays") for array in _several(arrays)]
        places = expect.tile(at, "at"), expect.tile(part, "part")
        builder().forward(self._built(), expect.tile(message, "message"), sources, *places)

    @builtin
    def relay(self, message: Scalar, received: Scalar, part: Scalar = 0) -> None:
        """Forwards that part of the message `received` once it has come, and is its reader."""
        places = expect.tile(received, "received"), expect.tile(part, "part")
        builder().relay(self._built(), expect.tile(message, "message"), *places)

    @builtin
    def receive(self, message: Scalar) -> Tile:
        """Waits until all of the message has come, and gives its slot in the `buffers`."""
        return Tile(builder().receive(self._built(), expect.tile(message, "message")))

    @builtin
    def release(self, message: Scalar, readers: Scalar = 1) -> None:
        """Says, for so many `readers`, that this block is done with a message that it received."""
        operands = expect.tile(message, "message"), expect.tile(readers, "readers")
        builder().release(self._built(), *operands)

    def _built(self) -> _core.Queue:
        counts = _operands(self.writers, self.readers, self.shift)
        return _core.Queue(self._end(), _operands(*self.buffers), *counts)


@dataclass(frozen=True, eq=False)
class Counters(Channel):
    """Flags that count from zero in every launch. `team.counters` makes them."""

    count: Any

    @builtin
    def await_members(self) -> None:
        """Returns once every member has begun this launch, and so has finished its earlier ones."""
        builder().await_members(self._built())

    @builtin
    def add(self, index: Scalar, pe: Scalar | None = None, value: Scalar = 1) -> None:
        """Adds to that member's counter, or to every member's, and releases as `signal` does."""
        member = None if pe is None else expect.tile(pe, "pe")
        amount = expect.tile(value, "value")
        builder().add_to_counter(self._built(), expect.tile(index, "index"), member, amount)

    @builtin
    def wait(self, index: Scalar, value: Scalar) -> None:
        """Waits until this member's counter has reached `value`, and acquires."""
        operands = expect.tile(index, "index"), expect.tile(value, "value")
        builder().await_counter(self._built(), *operands)

    def _built(self) -> _core.Counters:
        return _core.Counters(self._end(), self.count._operand)


@builtin
def transfers(count: Scalar, transfer: Callable[[Tile], TileLike | None]) -> None:
    """Has the launch call `transfer(i)` once for each i below `count`, beside its blocks."""
    trace = current.get()

    def build(number: _core.Operand) -> None:
        trace.is_in_transfer = True
        try:
            trace.call(transfer, Tile(number))
        finally:
            trace.is_in_transfer = False

    builder().transfers(expect.tile(count, "count"), build)
