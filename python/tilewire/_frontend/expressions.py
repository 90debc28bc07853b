"""Evaluates expressions: what is constant now, and the rest as operations of the IR."""

from __future__ import annotations

import ast
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from tilewire._errors import (
    StaticException,
    TileStaticAssertionError,
    TileStaticEvalError,
    TileTypeError,
    TileValueError,
)
from tilewire._frontend import operators
from tilewire._frontend.host import StaticExpression, from_python, name_and_text
from tilewire._frontend.joins import Exit, Junction
from tilewire._frontend.progress import MAX_STATIC_ITEMS, Progress
from tilewire._frontend.scopes import Closure, Scope, Unusable, Variables, find_global
from tilewire._frontend.syntax import assigned_names, comprehension_of
from tilewire._language.structure import Keywords
from tilewire._language.text import concatenate, to_formatted
from tilewire._language.values import Symbolic, Tile, constant_of, describe

OPERATOR_NAMES: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_",
    ast.BitOr: "or_", ast.BitXor: "xor", ast.MatMult: "matmul", ast.Eq: "eq", ast.NotEq: "ne",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.USub: "neg", ast.UAdd: "pos",
    ast.Invert: "invert",
}  # fmt: skip


class ExpressionEvaluator:
    """The expressions of one inlined call. A method `_Name` evaluates an `ast.Name`, and so on."""

    def __init__(self, progress: Progress, function: Closure, arguments: Variables) -> None:
        for argument in arguments.values():
            progress.check_size(argument)
        self.progress = progress
        self.builder = progress.builder
        self.code = function.code
        self.origin = function.origin
        self.scope = Scope(self.code.locals, arguments, function.enclosing_scope())
        self._site = self.builder.call_site(os.fsencode(self.code.filename), self.code.name)

    def locate(self, node: ast.AST) -> None:
        self.progress.locate(self._site, node)

    def evaluate(self, node: ast.expr) -> Any:
        self.progress.step()
        return getattr(self, f"_{type(node).__name__}")(node)

    def condition(self, node: ast.expr) -> bool | Tile:
        value = self.evaluate(node)
        self.locate(node)
        return operators.truth(value)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.progress.check_size(value)
            self.scope.variables[target.id] = value
            if isinstance(value, Symbolic):
                self.builder.suggest_name(value._operand, target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            self.locate(target)
            if not isinstance(value, tuple):
                raise TileTypeError(f"Only a tuple can be unpacked, not {describe(value)}")
            if len(value) != len(target.elts):
                raise TileValueError(f"Cannot unpack {len(value)} values into {len(target.elts)}")
            for inner, item in zip(target.elts, value, strict=True):
                self.assign(inner, item)
        else:
            assert isinstance(target, ast.Subscript)
            container, key = self.evaluate(target.value), self.evaluate(target.slice)
            self.locate(target)
            operators.set_item(container, key, value)

    def make_closure(self, node: ast.FunctionDef | ast.Lambda) -> Closure:
        code = self.code.nested[node]
        defaults = {
            name: self.evaluate(parameter.default)
            for name, parameter in code.signature.parameters.items()
            if parameter.default is not parameter.empty
        }
        return Closure(code, self.origin, defaults, self.scope)

    def static_items(self, node: ast.expr) -> list[Any] | None:
        """The items of `static_iter(...)`, or None if `node` is something else."""
        if not isinstance(node, ast.Call) or node not in self.code.static_calls:
            return None

        def first_items(iterable: Any) -> Any:
            if isinstance(iterable, Symbolic) or not (
                isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")
            ):
                return iterable
            return list(itertools.islice(iterable, MAX_STATIC_ITEMS + 1))

        items = self._static(node).evaluate(first_items)
        if not isinstance(items, list):
            raise TileTypeError(f"static_iter() cannot iterate over {describe(items)}")
        if len(items) > MAX_STATIC_ITEMS:
            raise TileStaticEvalError(
                f"static_iter() unrolls at most {MAX_STATIC_ITEMS} items; loop over range() instead"
            )
        try:
            return list(map(from_python, items))
        except TileTypeError as error:
            raise TileStaticEvalError(f"Invalid item of static_iter(): {error.message}") from None

    def _static(self, call: ast.Call, argument: int = 0) -> StaticExpression:
        self.locate(call)
        caller = self.code.static_calls[call]
        return StaticExpression(caller, call.args[argument], self.scope, self.origin)

    def _static_assert(self, call: ast.Call) -> None:
        condition = constant_of(from_python(self._static(call).evaluate()))
        if not isinstance(condition, bool):
            raise TileTypeError(f"static_assert() needs a constant bool, not {describe(condition)}")
        if not condition:
            message = ""
            if len(call.args) > 1:
                message = self._static(call, 1).evaluate(lambda m: "" if m is None else str(m))
            raise TileStaticAssertionError("Static assertion failed" + (message and f": {message}"))

    def static_raise(self, call: ast.Call) -> NoReturn:
        def describe_exception(exception: object) -> str:
            if not isinstance(exception, BaseException):
                raise TypeError(f"expected an exception, but got {exception!r}")
            return name_and_text(exception)

        text = self._static(call).evaluate(describe_exception)
        raise StaticException(f"The kernel raises {text}")

    def _choose(
        self,
        node: ast.expr,
        condition: bool | Tile,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
    ) -> Any:
        """Evaluates only the side that `condition` picks, now or at run time."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        self.locate(node)
        outer = self.builder.region
        branch = self.builder.begin_if(condition._operand)
        exits = []
        for i, side in enumerate((then, otherwise)):
            self.builder.region = branch.region(i)
            exits.append(Exit("yield", branch.region(i), value=side()))
        self.builder.region = outer
        self.locate(node)
        junction = Junction(self.builder, branch, exits)
        value = junction.merge_values("this expression")
        junction.close()
        return value

    def _items(self, nodes: list[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            if not isinstance(node, ast.Starred):
                yield self.evaluate(node)
            elif isinstance(items := self.evaluate(node.value), tuple):
                yield from items
            else:
                self.locate(node)
                raise TileTypeError(f"* needs a tuple, but got {describe(items)}")

    def _comprehension(self, node: ast.GeneratorExp) -> tuple[Any, ...]:
        results = []

        def run(level: int, items: list[Any] | None) -> None:
            clause = node.generators[level]
            for item in items or ():
                self.progress.step()
                self.assign(clause.target, item)
                if not all(map(self._constant_condition, clause.ifs)):
                    continue
                if level + 1 == len(node.generators):
                    results.append(self.evaluate(node.elt))
                else:
                    run(level + 1, self.static_items(node.generators[level + 1].iter))

        outermost = self.static_items(node.generators[0].iter)
        outer = self.scope
        self.scope = Scope(assigned_names(clause.target for clause in node.generators), {}, outer)
        run(0, outermost)
        self.scope.finished, self.scope = True, outer
        return tuple(results)

    def _constant_condition(self, node: ast.expr) -> bool:
        condition = self.condition(node)
        if not isinstance(condition, bool):
            raise TileTypeError("A comprehension's `if` must be a compile-time constant")
        return condition

    def _Constant(self, node: ast.Constant) -> Any:
        if type(node.value) is not int or node.value >= 2**63:
            self.locate(node)
            return from_python(node.value)
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        owner = self.scope.owner_of(node.id)
        value = find_global(self.origin, node.id) if owner is None else owner.read(node.id)
        if isinstance(value, Unusable):
            self.locate(node)
            value.fail()
        if owner is not None:
            return value
        self.locate(node)
        return from_python(value)

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._items(node.elts))

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(
            *(part and self.evaluate(part) for part in (node.lower, node.upper, node.step))
        )

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        self.locate(node)
        return operators.get_attribute(owner, node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        container, key = self.evaluate(node.value), self.evaluate(node.slice)
        self.locate(node)
        return operators.get_item(container, key)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.evaluate(node.operand)
        self.locate(node)
        if isinstance(node.op, ast.Not):
            return operators.logical_not(operand)
        return operators.unary(OPERATOR_NAMES[type(node.op)], operand)

    def _BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        self.locate(node)
        return operators.binary(OPERATOR_NAMES[type(node.op)], left, right)

    def _BoolOp(self, node: ast.BoolOp, first: int = 0) -> Any:
        condition = self.condition(node.values[first])
        if first + 1 == len(node.values):
            return condition
        if isinstance(node.op, ast.And):
            return self._choose(
                node, condition, lambda: self._BoolOp(node, first + 1), lambda: False
            )
        return self._choose(node, condition, lambda: True, lambda: self._BoolOp(node, first + 1))

    def _Compare(self, node: ast.Compare) -> Any:
        def chain(i: int, left: Any) -> Any:
            right = self.evaluate(node.comparators[i])
            self.locate(node)
            result = _compare(node.ops[i], left, right)
            if i + 1 == len(node.ops):
                return result if i == 0 else operators.truth(result)
            return self._choose(
                node, operators.truth(result), lambda: chain(i + 1, right), lambda: False
            )

        return chain(0, self.evaluate(node.left))

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self._choose(
            node,
            self.condition(node.test),
            lambda: self.evaluate(node.body),
            lambda: self.evaluate(node.orelse),
        )

    def _Lambda(self, node: ast.Lambda) -> Closure:
        return self.make_closure(node)

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return concatenate(map(self.evaluate, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.evaluate(node.value)
        spec = "" if node.format_spec is None else self.evaluate(node.format_spec)
        self.locate(node)
        return to_formatted(value, spec)

    def _Yield(self, node: ast.Yield) -> None:
        self.locate(node)
        raise TileTypeError("A context manager must have one `yield`, outside loops and branches")

    def _Call(self, node: ast.Call) -> Any:
        static = self.code.static_calls.get(node)
        if static == "static_eval":
            return from_python(self._static(node).evaluate())
        if static == "static_assert":
            return self._static_assert(node)
        if (generator := comprehension_of(node)) is not None:
            return self._comprehension(generator)

        callee = self.evaluate(node.func)
        args = tuple(self._items(node.args))
        kwargs: Variables = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            given = value if keyword.arg is None else Keywords({keyword.arg: value})
            if not isinstance(given, Keywords) or not kwargs.keys().isdisjoint(given):
                self.locate(keyword)
                raise TileTypeError(
                    "A keyword is given twice"
                    if isinstance(given, Keywords)
                    else f"** needs a function's **kwargs, but got {describe(given)}"
                )
            kwargs.update(given)
        self.locate(node)
        return self.progress.call(callee, *args, **kwargs)


def _compare(op: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        return operators.is_(left, right) == isinstance(op, ast.Is)
    if isinstance(op, ast.In | ast.NotIn):
        found = operators.contains(right, left)
        return found if isinstance(op, ast.In) else operators.logical_not(found)
    return operators.binary(OPERATOR_NAMES[type(op)], left, right)
