"""Tiles and arrays as the front end holds them: the builder's operands, with their methods.

A loose constant is a plain Python number, so that tuples, dataclasses and `static_eval` need no
special case for it.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, cast

from tilewire._core import Operand
from tilewire._dtypes import DType
from tilewire._enums import PaddingMode, RoundingMode
from tilewire._errors import StaticException, TileTypeError
from tilewire._language.tracing import arithmetic_builtin, builder, builtin

Scalar: TypeAlias = "Tile | bool | int | float"
TileLike: TypeAlias = "Tile | bool | int | float"
Shape: TypeAlias = "int | tuple[int, ...]"
Index: TypeAlias = "TileLike | tuple[TileLike, ...]"


class Symbolic:
    """A value that only the running kernel knows, or a constant with a dtype."""

    __slots__ = ("_operand",)

    def __init__(self, operand: Operand) -> None:
        self._operand = operand


def wrap(operand: Operand) -> Tile:
    """The kernel's value for a tile operand. To a kernel, a number has all that a tile has."""
    return cast(Tile, operand.constant) if operand.loose else Tile(operand)


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tile, TileLike], Tile]:
    def method(self: Tile, other: TileLike) -> Tile:
        left, right = (other, self) if reflected else (self, other)
        result: Tile = getattr(arithmetic, name)(left, right)
        return result

    return method


class Tile(Symbolic):
    """An immutable block of elements with one dtype and a constant shape. A scalar has no axes."""

    __slots__ = ()
    __hash__ = object.__hash__
    __array_ufunc__ = None  # A NumPy scalar on the left must leave the operator to the tile.

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._operand.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents, each a constant power of two."""
        return tuple(self._operand.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._operand.rank

    @arithmetic_builtin
    def item(self) -> Tile:
        """The only element, as a scalar."""
        return shapes.reshape(self, ())

    @builtin
    def extract(self, index: Index, shape: Shape) -> Tile:
        """See `ct.extract`."""
        return shapes.extract(self, index, shape)

    @builtin
    def insert(self, index: Index, value: TileLike) -> Tile:
        """See `ct.insert`."""
        return shapes.insert(self, index, value)

    @arithmetic_builtin
    def reshape(self, shape: tuple[int, ...]) -> Tile:
        """See `ct.reshape`."""
        return shapes.reshape(self, shape)

    @builtin
    def permute(self, axes: tuple[int, ...]) -> Tile:
        """See `ct.permute`."""
        return shapes.permute(self, axes)

    @builtin
    def transpose(self, axis0: int | None = None, axis1: int | None = None) -> Tile:
        """See `ct.transpose`."""
        return shapes.transpose(self, axis0, axis1)

    @builtin
    def astype(self, dtype: DType, *, rounding_mode: RoundingMode | None = None) -> Tile:
        """See `ct.astype`."""
        return shapes.astype(self, dtype, rounding_mode=rounding_mode)

    def __getitem__(self, key: Any) -> Tile:
        """Adds an axis for each `None`, as in `tile[:, None]`."""
        return shapes.add_axes(self, key)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __divmod__, __rdivmod__ = _operator("divmod"), _operator("divmod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lshift__ = _operator("bitwise_lshift")
    __rlshift__ = _operator("bitwise_lshift", reflected=True)
    __rshift__ = _operator("bitwise_rshift")
    __rrshift__ = _operator("bitwise_rshift", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]

    def __matmul__(self, other: Tile) -> Tile:
        return reductions.matmul(self, other)

    def __neg__(self) -> Tile:
        return arithmetic.unary_minus(self)

    def __pos__(self) -> Tile:
        return Tile(builder().positive(self._operand))

    def __abs__(self) -> Tile:
        return arithmetic.abs(self)

    def __invert__(self) -> Tile:
        return arithmetic.bitwise_not(self)

    def _concrete(self) -> bool | int | float:
        value = self._operand.constant
        if value is None:
            raise StaticException(f"{self!r} has no value until the kernel runs")
        return value

    def __bool__(self) -> bool:
        return bool(self._concrete())

    def __index__(self) -> int:
        return int(self._concrete())

    def __float__(self) -> float:
        return float(self._concrete())

    def __iter__(self) -> NoReturn:
        raise TypeError("a tile is not iterable")

    def __repr__(self) -> str:
        return f"<tile[{self.dtype}, {self.shape}]>"


class Array(Symbolic):
    """Strided memory outside the kernel, which loads and stores reach."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._operand.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._operand.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        """The extents, as run-time scalars unless the array's annotation makes them static."""
        return tuple(wrap(builder().extent(self._operand, axis)) for axis in range(self.ndim))

    @property
    def strides(self) -> tuple[Any, ...]:
        """The distance between neighbours along each axis, in elements."""
        return tuple(wrap(builder().stride(self._operand, axis)) for axis in range(self.ndim))

    @builtin
    def slice(self, axis: int, start: Scalar, stop: Scalar) -> Array:
        """A view of the elements from `start` up to `stop` along `axis`, with bounds of its own."""
        bounds = expect.tile(start, "start"), expect.tile(stop, "stop")
        return Array(builder().slice(self._operand, expect.integer(axis, "axis"), *bounds))

    @builtin
    def tiled_view(
        self,
        tile_shape: Shape,
        *,
        padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
        traversal_steps: Shape | None = None,
    ) -> views.TiledView:
        """The array as a grid of tiles. Tile `i` starts at element `i * traversal_steps`."""
        return views.make_tiled_view(self, tile_shape, padding_mode, traversal_steps)

    @builtin
    def get_raw_memory(self) -> views.RawMemory:
        """The memory behind the array, addressed by element offset, without strides or bounds."""
        return views.RawMemory(Array(builder().raw_memory(self._operand)))

    def __repr__(self) -> str:
        extents = ["?" if size is None else str(size) for size in self._operand.static_shape]
        return f"<array[{self.dtype}, ({', '.join(extents)})]>"


