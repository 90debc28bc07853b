"""Makes a function of the language from one of the names of a row in the table."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tilewire import _dtypes
from tilewire._dtypes import DType, int32, int64
from tilewire._errors import TileTypeError, TileUnsupportedFeatureError
from tilewire._language import expect, output
from tilewire._language.tracing import ArgumentError, builtin
from tilewire._language.values import Array, Tile
from tilewire.nvshmem._operands import scalar
from tilewire.nvshmem._table import CALLS, Call

_BITS = {"char": 8, "short": 16, "int": 32, "long": 64, "longlong": 64}
_BITS |= {f"int{bits}": bits for bits in (8, 16, 32, 64)}
_C_TYPES: dict[str, DType] = {
    **{name: getattr(_dtypes, f"int{bits}") for name, bits in _BITS.items()},
    **{f"u{name}": getattr(_dtypes, f"uint{bits}") for name, bits in _BITS.items()},
    "schar": _dtypes.int8,
    "size": _dtypes.uint64,
    "ptrdiff": _dtypes.int64,
    "half": _dtypes.float16,
    "bfloat16": _dtypes.bfloat16,
    "float": _dtypes.float32,
    "double": _dtypes.float64,
}
_SYNONYMS = {"get_peer_array": "ptr", "get_multicast_array": "mc_ptr"}

_REFUSALS = {
    r"(^|_)qp_": "a block's messages do not choose a queue pair",
    r"(^|_)(info_get_|get_version_info)": "ask the host",
    r"(^|_)signal_counted_": "a signal counts messages, never bytes",
    r"(^|_)region_(start|stop|is_active)": "the compiler groups a block's transfers",
    r"(^|_)ask_smem": "the compiler places all shared memory",
    r"(^|_)global_exit": "a kernel ends its job with ct.assert_",
    r"(^|_)maxloc_": "a tile has no elements that are pairs",
}


@dataclass(frozen=True)
class Form:
    call: Call
    is_in_c: bool = False  # and so takes `count`
    dtype: DType | None = None

    @property
    def parameters(self) -> list[str]:
        names = self.call.parameters.replace("*", "").split()
        return [name for name in names if self.is_in_c or name != "count"]


def _forms() -> Iterator[tuple[str, Form]]:
    for call in CALLS:
        for scope in ["", "_warp", "_block"] if call.is_scoped else [""]:
            yield call.stem + scope, Form(call)
            prefix = "nvshmemx" if scope else call.prefix
            if not call.is_typed:
                yield f"{prefix}_{call.stem}{scope}", Form(call, True)
                continue
            for c_type, dtype in _C_TYPES.items():
                yield f"{prefix}_{c_type}_{call.stem}{scope}", Form(call, True, dtype)


FORMS = dict(_forms())
FORMS |= {name: FORMS[stem] for name, stem in _SYNONYMS.items()}


def _unsigned(dtype: DType) -> str:
    return str(dtype).removeprefix("u")


def _check_data(form: Form, arguments: dict[str, Any]) -> DType | None:
    """Gives the dtype of the elements that the call moves or watches."""
    names = [name for name in ("dst", "src", "flags", "flag") if name in arguments]
    if names[:2] == ["dst", "src"]:
        names = names[:2]
    for name in names:
        may_be_tile = f"*{name}" in form.call.parameters.split()
        if not isinstance(arguments[name], Array | Tile if may_be_tile else Array):
            expect.refuse(
                arguments[name], name, "an array or a tile" if may_be_tile else "an array"
            )
    dtypes: list[DType] = [arguments[name].dtype for name in names]
    spell = str if form.call.is_typed else _unsigned
    if len(set(map(spell, dtypes))) > 1:
        raise ArgumentError("src", f"Its dtype is {dtypes[1]}, but that of dst is {dtypes[0]}")
    if form.dtype is not None and dtypes[0] != form.dtype:
        raise ArgumentError(names[0], f"Its dtype is {dtypes[0]}, not {form.dtype}")
    return dtypes[0] if dtypes else None


def _in_elements(count: Tile, unit: int, dtype: DType) -> Tile:
    bits = max(dtype.bitwidth, 8)
    output.assert_(count * unit % bits == 0, f"count is no whole number of {dtype} elements")
    return count * unit // bits


def _lower(form: Form, arguments: dict[str, Any]) -> Any:
    dtype = _check_data(form, arguments)
    for name, kind in ("pe", int32), ("root", int32), ("count", int64):
        if name in arguments:
            arguments[name] = scalar(arguments[name], name, kind)
    if "count" in arguments and form.call.unit is not None and dtype is not None:
        arguments["count"] = _in_elements(arguments["count"], form.call.unit, dtype)
    return form.call.lower(**arguments)


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    return builtin(function)


@functools.cache
def function_named(name: str) -> Callable[..., Any] | None:
    """None if NVSHMEM has no such call."""
    if (form := FORMS.get(name)) is not None:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(each, kind) for each in form.parameters])

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                arguments = dict(signature.bind(*args, **kwargs).arguments)
            except TypeError as error:
                raise TileTypeError(f"Invalid call of {name}{signature}: {error}") from None
            return _lower(form, arguments)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return _named(name, call)
    for pattern, reason in _REFUSALS.items():
        if re.search(pattern, name):
            message = f"{name}() has no meaning in a Tilewire kernel: {reason}"

            def refuse(*args: Any, message: str = message, **kwargs: Any) -> None:
                raise TileUnsupportedFeatureError(message)

            return _named(name, refuse)
    return None
