"""cuTile's multicast stores, which write every rank's copy of an array."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewire import _core
from tilewire._dtypes import DType, float32, float64, int32, int64, uint32, uint64
from tilewire._enums import MemoryOrder, MemoryScope
from tilewire._errors import TileTypeError
from tilewire._language import atomics, expect, memory, shapes
from tilewire._language.tracing import ArgumentError, builder, builtin
from tilewire._language.values import Array, Index, Tile, TileLike

_INTEGERS = int32, uint32, int64, uint64
_NUMBERS = *_INTEGERS, float32, float64
_DIGIT = 1 << 31
_ORDERS = MemoryOrder.RELAXED, MemoryOrder.RELEASE


@dataclass(frozen=True, eq=False)
class MulticastArray:
    """A kernel's argument that stands for every rank's copy of a tensor. It takes only stores."""

    _copies: tuple[Any, ...]
    # Behind an NVSwitch, only this rank's copy is given, with the bytes from it to the multicast
    # address. Those come as two digits, since a number that no annotation widens is an int32.
    _to_multicast: tuple[Any, ...] = ()

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return self._copies[0].dtype

    @property
    def ndim(self) -> Any:
        """The number of axes."""
        return self._copies[0].ndim

    @property
    def shape(self) -> Any:
        """The extents."""
        return self._copies[0].shape

    @property
    def strides(self) -> Any:
        """The distance between neighbours along each axis, in elements."""
        return self._copies[0].strides


def with_multicast_address(own_copy: Any, bytes_away: int) -> MulticastArray:
    return MulticastArray((own_copy,), divmod(bytes_away, _DIGIT))


def multicast_array_from_torch_symmetric_memory(tensor: Any, group: str) -> MulticastArray:
    """For the host: all copies of a tensor from torch's `symm_mem.empty`, in the group so named."""
    import torch
    from torch.distributed import _symmetric_memory

    if not isinstance(tensor, torch.Tensor) or not isinstance(group, str):
        raise TypeError(
            "Expected a torch tensor and the name of a process group, but got "
            f"{type(tensor).__name__} and {type(group).__name__}"
        )
    handle = _symmetric_memory.rendezvous(tensor, group)
    if handle is None:
        raise ValueError("The tensor is not from torch.distributed._symmetric_memory.empty")
    own = _core.read_array(tensor)
    assert own is not None
    addresses = list(handle.buffer_ptrs)
    # Of a tensor inside a shared segment, only some releases add the offset to `multicast_ptr`.
    if handle.multicast_ptr and not getattr(handle, "offset", 0):
        return with_multicast_address(tensor, handle.multicast_ptr - addresses[handle.rank])
    offset = own._address - addresses[handle.rank]
    # Each rank starts with its neighbour, so that they do not all crowd one link.
    peers = addresses[handle.rank + 1 :] + addresses[: handle.rank]
    layout = own.dtype, own.shape, own.strides, own._gpu, False
    copies = (_core.Array(address + offset, *layout) for address in peers)
    return MulticastArray((*copies, tensor))


def _copies_of(array: object, dtypes: tuple[DType, ...]) -> tuple[Array, ...]:
    if isinstance(array, MulticastArray):
        copies = array._copies
        if array._to_multicast:
            high, low = (shapes.astype(digit, int64) for digit in array._to_multicast)
            copies = (
                Array(builder().multimem(copies[0]._operand, (high * _DIGIT + low)._operand)),
            )
    elif isinstance(array, Array) and array._operand.is_multicast:
        copies = (array,)
    else:
        expect.refuse(array, "array", "a MulticastArray, or a view from ct.comm.multicast")
    if copies[0].dtype not in dtypes:
        names = ", ".join(map(str, dtypes))
        raise ArgumentError("array", f"Its dtype is {copies[0].dtype}, not one of {names}")
    return copies


def _order(memory_order: object) -> MemoryOrder:
    order = expect.member(memory_order, "memory_order", MemoryOrder)
    if order not in _ORDERS:
        expect.refuse(memory_order, "memory_order", "RELAXED or RELEASE")
    return order


@builtin
def multicast_store(
    array: MulticastArray | Array,
    index: Index,
    tile: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.RELAXED,
) -> None:
    """`ct.store` to every copy, at system scope."""
    for copy in _copies_of(array, _NUMBERS):
        memory.store(
            copy,
            index,
            tile,
            check_bounds=check_bounds,
            memory_order=_order(memory_order),
            memory_scope=MemoryScope.SYS,
        )


def _elements_of_tile(array: Array, index: object, tile: object) -> tuple[Tile, ...]:
    shape = tile.shape if isinstance(tile, Tile) and tile.ndim else (1,) * array.ndim
    starts = expect.tiles(index, "index")
    if not len(shape) == len(starts) == array.ndim:
        raise TileTypeError(
            f"The array has {array.ndim} axes, the index {len(starts)} and the tile {len(shape)}"
        )
    return tuple(
        (shapes.astype(Tile(start), int64) * extent + shapes.arange(extent, dtype=int32)).reshape(
            tuple(extent if other == axis else 1 for other in range(array.ndim))
        )
        for axis, (start, extent) in enumerate(zip(starts, shape, strict=True))
    )


def _atomic_store(how: str, dtypes: tuple[DType, ...]) -> Callable[..., None]:
    def store(
        array: MulticastArray | Array,
        index: Index,
        tile: TileLike,
        /,
        *,
        check_bounds: bool = True,
        memory_order: MemoryOrder = MemoryOrder.RELAXED,
    ) -> None:
        copies, order = _copies_of(array, dtypes), _order(memory_order)
        elements = _elements_of_tile(copies[0], index, tile)
        for copy in copies:
            atomics.update_elements(how, copy, elements, tile, check_bounds, order, MemoryScope.SYS)

    store.__name__ = store.__qualname__ = f"multicast_atomic_store_{how}"
    store.__doc__ = f"`ct.atomic_{how}` on the tile at `index` of every copy, at system scope."
    return builtin(store)


multicast_atomic_store_add = _atomic_store("add", _NUMBERS)
multicast_atomic_store_max = _atomic_store("max", _INTEGERS)
multicast_atomic_store_min = _atomic_store("min", _INTEGERS)
multicast_atomic_store_and = _atomic_store("and", _INTEGERS)
multicast_atomic_store_or = _atomic_store("or", _INTEGERS)
multicast_atomic_store_xor = _atomic_store("xor", _INTEGERS)