class ArrayList(Symbolic):
    """A list argument: arrays of one dtype and rank, whose number is known at run time."""

    __slots__ = ()

    def __getitem__(self, index: Scalar) -> Array:
        if not isinstance(index, Tile | int):
            raise TileTypeError(f"A list's index must be an integer, not {describe(index)}")
        return Array(builder().list_item(self._operand, expect.tile(index, "index")))

    def __iter__(self) -> NoReturn:
        raise TypeError("a list's length is not known until the kernel runs")

    def __repr__(self) -> str:
        return f"<{self._operand}>"


@dataclass(frozen=True, eq=False)
class Slice:
    """`length` elements from `start`, as one axis of advanced indexing. `length` is a constant."""

    start: Scalar
    length: int


def operand_of(value: object) -> Operand | None:
    """The builder's operand for a number, a tile, an array or a list of arrays."""
    if isinstance(value, Symbolic):
        return value._operand
    if isinstance(value, int | float):
        return Operand.literal(value)
    return None


def constant_of(value: Any) -> Any:
    """A strict constant as a Python number; anything else as it is."""
    if isinstance(value, Tile) and (constant := value._operand.constant) is not None:
        return constant
    return value


def describe(value: object) -> str:
    """A value's type, as messages show it."""
    if isinstance(value, Symbolic):
        return str(value._operand)
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))}{',' * (len(value) == 1)})"
    if isinstance(value, bool | int | float | str | DType | builtins.slice | None):
        return repr(value)
    if hasattr(value, "__name__"):
        return f"the {type(value).__name__} {value.__name__}"
    return str(value) if hasattr(type(value), "__members__") else f"a {type(value).__name__}"


# The methods above are the functions of these modules, which in turn need the classes.
from tilewire._language import arithmetic, expect, reductions, shapes, views  # noqa: E402
