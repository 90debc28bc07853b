"""The subset of Python that kernels may use, and what a function's text says about its names."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from tilewire._errors import TileSyntaxError
from tilewire._language.static import static_assert, static_eval, static_exception, static_iter

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# For each kind of node that is refused, what to call it, and what to do instead.
_REFUSED = {
    "List": "A list; use a tuple",
    "Set": "A set; use a tuple",
    "Dict": "A dictionary; use a frozen dataclass",
    "ListComp": "A list comprehension; use tuple(... for x in ct.static_iter(...))",
    "SetComp": "A set comprehension; use tuple(... for x in ct.static_iter(...))",
    "DictComp": "A dictionary comprehension; compute it under ct.static_eval",
    "GeneratorExp": "A bare generator; use tuple(... for x in ct.static_iter(...))",
    "NamedExpr": "The operator :=; assign in a statement of its own",
    "Assert": "`assert`; use ct.assert_ or ct.static_assert",
    "Try": "`try`",
    "TryStar": "`try`",
    "Delete": "`del`",
    "Import": "`import`; import at the top of the file",
    "ImportFrom": "`import`; import at the top of the file",
    "ClassDef": "`class`; define it outside",
    "Match": "`match`; use if and elif",
    "Global": "`global`",
    "Nonlocal": "`nonlocal`; return the new value",
    "AsyncFunctionDef": "`async def`",
    "AsyncFor": "`async for`",
    "AsyncWith": "`async with`",
    "Await": "`await`",
    "YieldFrom": "`yield from`",
    "TypeAlias": "`type`",
    "TemplateStr": "A template string; use an f-string",
}


def parameters_of(arguments: ast.arguments) -> Iterator[inspect.Parameter]:
    """The parameters in order. The default of each is its expression."""
    parameter = inspect.Parameter
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [parameter.empty] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for i, (name, default) in enumerate(zip(positional, defaults, strict=True)):
        only = i < len(arguments.posonlyargs)
        kind = parameter.POSITIONAL_ONLY if only else parameter.POSITIONAL_OR_KEYWORD
        yield parameter(name.arg, kind, default=default)
    if arguments.vararg:
        yield parameter(arguments.vararg.arg, parameter.VAR_POSITIONAL)
    for name, expression in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        yield parameter(name.arg, parameter.KEYWORD_ONLY, default=expression or parameter.empty)
    if arguments.kwarg:
        yield parameter(arguments.kwarg.arg, parameter.VAR_KEYWORD)


def assigned_names(nodes: Iterable[ast.AST]) -> dict[str, None]:
    """The variables that these statements or targets assign, in order."""
    names: dict[str, None] = {}
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names[node.id] = None
        elif isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif not isinstance(node, ast.expr) or isinstance(node, ast.Tuple | ast.List):
            pending += reversed(list(ast.iter_child_nodes(node)))
    return names


def mentioned_names(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(n.id for n in ast.walk(node) if isinstance(n, ast.Name)))


class Code:
    """One function, whatever its arguments and the values that it captures."""

    def __init__(self, node: FunctionNode, filename: str) -> None:
        self.node = node
        self.filename = filename
        self.name = "<lambda>" if isinstance(node, ast.Lambda) else node.name
        self.body: list[ast.stmt] = (
            [ast.copy_location(ast.Return(node.body), node.body)]
            if isinstance(node, ast.Lambda)
            else node.body
        )
        self.signature = inspect.Signature(list(parameters_of(node.args)))
        self.locals = frozenset([*self.signature.parameters, *assigned_names(self.body)])
        # `check` fills these in.
        self.yields = False
        self.nested: dict[ast.AST, Code] = {}
        self.static_calls: dict[ast.AST, str] = {}


class Checker(ast.NodeVisitor):
    """Refuses what is outside the subset, even where it would never run, except after a jump."""

    def __init__(
        self,
        code: Code,
        outer_locals: frozenset[str],
        find_global: Callable[[str], object],
        locate: Callable[[ast.AST], None],
    ) -> None:
        self._code = code
        self._locals = outer_locals | code.locals
        self._find_global = find_global
        self._locate = locate
        self._loops: list[ast.For | ast.While] = []
        self._return: ast.Return | None = None

    def check(self) -> None:
        if isinstance(self._code.node, ast.AsyncFunctionDef):
            self.generic_visit(self._code.node)
        self._visit_block(self._code.body)
        if self._code.yields and self._return is not None:
            self._fail(self._return, "A context manager in a kernel cannot `return`")

    def _fail(self, node: ast.AST, message: str) -> NoReturn:
        self._locate(node)
        raise TileSyntaxError(message)

    def _refuse(self, node: ast.AST, what: str) -> NoReturn:
        subject, semicolon, advice = what.partition(";")
        self._fail(node, f"{subject} is not supported in a kernel{semicolon}{advice}")

    def _visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    def _visit_block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)
            if _jumps(statement):
                break

    def _resolve(self, node: ast.expr) -> object:
        """What a global name, or an attribute of a global module, stands for."""
        if isinstance(node, ast.Name) and node.id not in self._locals:
            return self._find_global(node.id)
        if isinstance(node, ast.Attribute) and inspect.ismodule(owner := self._resolve(node.value)):
            return getattr(owner, node.attr, None)
        return None

    def _visit_static(self, node: ast.Call, name: str) -> None:
        most = 2 if name == "static_assert" else 1
        starred = any(isinstance(argument, ast.Starred) for argument in node.args)
        if node.keywords or starred or not 1 <= len(node.args) <= most:
            wanted = "a condition and, if wanted, a message" if most == 2 else "one expression"
            self._fail(node, f"{name}() takes {wanted}, by position")
        for inner in ast.walk(node):
            if isinstance(inner, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await):
                self._fail(inner, f"The expression of {name}() cannot assign, yield or await")
        self._code.static_calls[node] = name

    def _visit_iterable(self, node: ast.expr) -> bool:
        """Returns whether it is a `static_iter`."""
        if isinstance(node, ast.Call) and self._resolve(node.func) is static_iter:
            self._visit_static(node, "static_iter")
            return True
        self.visit(node)
        return False

    def generic_visit(self, node: ast.AST) -> None:
        if (what := _REFUSED.get(type(node).__name__)) is not None:
            self._refuse(node, what)
        super().generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        callee = self._resolve(node.func)
        if callee is static_eval or callee is static_assert:
            self._visit_static(node, "static_eval" if callee is static_eval else "static_assert")
        elif callee is static_iter:
            self._fail(node, "static_iter() can only follow the `in` of a `for`")
        elif callee is static_exception:
            self._fail(node, "static_exception() can only follow `raise`")
        elif callee is tuple and (generator := comprehension_of(node)) is not None:
            for clause in generator.generators:
                if clause.is_async or not self._visit_iterable(clause.iter):
                    self._fail(clause.iter, "A comprehension must run over ct.static_iter(...)")
                self._visit_all([clause.target, *clause.ifs])
            self.visit(generator.elt)
        else:
            self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.Lambda) -> None:
        if isinstance(node, ast.FunctionDef) and node.decorator_list:
            self._refuse(node.decorator_list[0], "A decorator on a nested function")
        self._visit_all([*node.args.defaults, *node.args.kw_defaults])
        nested = self._code.nested[node] = Code(node, self._code.filename)
        Checker(nested, self._locals, self._find_global, self._locate).check()

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self.visit_FunctionDef(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._visit_all([node.target, node.value])

    def visit_List(self, node: ast.List) -> None:
        if isinstance(node.ctx, ast.Store):
            self._visit_all(node.elts)
        else:
            self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if isinstance(node.ctx, ast.Store):
            self._refuse(node, "Assigning to an attribute; use dataclasses.replace")
        self.visit(node.value)

    def visit_Starred(self, node: ast.Starred) -> None:
        if isinstance(node.ctx, ast.Store):
            self._refuse(node, "A starred target; slice the tuple")
        self.visit(node.value)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> None:
        if node.conversion != -1:
            self._refuse(node, "A conversion (!r, !s, !a or =) in an f-string; call repr or str")
        if node.format_spec and any(
            isinstance(part, ast.FormattedValue) for part in ast.walk(node.format_spec)
        ):
            self._refuse(node, "A computed format in an f-string")
        self.visit(node.value)

    def visit_Raise(self, node: ast.Raise) -> None:
        if node.cause is not None:
            self._refuse(node.cause, "`raise ... from`")
        if (
            not isinstance(node.exc, ast.Call)
            or self._resolve(node.exc.func) is not static_exception
        ):
            self._refuse(node, "A plain `raise`; use ct.assert_, or raise ct.static_exception(...)")
        self._visit_static(node.exc, "static_exception")

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._visit_block(node.body)
        self._visit_block(node.orelse)

    def visit_With(self, node: ast.With) -> None:
        self._visit_all(node.items)
        self._visit_block(node.body)

    def _visit_loop_body(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            self._refuse(node.orelse[0], "A loop's `else`")
        self._loops.append(node)
        self._visit_block(node.body)
        self._loops.pop()

    def visit_For(self, node: ast.For) -> None:
        self._visit_iterable(node.iter)
        self.visit(node.target)
        self._visit_loop_body(node)

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._visit_loop_body(node)

    def _check_jump(self, node: ast.Break | ast.Continue | ast.Return) -> None:
        loop = self._loops[-1] if self._loops else None
        if isinstance(loop, ast.For) and loop.iter in self._code.static_calls:
            self._refuse(node, f"`{type(node).__name__.lower()}` in a static_iter loop; use `if`")

    visit_Break = visit_Continue = _check_jump

    def visit_Return(self, node: ast.Return) -> None:
        self._check_jump(node)
        self._return = node
        self.generic_visit(node)

    def visit_Yield(self, node: ast.Yield) -> None:
        self._code.yields = True
        self.generic_visit(node)


def _jumps(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        return any(map(_jumps, statement.body))
    return isinstance(statement, ast.Return | ast.Break | ast.Continue)


def comprehension_of(call: ast.Call) -> ast.GeneratorExp | None:
    """The generator that is a call's only argument."""
    only = call.args[0] if len(call.args) == 1 and not call.keywords else None
    return only if isinstance(only, ast.GeneratorExp) else None
