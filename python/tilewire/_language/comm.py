"""Communication from inside a kernel. Every call is made by the block as a whole."""

from __future__ import annotations

from typing import Any

from tilewire._errors import CommError, TileTypeError
from tilewire._language import expect, memory
from tilewire._language.tracing import builder, builtin, current
from tilewire._language.values import Array, Index, Scalar, Shape, Tile, TileLike

__all__ = ["all_reduce", "epoch", "get", "my_pe", "n_pes", "peer", "put", "signal", "wait"]

_REDUCTIONS = {
    "sum": "add",
    "prod": "mul",
    "min": "min",
    "max": "max",
    "and": "and",
    "or": "or",
    "xor": "xor",
}


@builtin
def my_pe() -> Tile:
    """The number of the PE that runs this block, as an int32 scalar."""
    return Tile(builder().my_pe())


@builtin
def n_pes() -> int:
    """The number of PEs, as a compile-time constant."""
    count = current.get().n_pes
    if count == 0:
        raise CommError("n_pes() needs a world: launch this kernel inside ct.comm.run")
    return count


@builtin
def peer(array: Array, pe: Scalar) -> Array:
    """That PE's copy of a symmetric array. Every kind of access works on it."""
    return Array(builder().peer(expect.array(array), expect.tile(pe, "pe")))


@builtin
def get(array: Array, index: Index, shape: Shape, pe: Scalar, **options: Any) -> Tile:
    """`ct.load`, with its options, from that PE's copy of `array`."""
    return memory.load(peer(array, pe), index, shape, **options)


@builtin
def put(
    array: Array,
    index: Index,
    tile: TileLike,
    pe: Scalar,
    *,
    op: str = "set",
    signal: tuple[Array, Index] | None = None,
    **options: Any,
) -> None:
    """`ct.store`, with its options, to that PE's copy of `array`.

    `op="add"` adds the tile atomically instead. `signal=(flags, index)` then adds 1 to that PE's
    flag, once the tile has landed.
    """
    remote = peer(array, pe)
    if expect.one_of(op, "op", ("set", "add")) == "set":
        memory.store(remote, index, tile, **options)
    else:
        value = expect.tile(tile, "tile")
        tiling = expect.tiling(remote._operand, value.shape, options.pop("order", "C"))
        if options:
            raise TileTypeError(f'put(op="add") does not take {", ".join(options)}')
        builder().atomic_store("add", remote._operand, tiling, expect.tiles(index, "index"), value)
    if signal is not None:
        if not isinstance(signal, tuple) or len(signal) != 2 or not isinstance(signal[0], Array):
            expect.refuse(signal, "signal", "the pair (flags, index)")
        _signal(*signal, pe)


@builtin
def signal(flags: Array, index: Index, pe: Scalar, value: Scalar = 1, op: str = "add") -> None:
    """Adds `value` to one of that PE's flags, or with `op="set"` sets it.

    A block that sees the new value also sees all that this block did before.
    """
    how = expect.one_of(op, "op", ("add", "set"))
    remote = builder().peer(expect.array(flags, "flags"), expect.tile(pe, "pe"))
    builder().signal(how, remote, expect.tiles(index, "index"), expect.tile(value, "value"))


_signal = signal


@builtin
def wait(flags: Array, index: Index, value: Scalar, cmp: str = "ge") -> Tile:
    """Waits until one of this PE's flags compares with `value` as `cmp` says, and gives the flag.

    Flags are ordered by their wrapping difference, so a counter may overflow.
    """
    how = expect.one_of(cmp, "cmp", ("eq", "ne", "gt", "ge", "lt", "le"))
    flag = expect.array(flags, "flags"), expect.tiles(index, "index")
    return Tile(builder().wait(how, *flag, expect.tile(value, "value")))


@builtin
def epoch(flags: Array) -> Tile:
    """1 in the first launch that asks this of `flags`, 2 in the next: flags need no reset."""
    return Tile(builder().epoch(expect.array(flags, "flags")))


@builtin
def all_reduce(tile: TileLike, op: str = "sum") -> Tile:
    """Combines the tiles of the blocks with this block's id on every PE. All get the same bits."""
    how = _REDUCTIONS[expect.one_of(op, "op", tuple(_REDUCTIONS))]
    return Tile(builder().all_reduce(how, expect.tile(tile, "tile")))


@builtin
def nvshmemx_putmem_block(array: Array, tile: TileLike, index: Index, pe: Scalar) -> None:
    """NVSHMEM's spelling of `ct.comm.put`."""
    put(array, index, tile, pe)


@builtin
def nvshmemx_getmem_block(array: Array, index: Index, shape: Shape, pe: Scalar) -> Tile:
    """NVSHMEM's spelling of `ct.comm.get`."""
    return get(array, index, shape, pe)


@builtin
def nvshmem_my_pe() -> Tile:
    """NVSHMEM's spelling of `ct.comm.my_pe`."""
    return my_pe()


@builtin
def nvshmem_n_pes() -> int:
    """NVSHMEM's spelling of `ct.comm.n_pes`."""
    return n_pes()
