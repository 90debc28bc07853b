"""NVSHMEM's spellings of the calls of `ct.comm`."""

from __future__ import annotations

from tilewire._language import comm
from tilewire._language.tracing import builtin
from tilewire._language.values import Array, Index, Scalar, Shape, Tile, TileLike


@builtin
def nvshmemx_putmem_block(array: Array, tile: TileLike, index: Index, pe: Scalar) -> None:
    """`ct.comm.put`."""
    comm.put(array, index, tile, pe)


@builtin
def nvshmemx_getmem_block(array: Array, index: Index, shape: Shape, pe: Scalar) -> Tile:
    """`ct.comm.get`."""
    return comm.get(array, index, shape, pe)


@builtin
def nvshmemx_putmem_signal_block(
    array: Array,
    tile: TileLike,
    index: Index,
    flags: Array,
    flag_index: Index,
    value: Scalar,
    op: str,
    pe: Scalar,
) -> None:
    """`ct.comm.put`, then `ct.comm.signal`. `op` is "add" or "set"."""
    comm.put(array, index, tile, pe)
    comm.signal(flags, flag_index, pe, value, op)


@builtin
def nvshmemx_signal_op(flags: Array, index: Index, value: Scalar, op: str, pe: Scalar) -> None:
    """`ct.comm.signal`. Unlike NVSHMEM's, it needs no fence before it."""
    comm.signal(flags, index, pe, value, op)


@builtin
def nvshmem_signal_wait_until(flags: Array, index: Index, cmp: str, value: Scalar) -> Tile:
    """`ct.comm.wait`. Unlike NVSHMEM's, it acquires."""
    return comm.wait(flags, index, value, cmp)


@builtin
def nvshmem_my_pe() -> Tile:
    """`ct.comm.my_pe`."""
    return comm.my_pe()


@builtin
def nvshmem_n_pes() -> int:
    """`ct.comm.n_pes`."""
    return comm.n_pes()


@builtin
def nvshmem_fence() -> None:
    """`ct.comm.fence`."""
    comm.fence()


@builtin
def nvshmem_quiet() -> None:
    """`ct.comm.quiet`."""
    comm.quiet()


@builtin
def nvshmemx_flush() -> None:
    """`ct.comm.flush`."""
    comm.flush()
