"""Python's operators, attributes and subscripts, on every kind of value that a kernel can hold."""

from __future__ import annotations

import difflib
import enum
import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tilewire._core import Operand
from tilewire._dtypes import DType
from tilewire._errors import TileTypeError
from tilewire._frontend import elementwise
from tilewire._frontend.dataclass_methods import call_operator, compared_fields, method_of
from tilewire._frontend.host import Range, from_python, to_python
from tilewire._language import arithmetic, reductions
from tilewire._language.structure import Keywords, is_instance_of_dataclass, leaves
from tilewire._language.text import Text, concatenate
from tilewire._language.tracing import builder, current
from tilewire._language.values import (
    Array,
    ArrayList,
    Symbolic,
    Tile,
    constant_of,
    describe,
    wrap,
)
from tilewire._language.views import RawMemory, TiledView

_NUMERIC = (Tile, int, float)

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# Operators have the names of Python's functions for them.
BINARY: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("+", arithmetic.add),
    "sub": ("-", arithmetic.sub),
    "mul": ("*", arithmetic.mul),
    "truediv": ("/", arithmetic.truediv),
    "floordiv": ("//", arithmetic.floordiv),
    "mod": ("%", arithmetic.mod),
    "pow": ("**", arithmetic.pow),
    "lshift": ("<<", arithmetic.bitwise_lshift),
    "rshift": (">>", arithmetic.bitwise_rshift),
    "and_": ("&", arithmetic.bitwise_and),
    "or_": ("|", arithmetic.bitwise_or),
    "xor": ("^", arithmetic.bitwise_xor),
    "matmul": ("@", reductions.matmul),
    "divmod": ("divmod", arithmetic.divmod),
    "eq": ("==", arithmetic.equal),
    "ne": ("!=", arithmetic.not_equal),
    "lt": ("<", arithmetic.less),
    "le": ("<=", arithmetic.less_equal),
    "gt": (">", arithmetic.greater),
    "ge": (">=", arithmetic.greater_equal),
}


def binary(name: str, x: Any, y: Any) -> Any:
    symbol, function = BINARY[name]
    if isinstance(x, _NUMERIC) and isinstance(y, _NUMERIC):
        elementwise.check_builtin(function)
        return function(x, y)
    own = _compare_dataclass(name, x, y) if name in _COMPARISONS else call_operator(name, x, y)
    if own is not NotImplemented:
        return own
    if name == "eq":
        return _plainly_equal(x, y)
    if name == "ne":
        return logical_not(_plainly_equal(x, y))
    if name == "add" and isinstance(x, str | Text) and isinstance(y, str | Text):
        return concatenate([x, y])
    if name == "add" and isinstance(x, tuple) and isinstance(y, tuple):
        return (*x, *y)
    if name in ("lt", "le", "gt", "ge") and isinstance(x, str) and isinstance(y, str):
        return getattr(operator, name)(x, y)
    raise TileTypeError(f"The operator {symbol} does not apply to {describe(x)} and {describe(y)}")


def _compare_dataclass(name: str, x: Any, y: Any) -> Any:
    """NotImplemented, unless `x` is a dataclass with that comparison."""
    negates = name == "ne" and method_of(x, "__ne__") is None
    special = "__eq__" if negates else f"__{name}__"
    if (fields := compared_fields(x, special)) is not None:
        # As in cuTile, even `!=` is false for another class.
        return type(x) is type(y) and _compare_fields(name, fields, x, y)
    method = method_of(x, special)
    result = NotImplemented if method is None else current.get().call(method, y)
    return logical_not(result) if negates and result is not NotImplemented else result


def _compare_fields(name: str, fields: list[str], x: Any, y: Any) -> bool | Tile:
    """The first pair that differs decides."""
    result: bool | Tile = name in ("eq", "le", "ge")
    undecided = []
    for field in fields:
        pair = getattr(x, field), getattr(y, field)
        if (same := _equal(*pair)) is True:
            continue
        verdict = name == "ne" if name in ("eq", "ne") else truth(binary(name, *pair))
        if same is False:
            result = verdict
            break
        undecided.append((same, verdict))
    for same, verdict in reversed(undecided):
        result = result if result is verdict else arithmetic.where(same, result, verdict)
    return result


def unary(name: str, x: Any) -> Any:
    if not isinstance(x, _NUMERIC):
        raise TileTypeError(f"Expected a tile or a scalar as the operand, but got {describe(x)}")
    if isinstance(x, bool) and name in ("inv", "invert"):
        raise TileTypeError("~ of a Python bool is an integer, not its opposite; use `not`")
    if name == "pos":
        return wrap(builder().positive(_operand(x)))
    return arithmetic.unary_minus(x) if name == "neg" else arithmetic.bitwise_not(x)


def _operand(x: Tile | float) -> Operand:
    return x._operand if isinstance(x, Tile) else Operand.literal(x)


def truth(x: Any) -> bool | Tile:
    """A condition, as a Python bool if it is known now."""
    if x is True or x is False:
        return x
    if isinstance(x, _NUMERIC):
        return wrap(builder().truth(_operand(x)))
    constant = to_python(x)
    if isinstance(x, Range) or any(isinstance(leaf, Symbolic) for leaf in leaves(constant)):
        raise TileTypeError(f"A condition must be a scalar or a constant, but got {describe(x)}")
    return bool(constant)


