"""Finds a function's syntax tree, with the lines and columns that it has in its file."""

from __future__ import annotations

import ast
import contextlib
import inspect
import tokenize
from types import CodeType, FunctionType

from tilewire._errors import TileSyntaxError
from tilewire._frontend.syntax import FunctionNode
from tilewire._frontend.versions import imported_text, meaning_of

_PARSE_RETRIES = 64


def parse_function(function: FunctionType) -> FunctionNode:
    # The code object is the authority: `inspect.getsource` would look through a decorator.
    lines, code = imported_text(function)
    try:
        found = [node for node in _candidates(lines, code) if _starts_like(node, code)]
    except (SyntaxError, tokenize.TokenError):
        found = []
    if len(found) > 1:
        found = _among_lambdas(found, code)
    if len(found) != 1:
        raise TileSyntaxError(
            f"Line {code.co_firstlineno} of {code.co_filename} does not hold exactly one "
            f"{code.co_name}"
        )
    return found[0]


def _parse(text: str) -> ast.Module:
    # Python 3.11 counts the depth of all parses in one variable, and fails one that another has
    # interrupted: a second PE can run whenever the garbage collector calls a finaliser.
    for _ in range(_PARSE_RETRIES):
        with contextlib.suppress(SystemError):
            return ast.parse(text)
    return ast.parse(text)


def _candidates(lines: list[str], code: CodeType) -> list[FunctionNode]:
    if code.co_name == "<lambda>":
        return [node for node in ast.walk(_parse("".join(lines))) if isinstance(node, ast.Lambda)]
    # Parsing one definition is much quicker than parsing its file. Dedenting it would move columns
    # and change strings, so an indented one goes under an `if`.
    before = code.co_firstlineno - 1
    block = "".join(inspect.getblock(lines[before:]))
    indented = before > 0 and block.lstrip("\f").startswith((" ", "\t"))
    statements = _parse(("if 1:" if indented else "") + "\n" * before + block).body
    if statements and isinstance(statements[0], ast.If):
        statements = statements[0].body
    return [node for node in statements if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]


def _starts_like(node: FunctionNode, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return node.lineno == code.co_firstlineno
    return node.name == code.co_name


def _among_lambdas(nodes: list[FunctionNode], code: CodeType) -> list[FunctionNode]:
    """Tells apart the lambdas of one line: by columns, or without those by compiling each."""

    def compiled(node: FunctionNode) -> CodeType:
        text = f"lambda {', '.join(code.co_freevars)}: ({ast.unparse(node)})"
        inner = compile(text, "<lambda>", "eval", dont_inherit=True)
        for _ in range(2):
            inner = [c for c in inner.co_consts if isinstance(c, CodeType)][-1]
        return inner

    if hasattr(code, "co_positions"):
        spans = {span for span in code.co_positions() if span[2] != span[3]}
        holding = [
            node
            for node in nodes
            if isinstance(node, ast.Lambda) and spans and all(_holds(node.body, s) for s in spans)
        ]
        if holding:
            return [holding[-1]]  # `ast.walk` gives the innermost last.
    return [node for node in nodes if meaning_of(compiled(node)) == meaning_of(code)][:1]


def _holds(node: ast.expr, span: tuple[int | None, ...]) -> bool:
    line, last_line, column, end_column = (number or 0 for number in span)
    end = (node.end_lineno or 0, node.end_col_offset or 0)
    return (node.lineno, node.col_offset) <= (line, column) and (last_line, end_column) <= end
