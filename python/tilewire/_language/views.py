"""Other ways to address an array: as a grid of tiles, and as raw memory."""

from __future__ import annotations

from dataclasses import dataclass

from tilewire import _core
from tilewire._dtypes import DType
from tilewire._enums import MemoryOrder, MemoryScope, PaddingMode
from tilewire._language import expect
from tilewire._language.atomics import swap_elements, update_elements
from tilewire._language.tracing import builder, builtin
from tilewire._language.values import Array, Index, Tile, TileLike


@dataclass(frozen=True, eq=False)
class TiledView:
    """An array cut into tiles of one shape. `Array.tiled_view` makes one."""

    _array: Array
    _layout: Layout

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._array.dtype

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The shape of each tile."""
        return self._layout.shape

    @property
    def traversal_steps(self) -> tuple[int, ...]:
        """The elements from the start of one tile to the start of the next, along each axis."""
        return self._layout.steps

    @builtin
    def num_tiles(self, axis: int) -> Tile:
        """How many tiles start inside the array along `axis`."""
        return Tile(builder().num_tiles(*self._tiled(), expect.integer(axis, "axis")))

    @builtin
    def load(
        self,
        index: Index,
        *,
        check_bounds: bool = True,
        latency: int | None = None,
        allow_tma: bool | None = None,
    ) -> Tile:
        """The tile at `index`, padded as the view says."""
        access = expect.access(
            padding_mode=self._layout.padding,
            check_bounds=check_bounds,
            latency=latency,
            allow_tma=allow_tma,
        )
        return Tile(builder().load(*self._tiled(), expect.tiles(index, "index"), access))

    @builtin
    def store(
        self,
        index: Index,
        tile: TileLike,
        *,
        check_bounds: bool = True,
        latency: int | None = None,
        allow_tma: bool | None = None,
    ) -> None:
        """Writes `tile`, broadcast to the view's tile shape, at `index`."""
        access = expect.access(check_bounds=check_bounds, latency=latency, allow_tma=allow_tma)
        builder().store(
            *self._tiled(), expect.tiles(index, "index"), expect.tile(tile, "tile"), access
        )

    @builtin
    def atomic_store_add(self, index: Index, update: TileLike, /) -> None:
        """A relaxed `ct.atomic_add` on each element of the tile at `index`."""
        self._atomic_store("add", index, update)

    @builtin
    def atomic_store_max(self, index: Index, update: TileLike, /) -> None:
        """A relaxed `ct.atomic_max` on each element of the tile at `index`."""
        self._atomic_store("max", index, update)

    @builtin
    def atomic_store_min(self, index: Index, update: TileLike, /) -> None:
        """A relaxed `ct.atomic_min` on each element of the tile at `index`."""
        self._atomic_store("min", index, update)

    @builtin
    def atomic_store_and(self, index: Index, update: TileLike, /) -> None:
        """A relaxed `ct.atomic_and` on each element of the tile at `index`."""
        self._atomic_store("and", index, update)

    @builtin
    def atomic_store_or(self, index: Index, update: TileLike, /) -> None:
        """A relaxed `ct.atomic_or` on each element of the tile at `index`."""
        self._atomic_store("or", index, update)

    @builtin
    def atomic_store_xor(self, index: Index, update: TileLike, /) -> None:
        """A relaxed `ct.atomic_xor` on each element of the tile at `index`."""
        self._atomic_store("xor", index, update)

    def _tiled(self) -> tuple[_core.Operand, _core.Tiling]:
        return self._array._operand, _core.Tiling(self.tile_shape, None, self.traversal_steps)

    def _atomic_store(self, how: str, index: object, update: object) -> None:
        builder().atomic_store(
            how, *self._tiled(), expect.tiles(index, "index"), expect.tile(update, "update")
        )


class Layout:
    """A view's constants. Unlike a dataclass's fields, they stay constant in a loop."""

    def __init__(self, shape: list[int], steps: list[int], padding: PaddingMode) -> None:
        self.shape, self.steps, self.padding = tuple(shape), tuple(steps), padding

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.shape)


def make_tiled_view(
    array: Array, tile_shape: object, padding_mode: object, steps: object
) -> TiledView:
    shape = expect.shape(tile_shape, "tile_shape")
    strides = shape or [1] * array.ndim
    if steps is not None:
        strides = expect.integers(steps, "traversal_steps")
    _core.complete_tiling(array._operand, _core.Tiling(shape, None, strides))
    padding = expect.member(padding_mode, "padding_mode", PaddingMode)
    return TiledView(array, Layout(shape, strides, padding))


@dataclass(frozen=True, eq=False)
class RawMemory:
    """An array's memory, addressed in elements from its first. Only `mask` guards an access."""

    _array: Array

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._array.dtype

    @builtin
    def load_offset(
        self,
        offset: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        padding_value: TileLike = 0,
        latency: int | None = None,
    ) -> Tile:
        """The elements at `offset`, and `padding_value` where `mask` is false."""
        elements = expect.elements(self._array, (offset,), mask)
        access = expect.access(check_bounds=False, latency=latency)
        return Tile(builder().gather(elements, expect.tile(padding_value, "padding_value"), access))

    @builtin
    def store_offset(
        self,
        offset: TileLike,
        value: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        latency: int | None = None,
    ) -> None:
        """Writes `value` at `offset`, where `mask` is true."""
        elements = expect.elements(self._array, (offset,), mask)
        access = expect.access(check_bounds=False, latency=latency)
        builder().scatter(elements, expect.tile(value, "value"), access)

    @builtin
    def atomic_cas_offset(
        self,
        offset: TileLike,
        expected: TileLike,
        desired: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`ct.atomic_cas` at `offset`."""
        return swap_elements(
            self._array, (offset,), expected, desired, False, memory_order, memory_scope, mask
        )

    @builtin
    def atomic_xchg_offset(
        self,
        offset: TileLike,
        update: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`ct.atomic_xchg` at `offset`."""
        return update_elements(
            "set", self._array, (offset,), update, False, memory_order, memory_scope, mask
        )

    @builtin
    def atomic_add_offset(
        self,
        offset: TileLike,
        update: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`ct.atomic_add` at `offset`."""
        return update_elements(
            "add", self._array, (offset,), update, False, memory_order, memory_scope, mask
        )

    @builtin
    def atomic_max_offset(
        self,
        offset: TileLike,
        update: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`ct.atomic_max` at `offset`."""
        return update_elements(
            "max", self._array, (offset,), update, False, memory_order, memory_scope, mask
        )

    @builtin
    def atomic_min_offset(
        self,
        offset: TileLike,
        update: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`ct.atomic_min` at `offset`."""
        return update_elements(
            "min", self._array, (offset,), update, False, memory_order, memory_scope, mask
        )

    @builtin
    def atomic_and_offset(
        self,
        offset: TileLike,
        update: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`ct.atomic_and` at `offset`."""
        return update_elements(
            "and", self._array, (offset,), update, False, memory_order, memory_scope, mask
        )

    @builtin
    def atomic_or_offset(
        self,
        offset: TileLike,
        update: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`ct.atomic_or` at `offset`."""
        return update_elements(
            "or", self._array, (offset,), update, False, memory_order, memory_scope, mask
        )

    @builtin
    def atomic_xor_offset(
        self,
        offset: TileLike,
        update: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """`ct.atomic_xor` at `offset`."""
        return update_elements(
            "xor", self._array, (offset,), update, False, memory_order, memory_scope, mask
        )
