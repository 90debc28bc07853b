"""Foreign pointers: an array's address alone, which only a foreign call or a new array can use."""

from __future__ import annotations

from dataclasses import dataclass

from tilewire._dtypes import DType, as_dtype
from tilewire._errors import TileTypeError
from tilewire._language import expect
from tilewire._language.tracing import BUILTINS, builder, current, inlined
from tilewire._language.values import Array, Symbolic, TileLike


@dataclass(frozen=True)
class ForeignPointerDType:
    pointee: DType

    @property
    def bitwidth(self) -> int:
        return 64

    @property
    def name(self) -> str:
        return f"foreign_pointer[{self.pointee}]"

    def __repr__(self) -> str:
        return self.name


def foreign_pointer_dtype(pointee_dtype: DType) -> ForeignPointerDType:
    """The dtype of `foreign_pointer` for an array of that dtype. The host may call it too."""
    if (pointee := as_dtype(pointee_dtype)) is None:
        error = TypeError if current.get(None) is None else TileTypeError
        raise error(f"A foreign pointer points to an array's dtype, not to {pointee_dtype!r}")
    return ForeignPointerDType(pointee)


BUILTINS.add(foreign_pointer_dtype)


class ForeignPointer(Symbolic):
    """Its operand is the array's raw memory, so the compiler still knows where it points."""

    __slots__ = ()
    shape = ()
    ndim = 0

    @property
    def dtype(self) -> ForeignPointerDType:
        return ForeignPointerDType(self._operand.dtype)

    def __repr__(self) -> str:
        return self.dtype.name


def array_from(pointer: object, shape: object, strides: object) -> Array:
    if not isinstance(pointer, ForeignPointer):
        expect.refuse(pointer, "pointer", "a foreign pointer")
    for name, numbers in ("shape", shape), ("strides", strides):
        if not isinstance(numbers, tuple):
            expect.refuse(numbers, name, "a tuple of integer scalars")
    layout = expect.tiles(shape, "shape"), expect.tiles(strides, "strides")
    return Array(builder().strided_view(pointer._operand, *layout, False))


@inlined
def choose(cond: TileLike, x: ForeignPointer, y: ForeignPointer) -> ForeignPointer:
    return x if cond else y
