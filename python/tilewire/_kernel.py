"""`ct.kernel`, and the compiles behind `ct.launch`."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import site
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilewire import _core, _frontend
from tilewire._constants import ConstantNumbers
from tilewire._core import launch as launch
from tilewire._frontend.arguments import Argument
from tilewire._frontend.versions import keep_sources
from tilewire._hints import Hint, check_hints, hints_for
from tilewire._signature import annotations_of, rule_for

_core.set_package_folders([path for path in (*sys.path, *site.getsitepackages()) if path])
atexit.register(_core.wait_for_abandoned_compiles)


@dataclass(eq=False)
class _Timeout:
    seconds: float | None


# The process's own, then one for each open `compiler_timeout`. Threads close theirs in any order.
_timeouts = [_Timeout(None)]
# Each hears of the kernel, the arguments, the number of PEs and the aliasing of every launch that
# compiles.
compile_listeners: list[Callable[[kernel, tuple[Argument, ...], int, list[_core.Alias]], None]] = []


def _checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"The timeout must be a positive number of seconds, not {seconds!r}")
    return seconds


def current_timeout() -> float | None:
    """None leaves the limit to the environment."""
    return _timeouts[-1].seconds


def set_current_timeout(seconds: float | None) -> None:
    _timeouts[-1].seconds = _checked_timeout(seconds)


@contextlib.contextmanager
def compiler_timeout(timeout_sec: float | None) -> Iterator[None]:
    """Limits each GPU compile, in every thread; a longer one raises `TileCompilerTimeoutError`."""
    timeout = _Timeout(_checked_timeout(timeout_sec))
    _timeouts.append(timeout)
    try:
        yield
    finally:
        _timeouts.remove(timeout)


def compile_ir(code: _core.Kernel, target: _core.Target | None) -> _core.Variant:
    return _core.compile(code, target, current_timeout())


def _defining_scope(function: FunctionType) -> dict[str, Any]:
    """The local names of the running call that defined `function`, for its string annotations."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if any(constant is function.__code__ for constant in frame.f_code.co_consts):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


