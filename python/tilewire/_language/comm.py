"""One-sided communication from inside a kernel. Every call is made by the block as a whole."""

from __future__ import annotations

from typing import Any

from tilewire._core import FlagTest, Operand
from tilewire._errors import TileTypeError
from tilewire._language import expect, memory
from tilewire._language.teams import WORLD, TeamOrWorld, team_operand
from tilewire._language.tracing import builder, builtin
from tilewire._language.values import Array, Index, Scalar, Shape, Tile, TileLike


@builtin
def my_pe(*, team: TeamOrWorld = WORLD) -> Tile:
    """The number of the PE that runs this block, as an int32 scalar."""
    return Tile(builder().my_pe(team_operand(team)))


@builtin
def n_pes(*, team: TeamOrWorld = WORLD) -> int:
    """The number of PEs, as a compile-time constant."""
    return builder().n_pes(team_operand(team))


@builtin
def peer(array: Array, pe: Scalar, *, team: TeamOrWorld = WORLD) -> Array:
    """That PE's copy of a symmetric array. Every kind of access works on it."""
    return Array(builder().peer(expect.array(array), expect.tile(pe, "pe"), team_operand(team)))


@builtin
def multicast(array: Array, *, team: TeamOrWorld = WORLD) -> Array:
    """All the copies of a symmetric array: a write reaches every PE, and a load sums them."""
    return Array(builder().multicast(expect.array(array), team_operand(team)))


@builtin
def get(
    array: Array,
    index: Index,
    shape: Shape,
    pe: Scalar,
    *,
    team: TeamOrWorld = WORLD,
    **options: Any,
) -> Tile:
    """`ct.load`, with its options, from that PE's copy of `array`."""
    return memory.load(peer(array, pe, team=team), index, shape, **options)


@builtin
def put(
    array: Array,
    index: Index,
    tile: TileLike,
    pe: Scalar,
    *,
    op: str = "set",
    signal: tuple[Array, Index] | None = None,
    team: TeamOrWorld = WORLD,
    **options: Any,
) -> None:
    """`ct.store`, with its options, to that PE's copy of `array`.

    `op="add"` adds the tile atomically instead. `signal=(flags, index)` then adds 1 to that PE's
    flag, once the tile has landed.
    """
    remote = peer(array, pe, team=team)
    if expect.one_of(op, "op", ("set", "add")) == "set":
        memory.store(remote, index, tile, **options)
    else:
        value = expect.tile(tile, "tile")
        tiling = expect.tiling(remote._operand, value.shape, options.pop("order", "C"))
        if options:
            raise TileTypeError(f'put(op="add") does not take {", ".join(options)}')
        builder().atomic_store("add", remote._operand, tiling, expect.tiles(index, "index"), value)
    signal_if_given(signal, pe, team)


@builtin
def copy(dst: Array, dst_index: Index, src: Array, src_index: Index, shape: Shape) -> None:
    """Copies a tile from array to array. Either may be a peer's copy.

    What lies past the edge of `src` counts as zero.
    """
    target, source = expect.array(dst, "dst"), expect.array(src, "src")
    at, source_at = expect.tiles(dst_index, "dst_index"), expect.tiles(src_index, "src_index")
    builder().copy(target, at, source, source_at, expect.shape(shape))


@builtin
def signal(
    flags: Array,
    index: Index,
    pe: Scalar | None = None,
    value: Scalar = 1,
    op: str = "add",
    *,
    team: TeamOrWorld = WORLD,
) -> None:
    """Adds `value` to one of that PE's flags, or with `op="set"` sets it.

    A block that sees the new value also sees all that this block did before. If `flags` is a
    `multicast` view, leave `pe` out: every PE is signalled.
    """
    how = expect.one_of(op, "op", ("add", "set"))
    target = expect.array(flags, "flags")
    if pe is not None or not target.is_multicast:
        target = builder().peer(target, expect.tile(pe, "pe"), team_operand(team))
    builder().signal(how, target, expect.tiles(index, "index"), expect.tile(value, "value"))


def signal_if_given(flag: tuple[Array, Index] | None, pe: Scalar, team: TeamOrWorld) -> None:
    """For the `signal=` of a put."""
    if flag is None:
        return
    if not isinstance(flag, tuple) or len(flag) != 2 or not isinstance(flag[0], Array):
        expect.refuse(flag, "signal", "the pair (flags, index)")
    signal(*flag, pe, team=team)


def comparison(cmp: object) -> str:
    return expect.one_of(cmp, "cmp", ("eq", "ne", "gt", "ge", "lt", "le"))


def _condition(
    flags: Array, index: Index, value: Scalar, cmp: str
) -> tuple[FlagTest, Operand, list[Operand], Operand]:
    flag = expect.array(flags, "flags"), expect.tiles(index, "index")
    return FlagTest(comparison(cmp), "wrapping"), *flag, expect.tile(value, "value")


@builtin
def wait(flags: Array, index: Index, value: Scalar, cmp: str = "ge") -> Tile:
    """Waits until one of this PE's flags compares with `value` as `cmp` says, and gives the flag.

    Flags are ordered by their wrapping difference, so a counter may overflow.
    """
    return Tile(builder().wait(*_condition(flags, index, value, cmp)))


@builtin
def test(flags: Array, index: Index, value: Scalar, cmp: str = "ge") -> Tile:
    """Whether `wait` would return at once. If so, this acquires as `wait` does."""
    return Tile(builder().test(*_condition(flags, index, value, cmp)))


test.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it where it is imported


@builtin
def wait_any(flags: Array, value: Scalar, cmp: str = "ge") -> Tile:
    """Waits until one of the 1-D `flags` passes, and gives its index."""
    arguments = expect.array(flags, "flags"), expect.tile(value, "value")
    return Tile(builder().wait_any(FlagTest(comparison(cmp), "wrapping"), *arguments))


@builtin
def epoch(flags: Array) -> Tile:
    """1 in the first launch that asks this of `flags`, 2 in the next: flags need no reset."""
    return Tile(builder().epoch(expect.array(flags, "flags")))


@builtin
def fence() -> None:
    """This block's earlier writes to a PE land before its later ones to that PE."""
    builder().add_nullary("fence")


@builtin
def quiet() -> None:
    """Returns once this block's earlier writes are complete at every PE."""
    builder().add_nullary("quiet")


@builtin
def flush() -> None:
    """Returns once the sources of this block's earlier copies may be overwritten."""
    builder().add_nullary("flush")
