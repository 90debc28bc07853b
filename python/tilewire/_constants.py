"""The numbers by which a launch's key names the `ct.Constant` arguments that fit no word."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tilewire._frontend.fingerprint import fingerprint
from tilewire._interop import is_numpy_scalar

# For each kernel. A closure over a value that changes on every step is a new function each time.
MOST_FUNCTIONS = 128
# Far from the other words of a key, so that the keys which hold a number can be found.
_FIRST_NUMBER = 0x7157 << 48

_lock = threading.Lock()


class ConstantNumbers:
    """Those of one kernel. Only equal constants share a number, and none is given twice."""

    def __init__(self) -> None:
        self._next = itertools.count(_FIRST_NUMBER)
        self._values: dict[tuple[type, object], int] = {}
        # By digest, the least recently used first, each with the objects that its digest needs.
        self._functions: OrderedDict[bytes, tuple[int, object]] = OrderedDict()

    def of_value(self, value: Any) -> int:
        # Bytes tell -0.0 from 0.0, and make a NaN equal to itself.
        key = type(value), value.tobytes() if is_numpy_scalar(value) else value
        return self._values.setdefault(key, next(self._next))

    def of_function(self, function: FunctionType, forget: Callable[[int], None]) -> int:
        """`forget` hears of the number that is retired to make room for this one."""
        digest, addressed = fingerprint(function)
        with _lock:
            number, _ = self._functions.setdefault(digest, (next(self._next), addressed))
            self._functions.move_to_end(digest)
            if len(self._functions) > MOST_FUNCTIONS:
                forget(self._functions.popitem(last=False)[1][0])
        return number
