"""The state that every inlined call of one compilation shares, and the limits on it."""

from __future__ import annotations

import ast
import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tilewire._core import Builder, Site
from tilewire._errors import TileRecursionError, TileUnsupportedFeatureError
from tilewire._frontend.syntax import Code
from tilewire._language.structure import split
from tilewire._language.values import Tile

MAX_CALL_DEPTH = 1000
MAX_BRANCHES_AROUND_RECURSION = 48
MAX_ITEMS = 1 << 17
MAX_STATIC_ITEMS = 1000
MAX_STEPS = 100_000

# Each block of statements inside another takes up to about twenty of Python's own frames.
_BLOCKS_PER_STACK = 24

_SINGLE = frozenset([Tile, bool, int, float])
_ALL_INLINED = "Every call is inlined, so recursion must end on a compile-time condition"


class Progress:
    def __init__(self, builder: Builder, call: Callable[..., Any]) -> None:
        self.builder = builder
        self.call = call
        self.calls: list[Code] = []
        self._position: tuple[Site, Any] | None = None
        self._block_depth = 0
        self._steps = 0
        # By `id`. An entry keeps its value alive, so that the id is not used again.
        self._sizes: dict[int, tuple[object, int]] = {}

    def locate(self, site: Site, node: Any) -> None:
        """Attributes what is emitted or raised from now on to `node`."""
        self._position = site, node
        self.builder.locate(
            site, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
        )

    def step(self) -> None:
        """Counts one statement or expression. Constant code emits nothing, yet can be endless."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TileUnsupportedFeatureError(
                f"The kernel unrolls to more than {MAX_STEPS} statements and expressions; "
                "use range() in place of static_iter() or recursion"
            )

    def check_size(self, value: object) -> None:
        """For what a variable is given: a few steps can double a tuple or a string many times."""
        if type(value) not in _SINGLE and self._size(value) > MAX_ITEMS:
            raise TileUnsupportedFeatureError(
                f"A tuple, dataclass or string holds more than {MAX_ITEMS} items"
            )

    def _size(self, value: object) -> int:
        if id(value) in self._sizes:
            return self._sizes[id(value)][1]
        parts = split(value)
        if parts is None:
            return len(value) + 1 if isinstance(value, str) else 1
        size = 1 + sum(1 if type(item) in _SINGLE else self._size(item) for item in parts[1])
        self._sizes[id(value)] = value, size
        return size

    @contextmanager
    def inlining(self, code: Code) -> Iterator[None]:
        if self.builder.nesting > MAX_BRANCHES_AROUND_RECURSION and code in self.calls:
            raise TileRecursionError(
                f"{code.name}() calls itself inside more than {MAX_BRANCHES_AROUND_RECURSION} "
                f"run-time branches. {_ALL_INLINED}"
            )
        if len(self.calls) == MAX_CALL_DEPTH:
            raise TileRecursionError(f"Calls nest more than {MAX_CALL_DEPTH} deep. {_ALL_INLINED}")
        caller = self._position
        self.calls.append(code)
        try:
            yield
        finally:
            self.calls.pop()
        if caller is not None:
            self.locate(*caller)

    def nested(self, run: Callable[[list[ast.stmt]], bool], block: list[ast.stmt]) -> bool:
        """`run(block)`, with room on the stack however deep the kernel's calls go."""
        self._block_depth += 1
        deep = self._block_depth % _BLOCKS_PER_STACK == 0
        try:
            return _on_new_stack(lambda: run(block)) if deep else run(block)
        finally:
            self._block_depth -= 1


def _on_new_stack(task: Callable[[], bool]) -> bool:
    """A higher recursion limit would affect every thread, and could overflow the C stack."""
    outcome: list[bool | BaseException] = []

    def run() -> None:
        try:
            outcome.append(task())
        except BaseException as error:
            outcome.append(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    thread.join()
    if isinstance(outcome[0], BaseException):
        raise outcome[0]
    return outcome[0]
