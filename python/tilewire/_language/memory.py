"""The grid, and loads and stores."""

from __future__ import annotations

from tilewire import _core
from tilewire._enums import MemoryOrder, MemoryScope, PaddingMode
from tilewire._language import expect
from tilewire._language.tracing import builder, builtin
from tilewire._language.values import Array, Index, Shape, Slice, Tile, TileLike

Order = str | tuple[int, ...]


@builtin
def bid(axis: int) -> Tile:
    """This block's int32 coordinate along axis 0, 1 or 2 of the grid."""
    return Tile(builder().grid_query("block_id", expect.integer(axis, "axis")))


@builtin
def num_blocks(axis: int) -> Tile:
    """The grid's int32 extent along axis 0, 1 or 2."""
    return Tile(builder().grid_query("grid_size", expect.integer(axis, "axis")))


@builtin
def num_tiles(array: Array, /, axis: int, shape: Shape, order: Order = "C") -> Tile:
    """How many tiles of `shape` cover `array` along `axis`."""
    source = expect.array(array)
    tiling = expect.tiling(source, expect.shape(shape), order)
    return Tile(builder().num_tiles(source, tiling, expect.integer(axis, "axis")))


@builtin
def load(
    array: Array,
    /,
    index: Index,
    shape: Shape,
    *,
    order: Order = "C",
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
) -> Tile:
    """Cuts `array` into tiles of `shape`, and reads the one at `index`, which counts tiles.

    Tile axis `k` runs along array axis `order[k]`. Elements past the array's edge are filled as
    `padding_mode` says; `check_bounds=False` promises that there are none. The shape `()` reads one
    element. `latency` (1 to 10) and `allow_tma` are hints.
    """
    source = expect.array(array)
    tiling = expect.tiling(source, expect.shape(shape), order)
    access = expect.access(
        padding_mode=padding_mode,
        check_bounds=check_bounds,
        latency=latency,
        allow_tma=allow_tma,
        memory_order=memory_order,
        memory_scope=memory_scope,
    )
    return Tile(builder().load(source, tiling, expect.tiles(index, "index"), access))


@builtin
def store(
    array: Array,
    /,
    index: Index,
    tile: TileLike,
    *,
    order: Order = "C",
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
) -> None:
    """Writes `tile` where `load` would read it. Elements past the array's edge are dropped."""
    target, value = expect.array(array), expect.tile(tile, "tile")
    tiling = expect.tiling(target, value.shape, order)
    access = expect.access(
        check_bounds=check_bounds,
        latency=latency,
        allow_tma=allow_tma,
        memory_order=memory_order,
        memory_scope=memory_scope,
    )
    builder().store(target, tiling, expect.tiles(index, "index"), value, access)


@builtin
def gather(
    array: Array,
    indices: Index,
    /,
    *,
    mask: TileLike | None = None,
    padding_value: TileLike = 0,
    check_bounds: bool = True,
    latency: int | None = None,
) -> Tile:
    """Reads the elements that `indices` name: one integer tile for each axis, broadcast together.

    An element that is masked out or out of range, as any negative index is, gives `padding_value`.
    """
    elements = expect.elements(array, indices, mask)
    access = expect.access(check_bounds=check_bounds, latency=latency)
    return Tile(builder().gather(elements, expect.tile(padding_value, "padding_value"), access))


@builtin
def scatter(
    array: Array,
    indices: Index,
    value: TileLike,
    /,
    *,
    mask: TileLike | None = None,
    check_bounds: bool = True,
    latency: int | None = None,
) -> None:
    """Writes `value` where `gather` would read. Any one of several writes to an element wins."""
    elements = expect.elements(array, indices, mask)
    access = expect.access(check_bounds=check_bounds, latency=latency)
    builder().scatter(elements, expect.tile(value, "value"), access)


def _axis_indices(indices: object) -> list[_core.AxisIndex]:
    if not isinstance(indices, tuple):
        expect.refuse(indices, "indices", "a tuple of one 1-D tile and Slices")
    return [
        _core.AxisIndex(expect.tile(item.start, "indices"), expect.integer(item.length, "indices"))
        if isinstance(item, Slice)
        else _core.AxisIndex(expect.tile(item, "indices"))
        for item in indices
    ]


@builtin
def load_advanced_indexing(
    array: Array,
    indices: tuple[Tile | Slice, ...],
    /,
    *,
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> Tile:
    """Reads with a 1-D tile of element indices on one axis, and a `Slice` on every other."""
    access = expect.access(padding_mode=padding_mode, latency=latency, allow_tma=allow_tma)
    return Tile(builder().load_advanced(expect.array(array), _axis_indices(indices), access))


@builtin
def store_advanced_indexing(
    array: Array,
    indices: tuple[Tile | Slice, ...],
    tile: Tile,
    /,
    *,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> None:
    """Writes `tile` where `load_advanced_indexing` would read it."""
    access = expect.access(latency=latency, allow_tma=allow_tma)
    builder().store_advanced(
        expect.array(array), _axis_indices(indices), expect.tile(tile, "tile"), access
    )


@builtin
def grid_dependency_control_wait() -> None:
    """In a dependent launch, waits until the previous kernel has ended and its writes are seen."""
    builder().add_nullary("await_previous_grid")


@builtin
def grid_dependency_control_launch_dependents() -> None:
    """Lets a dependent launch start before this kernel ends. It makes no write visible."""
    builder().add_nullary("launch_next_grid")
