"""The text from which Python compiled a function, though its file may have been edited since.

A file's text is kept when a kernel that can reach it is defined. No text is trusted until it has
compiled to the very code that the function runs.
"""

from __future__ import annotations
import __future__

import functools
import io
import linecache
import threading
import tokenize
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType

from tilewire._errors import TileSyntaxError
from tilewire._frontend.libraries import is_library
from tilewire._frontend.scopes import find_global
from tilewire._language.tracing import BUILTINS

# The lines that each file has had, the oldest first.
_versions: dict[str, list[list[str]]] = {}
_warnings_lock = threading.Lock()
# Indexed by a function's flag for postponed annotations, which `exec` passes on from its caller.
_COMPILERS = {
    flags: functools.partial(compile, mode="exec", flags=flags, dont_inherit=True)
    for flags in (0, __future__.annotations.compiler_flag)
}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of all the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def meaning_of(code: CodeType) -> object:
    """All of `code` but its place in the file."""

    def spelled(constant: object) -> object:
        if isinstance(constant, frozenset):
            return sorted(map(repr, constant))
        return meaning_of(constant) if isinstance(constant, CodeType) else repr(constant)

    # Python 3.10 lists nested functions' full names.
    constants = [spelled(each) for each in code.co_consts if "<locals>" not in str(each)]
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, code.co_argcount, code.co_kwonlyargcount, names, constants


def keep_sources(kernel: FunctionType) -> None:
    """Reads the files of a kernel, and of the functions that it can name so far."""
    pending, seen = [kernel], {kernel}
    while pending:
        function = pending.pop()
        found = {each for each in _named_by(function) if each not in BUILTINS} - seen
        seen |= found
        pending += [each for each in found if not is_library(each, kernel)]
    for function in {each.__code__.co_filename: each for each in seen}.values():
        _read(function)


def imported_text(function: FunctionType) -> tuple[list[str], CodeType]:
    """A file's lines, and the code in them that equals the function's. It may have moved."""
    code = function.__code__
    current = _read(function)
    meaning = meaning_of(code)
    # An import hook, such as a type checker's, may rewrite the code that it loads.
    loader = function.__globals__.get("__loader__")
    plain = _COMPILERS[code.co_flags & __future__.annotations.compiler_flag]
    for to_code in getattr(loader, "source_to_code", plain), plain:
        twins = [
            (lines, twin)
            for lines in _versions.get(code.co_filename, ())
            for twin in _code_in("".join(lines), code.co_filename, to_code)
            if twin.co_name == code.co_name and meaning_of(twin) == meaning
        ]
        if twins:
            return max(reversed(twins), key=lambda pair: pair[1] == code)
    if not current:
        raise TileSyntaxError(
            f"Kernels are compiled from source text, and that of {code.co_name} cannot be found in "
            f"{code.co_filename}; define it in a file or a notebook cell"
        )
    # Nobody edits a notebook's cell, which is compiled a statement at a time and so to other code.
    # pytest rewrites a function that holds an `assert`, and the front end will refuse that.
    is_in_memory = linecache.cache[code.co_filename][1:2] == (None,)
    if is_in_memory or any("@pytest_ar" in each.co_names for each in nested_code(code)):
        return current, code
    raise TileSyntaxError(
        f"{code.co_filename} has changed since it was imported, and the text of {code.co_name} "
        f"(line {code.co_firstlineno}) is lost; reload the module, or start the program again"
    )


def _named_by(function: FunctionType) -> Iterator[FunctionType]:
    code = function.__code__
    names = {name for each in nested_code(code) for name in (*each.co_names, *each.co_freevars)}
    values = [find_global(function, name) for name in names]
    modules = set()
    for value in values:
        if isinstance(value, FunctionType):
            yield value
        elif isinstance(value, ModuleType | type) and value not in modules:
            modules.add(value)
            values += [vars(value)[name] for name in names & vars(value).keys()]


def _read(function: FunctionType) -> list[str]:
    filename = function.__code__.co_filename
    linecache.checkcache(filename)
    lines = linecache.getlines(filename, function.__globals__)
    if lines and lines not in _versions.setdefault(filename, []):
        _versions[filename].append(lines)
    return lines


@functools.lru_cache(maxsize=64)
def _code_in(text: str, filename: str, to_code: Callable[..., CodeType]) -> list[CodeType]:
    # The import has shown the file's warnings already.
    with _warnings_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(text.encode()).readline)
            return list(nested_code(to_code(text.encode(encoding), filename)))
        except (SyntaxError, ValueError):
            return []
