"""Calls a function that must give the same result however its data is cut into tiles."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from tilewire import _core
from tilewire._dtypes import float32
from tilewire._errors import TileError, TileTypeError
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

# Far apart in each extent and in their ratio, so that a test of the shape tells them apart.
_TRIAL_SHAPES = (2, 4), (1024, 512)

# A tile or a number, and whether it has the rows of the whole tile, and its columns.
Argument = tuple[Any, bool, bool]


@builtin
def call_elementwise(rule: str, function: Any, *args: Argument) -> Any:
    """Calls `function` with the values of `args`, of which the first is the whole tile.

    What is not elementwise in it is refused, with `rule` as the reason.
    """
    token = _rule.set(rule)
    try:
        result = current.get().call(function, *(value for value, _, _ in args))
        if isinstance(result, Tile) and result.shape == args[0][0].shape:
            _check_other_shapes(rule, function, args)
        return result
    finally:
        _rule.reset(token)


def _check_other_shapes(rule: str, function: Any, args: tuple[Argument, ...]) -> None:
    """A shape is a constant, so only the code shows whether it is used for more than types."""
    code = _compile_alone(function, args, args[0][0].shape[-2:])
    for shape in _TRIAL_SHAPES:
        try:
            where = code.first_difference_beyond_shapes(_compile_alone(function, args, shape))
        except TileError as error:
            message = f"This fails for a tile of shape {shape} ({error.message}), but {rule}"
            raise TileTypeError(message, error.loc) from None
        if where is not None:
            raise TileTypeError(f"This depends on the shape of the tile, but {rule}", where)


def _compile_alone(
    function: Any, args: tuple[Argument, ...], shape: tuple[int, ...]
) -> _core.Kernel:
    from tilewire._frontend.calls import Inliner  # It imports this module.

    n_pes = current.get().n_pes
    builder = _core.Builder("elementwise", _core.Hints(), n_pes)
    inliner = Inliner(builder)

    def stand_in(value: Any, *spans: bool) -> Any:
        if not isinstance(value, Tile):
            return value
        scalar = Tile(builder.add_scalar("value", value.dtype))
        extents = (n if has else 1 for n, has in zip(shape, spans, strict=True))
        return shapes.broadcast_to(scalar, (*value.shape[:-2], *extents)) if value.ndim else scalar

    token = current.set(inliner.trace(n_pes))
    try:
        result = shapes.astype(inliner.call(function, *(stand_in(*x) for x in args)), float32)
        arithmetic.negative(result)  # A use, so that the code shows which value is the result.
        return builder.finish()
    except TileError as error:
        error.loc = error.loc or builder.location
        raise
    finally:
        current.reset(token)


def check_builtin(function: Any) -> None:
    """For each call of one of the language's functions, or of a tile's methods."""
    rule = _rule.get()
    if rule and function.__module__ not in _MODULES and function.__name__ not in _OTHERS:
        raise TileTypeError(f"{function.__name__}() is not elementwise, but {rule}")