class kernel:
    """Marks a function as a tile kernel, for `ct.launch`. Use it bare, or with options.

    `num_ctas`, `occupancy`, `opt_level` and `num_worker_warps` are hints, and each may be a
    `ByTarget`. With `cooperative`, the whole grid is resident, so any block may wait for any other.
    `maps_in_shared` is a choice to tune on Hopper, for loads from slices, peers and lists: the
    kernel then edits their tensor maps in shared memory.
    """

    def __new__(cls, function: Callable[..., object] | None = None, /, **hints: Any) -> Any:
        if function is None:
            return functools.partial(cls, **hints)
        return super().__new__(cls)

    def __init__(
        self,
        function: Callable[..., object] | None = None,
        /,
        *,
        num_ctas: Hint = None,
        occupancy: Hint = None,
        opt_level: Hint = 3,
        num_worker_warps: Hint = None,
        cooperative: bool = False,
        maps_in_shared: bool = False,
    ) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"ct.kernel decorates a Python function, not {type(function).__name__}")
        # As in cuTile a kernel has no `__name__`, which would make it pass for a function.
        functools.update_wrapper(self, function, ("__module__", "__doc__"), updated=())
        self._function = function
        self._waits_first = False
        self._hints: dict[str, Any] = {
            "num_ctas": num_ctas,
            "occupancy": occupancy,
            "opt_level": opt_level,
            "num_worker_warps": num_worker_warps,
            "cooperative": cooperative,
            "maps_in_shared": maps_in_shared,
        }
        check_hints(self._hints)
        self._annotations = annotations_of(function, _defining_scope(function))
        keep_sources(function)
        self._forget_compiles()

    def _forget_compiles(self) -> None:
        self._irs: dict[bytes, _core.Kernel] = {}
        self._variants: dict[bytes, _core.Variant] = {}
        self._compiling: dict[bytes, dict[int, threading.RLock]] = {}
        self._constants = ConstantNumbers()
        vars(self).pop("_dispatcher", None)

    def replace_hints(self, **hints: Any) -> kernel:
        """A new kernel of the same function, with these options changed."""
        if unknown := hints.keys() - self._hints.keys():
            raise TypeError(f"A kernel has no option {min(unknown)!r}")
        changed: kernel = object.__new__(type(self))
        vars(changed).update(vars(self), _hints=self._hints | hints)
        check_hints(changed._hints)
        changed._forget_compiles()
        return changed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._function.__name__
        raise TypeError(f"A kernel cannot be called; use ct.launch(stream, grid, {name}, args)")

    def __repr__(self) -> str:
        return f"<tilewire.kernel {self._function.__qualname__}>"

    @property
    def _pyfunc(self) -> FunctionType:
        """cuTile's name for the function. Programs make kernels with other hints from it."""
        return self._function

    @functools.cached_property
    def _dispatcher(self) -> _core.Dispatcher:
        rules = []
        for name, annotation in self._annotations.items():
            try:
                rules.append(rule_for(annotation))
            except TypeError as error:
                raise TypeError(
                    f'Invalid annotation of "{name}" in {self._function.__name__}(): {error}'
                ) from None
        return _core.Dispatcher(self._function.__name__, list(self._annotations), rules)

    def _number_constant(self, value: Any) -> int:
        """A number for the key that only equal constants of one type share."""
        if isinstance(value, FunctionType):
            return self._constants.of_function(value, self._forget_constant)
        return self._constants.of_value(value)

    def _forget_constant(self, number: int) -> None:
        for key in [key for key in list(self._compiling) if number in memoryview(key).cast("q")]:
            for table in self._irs, self._variants, self._compiling:
                table.pop(key, None)
        vars(self).pop("_dispatcher", None)  # The next one refills itself from `_variants`.

    def _describe(self, args: tuple[object, ...]) -> tuple[Argument, ...]:
        """What the front end would be told of `args` by a launch."""
        descriptions: tuple[Argument, ...] = _core.describe(self, args)
        return descriptions

    def _build_ir(
        self, arguments: tuple[Argument, ...], target: _core.Target | None = None, n_pes: int = 0
    ) -> _core.Kernel:
        """The tile IR. `target` only chooses among the hints."""
        hints = hints_for(self._hints, target)
        return _frontend.compile_kernel(
            self._function, arguments, hints, n_pes=n_pes, waits_first=self._waits_first
        )

    def _lock_of(self, key: bytes) -> threading.RLock:
        # By process, since the child of a fork would wait for ever for a thread that it lacks.
        return self._compiling.setdefault(key, {}).setdefault(os.getpid(), threading.RLock())

    def _ir(
        self, key: bytes, arguments: tuple[Argument, ...], target: _core.Target | None, n_pes: int
    ) -> _core.Kernel:
        """Called by a launch with a new key. Threads that want the same one build it once."""
        with self._lock_of(key):
            if (code := self._irs.get(key)) is None:
                code = self._irs[key] = self._build_ir(arguments, target, n_pes)
            return code

    def _variant(
        self,
        key: bytes,
        arguments: tuple[Argument, ...],
        target: _core.Target | None,
        n_pes: int,
        aliasing: list[_core.Alias],
    ) -> _core.Variant:
        """Called by a launch that found none. Threads that want the same one compile it once."""
        code = self._ir(key, arguments, target, n_pes)
        key += b"".join(struct.pack("ii", alias.group, alias.identical) for alias in aliasing)
        if target is not None and target.spans_network:
            key += struct.pack("q", -1)
        with self._lock_of(key):
            if (variant := self._variants.get(key)) is None:
                variant = self._variants[key] = compile_ir(code.with_aliasing(aliasing), target)
                for listener in compile_listeners:
                    listener(self, arguments, n_pes, aliasing)
            return variant