def logical_not(x: Any) -> bool | Tile:
    condition = truth(x)
    return not condition if isinstance(condition, bool) else ~condition


def _any(conditions: Any, *, wanted: bool) -> bool | Tile:
    """Whether some condition is `wanted`. Stops at the first that is known to be."""
    undecided = []
    for condition in map(truth, conditions):
        if condition is wanted:
            return True
        if isinstance(condition, Tile):
            undecided.append(condition if wanted else ~condition)
    return functools.reduce(arithmetic.bitwise_or, undecided) if undecided else False


def _equal(x: Any, y: Any) -> bool | Tile:
    """Equality of anything but whole tiles."""
    own = _compare_dataclass("eq", x, y)
    return truth(_plainly_equal(x, y) if own is NotImplemented else own)


def _plainly_equal(x: Any, y: Any) -> bool | Tile:
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and logical_not(_any(map(_equal, x, y), wanted=False))
    for value in (x, y):
        scalar = isinstance(value, Tile) and value.ndim == 0
        if not scalar and (
            isinstance(value, Symbolic | Keywords) or is_instance_of_dataclass(value)
        ):
            raise TileTypeError(
                f"Cannot compare {describe(x)} with {describe(y)}: only scalars, constants, tuples "
                "of them and, on the left, a dataclass with __eq__ give one answer"
            )
    if isinstance(x, _NUMERIC) and isinstance(y, _NUMERIC):
        return arithmetic.equal(x, y)
    return not isinstance(x, Tile) and not isinstance(y, Tile) and bool(x == y)


def is_(x: Any, y: Any) -> bool:
    if x is not None and y is not None:
        raise TileTypeError("`is` can only compare with None; use ==")
    return x is y


def contains(container: Any, item: Any) -> bool | Tile:
    if isinstance(container, Keywords | str) and isinstance(item, str):
        return item in container
    if not isinstance(container, tuple):
        raise TileTypeError(f"Cannot look for {describe(item)} in {describe(container)}")
    return _any((_equal(item, element) for element in container), wanted=True)


def get_item(container: Any, key: Any) -> Any:
    if isinstance(container, tuple):
        return _tuple_item(container, key)
    if isinstance(container, int | float):
        container = Tile(Operand.literal(container))
    if isinstance(container, Tile | ArrayList):
        return container[key]
    if isinstance(container, Keywords):
        if not isinstance(key, str) or key not in container:
            raise TileTypeError(f"{describe(key)} is not among the keywords {tuple(container)}")
        return container[key]
    if method := method_of(container, "__getitem__"):
        return current.get().call(method, key)
    advice = "; read it with load() or gather()" if isinstance(container, Array) else ""
    raise TileTypeError(f"Cannot subscript {describe(container)}{advice}")


def _tuple_item(items: tuple[Any, ...], key: Any) -> Any:
    if isinstance(key, slice):
        bounds = [constant_of(bound) for bound in (key.start, key.stop, key.step)]
        if all(isinstance(bound, int | None) for bound in bounds) and bounds[2] != 0:
            return items[slice(*bounds)]
    elif isinstance(index := constant_of(key), int):
        if not -len(items) <= index < len(items):
            raise TileTypeError(f"The index {index} is out of range for a tuple of {len(items)}")
        return items[index]
    raise TileTypeError(f"A tuple's index must be a constant integer or slice, not {describe(key)}")


def set_item(container: Any, key: Any, value: Any) -> None:
    if method := method_of(container, "__setitem__"):
        current.get().call(method, key, value)
        return
    advice = {Array: "write it with store() or scatter()", Tile: "insert() makes a changed copy"}
    remedy = advice.get(type(container), "it is immutable")
    raise TileTypeError(f"Cannot assign into {describe(container)}; {remedy}")


def get_attribute(owner: Any, name: str) -> Any:
    if type(owner) in (bool, int, float):
        owner = Tile(Operand.literal(owner))
    if isinstance(owner, Symbolic | TiledView | RawMemory):
        if not name.startswith("_") and hasattr(type(owner), name):
            return getattr(owner, name)
    elif isinstance(owner, Keywords):
        if name == "get":
            return MethodType(get_keyword, owner)
    elif isinstance(owner, str | Text) and not isinstance(owner, enum.Enum):
        if name == "join":
            return MethodType(str.join, owner)
    elif isinstance(owner, ModuleType | type | enum.Enum | DType | slice):
        if hasattr(owner, name):
            return from_python(getattr(owner, name))
    elif is_instance_of_dataclass(owner) or hasattr(owner, "_fields"):
        found = inspect.getattr_static(type(owner), name, None)
        if isinstance(found, property):
            return current.get().call(found.fget, owner)
        if isinstance(found, FunctionType):
            return MethodType(found, owner)
        if name in getattr(owner, "__dataclass_fields__", ()) or found is not None:
            return from_python(getattr(owner, name))
    public = [other for other in dir(owner) if not other.startswith("_") and other != name]
    close = difflib.get_close_matches(name, public, n=1)
    advice = f"; did you mean {close[0]}?" if close else ""
    raise TileTypeError(f"There is no attribute {name} on {describe(owner)}{advice}")


def get_keyword(keywords: Keywords, key: Any, default: Any = None) -> Any:
    return get_item(keywords, key) if contains(keywords, key) is True else default
