"""What Python's own functions and classes mean in a kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from tilewire._dtypes import DType, float4_e2m1fn
from tilewire._errors import TileTypeError, TileValueError
from tilewire._frontend import operators
from tilewire._frontend.dataclass_methods import method_of
from tilewire._frontend.host import Range, check_dataclass, from_python, to_python
from tilewire._language import arithmetic, output, static, text
from tilewire._language.structure import Keywords, instantiate, is_instance_of_dataclass, leaves
from tilewire._language.tracing import bind, builder, current
from tilewire._language.values import ArrayList, Symbolic, Tile, constant_of, describe, operand_of


def _len(value: Any, /) -> Any:
    if isinstance(value, ArrayList):
        return Tile(builder().list_length(value._operand))
    if method := method_of(value, "__len__"):
        length = current.get().call(method)
        operand = operand_of(length) if isinstance(length, Tile | int) else None
        if operand is None or operand.rank != 0 or "int" not in operand.dtype.name:
            raise TileTypeError(f"__len__ must return an integer scalar, not {describe(length)}")
        return length
    if not isinstance(value, tuple | Keywords | str):
        raise TileTypeError(
            f"len() needs a tuple, a list or a dataclass with __len__, but got {describe(value)}"
        )
    return len(value)


def _bool(value: Any = False, /) -> bool | Tile:
    if isinstance(value, Tile) and value.ndim != 0:
        raise TileTypeError(f"bool() needs a scalar, but got {describe(value)}; use astype()")
    return operators.truth(value)


def _join(separator: Any, items: Any, /) -> str | text.Text:
    if not isinstance(items, tuple) or not all(
        isinstance(item, str | text.Text) for item in (separator, *items)
    ):
        raise TileTypeError(
            f"join() needs a string and a tuple of strings, but got {describe(separator)} and "
            f"{describe(items)}"
        )
    return text.concatenate(items, separator)


def _range(first: Any, stop: Any = ..., step: Any = 1, /) -> Range:
    bounds = (0, first, step) if stop is ... else (first, stop, step)
    operands = [operand for bound in bounds if (operand := operand_of(bound)) is not None]
    if len(operands) != len(bounds):
        raise TileTypeError(f"range() needs integer scalars, but got {describe(bounds)}")
    return Range(*map(Tile, builder().range_bounds(*operands)))


def _slice(first: Any, stop: Any = ..., step: Any = None, /) -> slice:
    return slice(first) if stop is ... else slice(first, stop, step)


def _tuple(items: Any = (), /) -> tuple[Any, ...]:
    if not isinstance(items, tuple):
        raise TileTypeError(f"tuple() needs a tuple or a comprehension, but got {describe(items)}")
    return tuple(items)


def _getattr(owner: Any, name: Any, /) -> Any:
    if not isinstance(name, str):
        raise TileTypeError(f"getattr() needs a constant string, but got {describe(name)}")
    return operators.get_attribute(owner, name)


def _str(value: Any = "", /) -> Any:
    constant = constant_of(value)
    return str(constant) if isinstance(constant, int | float) else text.to_str(value)


def _convert_constant(kind: type, value: Any = 0, /) -> Any:
    constant = constant_of(value)
    if not isinstance(constant, int | float | str):
        raise TileTypeError(
            f"{kind.__name__}() needs a constant, but got {describe(value)}; "
            "convert a run-time value with astype()"
        )
    try:
        return from_python(kind(constant))
    except (ValueError, OverflowError) as error:
        raise TileValueError(f"{kind.__name__}({constant!r}) failed: {error}") from None


def _replace(instance: Any, /, **changes: Any) -> Any:
    if not is_instance_of_dataclass(instance):
        raise TileTypeError(f"replace() needs a dataclass, but got {describe(instance)}")
    fields = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return make_dataclass(type(instance), (), fields | changes)


def make_scalar(dtype: DType, value: Any = 0, /) -> Tile:
    """`ct.float32(value)`."""
    if isinstance(value, str) and "float" in dtype.name:
        with contextlib.suppress(ValueError):
            value = float(value)  # As in `ct.float32("-inf")`.
    operand = operand_of(value)
    if dtype is float4_e2m1fn:
        raise TileTypeError(f"{dtype} is narrower than a byte and has no scalars; use ct.full")
    if operand is None or not isinstance(value, Tile | int | float) or operand.rank != 0:
        raise TileTypeError(f"{dtype}() needs a scalar, but got {describe(value)}; use astype()")
    return Tile(builder().astype(operand, dtype))


def make_member(cls: type[enum.Enum], value: Any, /) -> enum.Enum:
    constant = to_python(value)
    if any(isinstance(leaf, Symbolic) for leaf in leaves(constant)):
        raise TileTypeError(f"{cls.__name__}() needs a constant, but got {describe(value)}")
    try:
        return cls(constant)
    except ValueError:
        raise TileValueError(f"{cls.__name__} has no member with the value {constant!r}") from None


def make_dataclass(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    check_dataclass(cls)
    initialise = vars(cls).get("__init__")
    if initialise is None or not text.is_generated(initialise):
        raise TileTypeError(
            f"A kernel can make a {cls.__name__} only with dataclass's own __init__"
        )
    given = bind(cls.__name__, _signature(initialise), (None, *args), kwargs)
    fields = dataclasses.fields(cls)
    instance = instantiate(
        cls, [given[f.name] if f.name in given else from_python(f.default) for f in fields]
    )
    if check := method_of(instance, "__post_init__"):
        current.get().call(check)
    return instance


_signature = functools.lru_cache(maxsize=256)(inspect.signature)

MEANINGS: dict[object, Callable[..., Any]] = {
    abs: arithmetic.abs,
    min: arithmetic.minimum,
    max: arithmetic.maximum,
    pow: functools.partial(operators.binary, "pow"),
    divmod: functools.partial(operators.binary, "divmod"),
    bool: _bool,
    print: output.print,
    len: _len,
    range: _range,
    slice: _slice,
    tuple: _tuple,
    getattr: _getattr,
    str: _str,
    str.join: _join,
    repr: text.to_repr,
    arithmetic.cdiv: arithmetic.ceiling_division,
    dataclasses.replace: _replace,
    static.static_iter: lambda *_: static.refuse_indirect_call("static_iter"),
    static.static_exception: lambda *_: static.refuse_indirect_call("static_exception"),
    operator.abs: arithmetic.abs,
    operator.not_: operators.logical_not,
    operator.truth: operators.truth,
    operator.is_: operators.is_,
    operator.is_not: lambda x, y: not operators.is_(x, y),
    operator.contains: operators.contains,
    operator.getitem: operators.get_item,
    operator.setitem: operators.set_item,
    operators.get_keyword: operators.get_keyword,
    **{kind: functools.partial(_convert_constant, kind) for kind in (int, float)},
    **{
        getattr(operator, name): functools.partial(operators.binary, name)
        for name in operators.BINARY.keys() - {"divmod"}
    },
    **{
        getattr(operator, name): functools.partial(operators.unary, name)
        for name in ("neg", "pos", "invert", "inv")
    },
}


def call_meaning(
    name: str, meaning: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    try:
        return meaning(*args, **kwargs)
    except TypeError:
        bind(name, inspect.signature(meaning), args, kwargs)
        raise
