"""From a Python function to the tile IR, by partial evaluation of its syntax tree."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tilewire import _core
from tilewire._errors import (
    TileError,
    TileInternalError,
    TileSyntaxError,
    TileTypeError,
    TileUnsupportedFeatureError,
)
from tilewire._frontend.arguments import (
    Argument,
    ConstantArgument,
    DataclassArgument,
    ListArgument,
    ScalarArgument,
    TeamArgument,
    TupleArgument,
)
from tilewire._frontend.calls import Inliner
from tilewire._frontend.host import check_dataclass, from_python
from tilewire._frontend.statements import Evaluator
from tilewire._language.channels import Channel
from tilewire._language.structure import instantiate, leaves
from tilewire._language.teams import Team
from tilewire._language.tracing import TILE_FUNCTIONS, current
from tilewire._language.values import Array, ArrayList, Symbolic, Tile


def compile_kernel(
    function: Callable[..., Any],
    arguments: tuple[Argument, ...],
    hints: _core.Hints,
    *,
    n_pes: int = 0,
    waits_first: bool = False,
) -> _core.Kernel:
    """Builds the kernel for arguments of these kinds. `n_pes` is 0 outside a world.

    With `waits_first`, it waits for the previous kernel before it even opens its channels.
    """
    plain = TILE_FUNCTIONS.get(function, function)
    if not isinstance(plain, FunctionType):
        raise TypeError(f"A kernel must be a Python function, not {function!r}")
    builder = _core.Builder(plain.__name__, hints, n_pes)
    inliner = Inliner(builder)
    trace = inliner.trace(n_pes)
    token = current.set(trace)
    try:
        if waits_first:
            builder.add_nullary("await_previous_grid")
        _run(inliner, plain, arguments)
        code = builder.finish()
        vars(code)["implicit_arguments"] = trace.implicit.supplier()
        return code
    except TileError as error:
        error.loc = error.loc or builder.location
        # The front end's own frames would only hide the user's.
        raise error.with_traceback(None) from error.__cause__
    except RecursionError:
        message = "An expression or a tuple nests too deeply; split it over several statements"
        raise TileUnsupportedFeatureError(message, builder.location) from None
    except Exception as error:
        raise TileInternalError(f"{type(error).__name__}: {error}", builder.location) from error
    finally:
        current.reset(token)


def _run(inliner: Inliner, function: FunctionType, arguments: tuple[Argument, ...]) -> None:
    closure = inliner.closure_for(function)
    variables: dict[str, Any] = {}
    evaluator = Evaluator(inliner.progress, closure, variables)
    evaluator.locate(closure.code.node)
    parameters = closure.code.signature.parameters
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if closure.code.yields or any(p.kind in variadic for p in parameters.values()):
        raise TileSyntaxError("A kernel cannot take *args or **kwargs, nor yield")
    if len(arguments) != len(parameters):
        raise TileTypeError(f"The kernel takes {len(parameters)} arguments, not {len(arguments)}")
    for name, argument in zip(parameters, arguments, strict=True):
        variables[name] = _add_parameter(inliner.progress.builder, name, argument)
    current.get().implicit.explicit = tuple(variables.values())
    evaluator.run()
    evaluator.locate(closure.code.node)


def _add_parameter(builder: _core.Builder, name: str, argument: Argument) -> Any:
    if isinstance(argument, ConstantArgument):
        return from_python(argument.value)
    if isinstance(argument, ScalarArgument):
        return Tile(builder.add_scalar(name, argument.dtype))
    if isinstance(argument, TeamArgument):
        return Team(builder.add_team(name, argument.members))
    if isinstance(argument, TupleArgument):
        return tuple(
            _add_parameter(builder, f"{name}_{i}", item) for i, item in enumerate(argument.items)
        )
    if isinstance(argument, DataclassArgument):
        check_dataclass(argument.cls)
        if issubclass(argument.cls, Channel):
            return _add_channel(builder, name, argument)
        return instantiate(
            argument.cls, _add_parameter(builder, name, TupleArgument(argument.fields))
        )
    array = argument.element if isinstance(argument, ListArgument) else argument
    operand = builder.add_array(
        name,
        array is not argument,
        array.dtype,
        array.rank,
        array.index_dtype,
        array.aligned,
        array.unit_strides,
        array.aligned_strides,
        array.static_shape,
        array.static_strides,
        array.restrict,
    )
    return Array(operand) if array is argument else ArrayList(operand)


def _add_channel(builder: _core.Builder, name: str, argument: DataclassArgument) -> Channel:
    fields = zip(dataclasses.fields(argument.cls), argument.fields, strict=True)
    values = [_add_parameter(builder, f"{name}.{field.name}", given) for field, given in fields]
    if not all(isinstance(value, Symbolic) for value in leaves(tuple(values))):
        raise TileTypeError(f"The channel {name} cannot be a constant")
    channel: Channel = instantiate(argument.cls, values)
    channel._open()
    return channel
