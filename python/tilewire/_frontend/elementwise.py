"""Calls a function that must give the same result however its data is cut into tiles."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from tilewire._errors import TileTypeError
from tilewire._language import arithmetic, comm, output, shapes, static
from tilewire._language.tracing import builtin, current
from tilewire._language.values import Tile

# The language's functions that neither mix the elements of a tile nor tell where one lies.
_MODULES = {module.__name__ for module in (arithmetic, output, static)}
_OTHERS = {
    function.__name__
    for function in (
        *(shapes.astype, shapes.bitcast, shapes.astile, shapes.full, shapes.ones, shapes.zeros),
        *(shapes.broadcast_to, shapes.expand_dims, shapes.reshape, Tile.item),
        *(comm.my_pe, comm.n_pes),
    )
}

_rule: ContextVar[str | None] = ContextVar("tilewire_elementwise", default=None)


@builtin
def call_elementwise(rule: str, function: Any, *args: Any) -> Any:
    """`function(*args)`. What is not elementwise in it is refused, with `rule` as the reason."""
    token = _rule.set(rule)
    try:
        return current.get().call(function, *args)
    finally:
        _rule.reset(token)


def check_builtin(function: Any) -> None:
    """For each call of one of the language's functions, or of a tile's methods."""
    rule = _rule.get()
    if rule and function.__module__ not in _MODULES and function.__name__ not in _OTHERS:
        raise TileTypeError(f"{function.__name__}() is not elementwise, but {rule}")
