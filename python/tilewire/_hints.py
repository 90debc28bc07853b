"""The options of `ct.kernel`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, Generic, TypeVar

from tilewire import _core

_T = TypeVar("_T")
_UNSET: Any = object()

# For each option: the values it may have, and those in words.
_CHOICES: dict[str, tuple[Collection[int], str]] = {
    "num_ctas": ((1, 2, 4, 8, 16), "1, 2, 4, 8 or 16"),
    "occupancy": (range(1, 33), "from 1 to 32"),
    "opt_level": (range(4), "from 0 to 3"),
    "num_worker_warps": ((1, 2, 4, 8, 16, 32), "1, 2, 4, 8, 16 or 32"),
}


class ByTarget(Generic[_T]):
    """A hint that depends on the GPU, as in `ByTarget(sm_90=2, default=1)`.

    A target that is not named, and the CPU, take `default`, or else the compiler's choice.
    """

    def __init__(self, *, default: _T = _UNSET, **value_by_target: _T) -> None:
        for target in value_by_target:
            if not re.fullmatch(r"sm_[0-9]+", target):
                raise ValueError(f"{target!r} is not the name of a target, such as sm_90")
        self._values = value_by_target | ({} if default is _UNSET else {"default": default})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByTarget) and self._values == other._values

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return f"ByTarget({', '.join(f'{key}={value!r}' for key, value in self._values.items())})"


Hint = int | ByTarget[int] | ByTarget[int | None] | None


def check_hints(hints: Mapping[str, object]) -> None:
    for name, (choices, in_words) in _CHOICES.items():
        hint = hints[name]
        for value in hint._values.values() if isinstance(hint, ByTarget) else [hint]:
            if value is not None and (type(value) is not int or value not in choices):
                raise ValueError(f"{name} must be {in_words}, not {value!r}")
    for name in ("cooperative", "maps_in_shared"):
        if not isinstance(hints[name], bool):
            raise ValueError(f"{name} must be True or False, not {hints[name]!r}")


def hints_for(hints: Mapping[str, Any], target: _core.Target | None) -> _core.Hints:
    key = "default" if target is None else f"sm_{target.sm}"
    chosen = {
        name: hint._values.get(key, hint._values.get("default"))
        if isinstance(hint, ByTarget)
        else hint
        for name, hint in hints.items()
    }
    return _core.Hints(**{name: value for name, value in chosen.items() if value is not None})
