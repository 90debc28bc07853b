"""Runs statements. Control flow on constants happens now; the rest becomes regions of the IR.

Every method that runs statements returns whether control reaches their end.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewire._core import Op, Operand
from tilewire._errors import TileError, TileTypeError
from tilewire._frontend import operators
from tilewire._frontend.expressions import OPERATOR_NAMES, ExpressionEvaluator
from tilewire._frontend.host import Range
from tilewire._frontend.joins import (
    ABSENT,
    Exit,
    Junction,
    clash,
    maybe_unset,
    operands_in,
    replace_operands,
    with_common_axes,
    with_run_time_axes,
)
from tilewire._frontend.progress import Progress
from tilewire._frontend.scopes import Closure, Unusable, Variables, detach
from tilewire._frontend.syntax import assigned_names
from tilewire._language import expect
from tilewire._language.values import Tile, describe


class ContextManager:
    """A call of a `contextlib.contextmanager` function, which `with` has yet to enter."""

    def __init__(self, function: Closure, arguments: Variables) -> None:
        self.function, self.arguments = function, arguments
        self.entered = False


@dataclass
class _Cleanup:
    """Statements that follow a context manager's `yield`."""

    manager: Evaluator
    statements: list[ast.stmt]


@dataclass
class _Target:
    """A run-time loop, or the function: where `break`, `continue` or `return` goes."""

    outer_cleanups: int
    exits: list[Exit]


class Evaluator(ExpressionEvaluator):
    """One inlined call."""

    def __init__(self, progress: Progress, function: Closure, arguments: Variables) -> None:
        super().__init__(progress, function, arguments)
        self._targets = [_Target(0, [])]
        self._cleanups: list[_Cleanup] = []  # The last runs first.

    def run(self) -> Any:
        """Runs the function's body, and gives what it returns."""
        region, mark = self.builder.region, self.builder.mark()
        if self._block(self.code.body):
            self._exit("return", None)
        self.scope.finished = True
        exits = self._targets[0].exits
        if not exits:
            return None
        if len(exits) == 1 and exits[0].region.is_same(region):
            return exits[0].value
        self.locate(self.code.node)
        loop = self.builder.enclose_in_loop(mark)
        for path in exits:
            if path.region.is_same(region):
                path.region = loop.region(0)
        junction = Junction(self.builder, loop, exits)
        value = junction.merge_values(f"what {self.code.name}() returns")
        junction.close()
        return value

    def _block(self, statements: list[ast.stmt]) -> bool:
        return self.progress.nested(self._statements, statements)

    def _statements(self, statements: list[ast.stmt]) -> bool:
        for statement in statements:
            self.progress.step()
            if getattr(self, f"_{type(statement).__name__}")(statement) is False:
                return False
        return True

    # Simple statements

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        def updated(old: Any) -> Any:
            operand = self.evaluate(node.value)
            self.locate(node)
            return operators.binary(OPERATOR_NAMES[type(node.op)], old, operand)

        if isinstance(node.target, ast.Subscript):
            container, key = self.evaluate(node.target.value), self.evaluate(node.target.slice)
            self.locate(node.target)
            operators.set_item(container, key, updated(operators.get_item(container, key)))
        else:
            self.assign(node.target, updated(self.evaluate(node.target)))

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        self.scope.variables[node.name] = self.make_closure(node)

    # Jumps

    def _Return(self, node: ast.Return) -> bool:
        value = None if node.value is None else self.evaluate(node.value)
        if not self.progress.calls and value is not None:
            self.locate(node)
            raise TileTypeError("A kernel cannot return a value; store it in an array")
        return self._exit("return", self._clean_up_early(0, value))

    def _Raise(self, node: ast.Raise) -> None:
        assert isinstance(node.exc, ast.Call)
        self.static_raise(node.exc)

    def _Break(self, node: ast.Break | ast.Continue) -> bool:
        self._clean_up_early(self._targets[-1].outer_cleanups)
        return self._exit("break" if isinstance(node, ast.Break) else "continue")

    _Continue = _Break

    def _exit(self, jump: str, value: Any = ABSENT) -> bool:
        """A `return` inside a loop leaves that first, and goes on from there."""
        if jump == "return":
            value = detach(value, self.scope)
        self._targets[-1].exits.append(Exit(jump, self.builder.region, self.scope.variables, value))
        return False

    # Branches

    def _If(self, node: ast.If) -> bool:
        # A long chain of `elif`s on constants nests no deeper.
        while (condition := self.condition(node.test)) is False:
            if len(node.orelse) != 1 or not isinstance(node.orelse[0], ast.If):
                break
            node = node.orelse[0]
        return self._branch(
            node.test, condition, lambda: self._block(node.body), lambda: self._block(node.orelse)
        )

    def _branch(
        self,
        node: ast.AST,
        condition: bool | Tile,
        then: Callable[[], bool],
        otherwise: Callable[[], bool],
    ) -> bool:
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        outer, before = self.builder.region, self.scope.variables
        branch = self.builder.begin_if(condition._operand)
        exits = []
        for i, side in enumerate((then, otherwise)):
            self.builder.region, self.scope.variables = branch.region(i), dict(before)
            if side():
                exits.append(Exit("yield", branch.region(i), self.scope.variables))
        self.builder.region = outer
        self.locate(node)
        changed = {
            name: None
            for path in exits
            for name, value in path.variables.items()
            if value is not before.get(name, ABSENT)
        }
        junction = Junction(self.builder, branch, exits)
        self.scope.variables = before | junction.merge_variables(changed)
        junction.close()
        return bool(exits)

    # Loops

    def _While(self, node: ast.While) -> bool:
        def iteration(_: Op) -> bool:
            condition = self.condition(node.test)
            stays = self._branch(node.test, condition, lambda: True, lambda: self._exit("break"))
            return stays and self._block(node.body)

        return self._loop(node, self.builder.begin_loop, iteration)

    def _For(self, node: ast.For) -> bool:
        if (items := self.static_items(node.iter)) is not None:
            for item in items:
                self.assign(node.target, item)
                if not self._block(node.body):
                    return False
            return True

        span = self.evaluate(node.iter)
        self.locate(node.iter)
        if not isinstance(span, Range):
            raise TileTypeError(
                f"`for` runs over range(...) or ct.static_iter(...), not over {describe(span)}"
            )
        bounds = self.builder.range_bounds(
            *expect.tiles((span.start, span.stop, span.step), "range")
        )

        def iteration(loop: Op) -> bool:
            self.assign(node.target, Tile(self.builder.counter(loop)))
            return self._block(node.body)

        return self._loop(node, lambda: self.builder.begin_for(*bounds), iteration)

    def _loop(
        self, node: ast.For | ast.While, begin: Callable[[], Op], iteration: Callable[[Op], bool]
    ) -> bool:
        """The body first sees the constant extents of the arrays that it assigns.

        They may hold for the first iteration only, so code that they make wrong, such as a slice
        past the end, gets a second try without them.
        """
        before, assigned = self.scope.variables, assigned_names([node])
        general = {name: with_run_time_axes(before[name]) for name in assigned if name in before}
        if all(value is before[name] for name, value in general.items()):
            return self._build_loop(node, begin, iteration)

        begun = []

        def begin_noted() -> Op:
            begun.append(begin())
            return begun[-1]

        state = self.scope, list(self._targets), list(self._cleanups), self.builder.region
        try:
            return self._build_loop(node, begin_noted, iteration)
        except TileError as error:
            error.loc = error.loc or self.builder.location
            if not begun:
                raise
            self.scope, self._targets, self._cleanups, self.builder.region = state
            self.builder.discard(begun[-1])
            self.scope.variables = before | general
            with contextlib.suppress(TileError):
                return self._build_loop(node, begin, iteration)
            raise

    def _build_loop(
        self, node: ast.For | ast.While, begin: Callable[[], Op], iteration: Callable[[Op], bool]
    ) -> bool:
        counted = isinstance(node, ast.For)
        head = node.iter if isinstance(node, ast.For) else node.test
        assigned = assigned_names([node])
        outer, before = self.builder.region, self.scope.variables

        # A variable whose type changes cannot be carried. That is an error only if the body reads
        # it before assigning it, which shows when the body is built again without it. Likewise
        # for an array's constant extent that changes.
        while True:
            self.locate(head)
            loop = begin()
            carried = {
                name: self._carry(loop, name, before[name])
                for name in assigned
                if name in before and not isinstance(before[name], Unusable)
            }
            self.builder.region, self.scope.variables = loop.region(0), before | carried
            self._targets.append(_Target(len(self._cleanups), []))
            if iteration(loop):
                self._exit("continue")
            exits = self._targets.pop().exits
            self.builder.region = outer
            carrying = [p for p in exits if p.jump == "continue" or (counted and p.jump == "break")]
            revised = {}
            for name, value in carried.items():
                values = [value, *(path.variables[name] for path in carrying)]
                if problem := clash(f"`{name}`", values):
                    revised[name] = problem
                elif (general := with_common_axes(before[name], values)) is not before[name]:
                    revised[name] = general
            if not revised:
                break
            self.builder.discard(loop)
            before = before | revised

        self.locate(head)
        if counted:
            junction = Junction(self.builder, loop, exits, counted=True)
            unset = {name: before.get(name, maybe_unset(name)) for name in assigned}
            self.scope.variables = (
                before | unset | self._results_of_for(loop, junction, exits, carried)
            )
        else:
            for path in carrying:
                self.builder.terminate(path.region, "continue", _carried_out(path, carried))
            exits = [path for path in exits if path.jump != "continue"]
            junction = Junction(self.builder, loop, exits)
            goes_on = any(path.jump == "break" for path in exits)
            self.scope.variables = before | junction.merge_variables(assigned if goes_on else ())
        return self._after_loop(head, junction, exits, counted)

    def _carry(self, loop: Op, name: str, value: Any) -> Any:
        def carry(initial: Operand) -> Operand:
            argument = self.builder.carry(loop, initial)
            self.builder.suggest_name(argument, name)
            return argument

        return replace_operands(value, carry)

    def _results_of_for(
        self, loop: Op, junction: Junction, exits: list[Exit], carried: Variables
    ) -> Variables:
        count = len(operands_in(tuple(carried.values())))
        for path, operands in zip(exits, junction.operands, strict=True):
            operands += [None] * count if path.jump == "return" else _carried_out(path, carried)

        def results(name: str) -> Any:
            def result(like: Operand) -> Operand:
                added = self.builder.add_result(loop, like)
                self.builder.suggest_name(added, name)
                return added

            return replace_operands(carried[name], result)

        return {name: results(name) for name in carried}

    def _after_loop(
        self, node: ast.AST, junction: Junction, exits: list[Exit], counted: bool
    ) -> bool:
        """Ends the loop's paths. Those that left it to return, return now."""
        returns = [path.jump == "return" for path in exits]
        if not any(returns):
            junction.close()
            return counted or bool(exits)
        returned: bool | Tile = True
        if counted or not all(returns):
            flags = [Operand.literal(flag) for flag in returns]
            returned = Tile(junction.add_result(Operand.literal(False), flags, "returned"))
        value = junction.merge_values(f"what {self.code.name}() returns")
        junction.close()
        return self._branch(node, returned, lambda: self._exit("return", value), lambda: True)

    # Context managers

    def _With(self, node: ast.With) -> bool:
        outer = len(self._cleanups)
        self._enter(node)
        reaches_end = self._block(node.body)
        if reaches_end:
            self._clean_up(outer)
        del self._cleanups[outer:]
        return reaches_end

    def _enter(self, node: ast.With) -> None:
        for item in node.items:
            context = self.evaluate(item.context_expr)
            self.locate(item.context_expr)
            if not isinstance(context, ContextManager):
                raise TileTypeError(
                    f"`with` needs a call of a @contextmanager function, not {describe(context)}"
                )
            if context.entered:
                raise TileTypeError("A context manager can be entered only once; call it again")
            context.entered = True
            manager = Evaluator(self.progress, context.function, context.arguments)
            with self.progress.inlining(manager.code):
                value = manager._run_until_yield(manager.code.body)
            if value is ABSENT:
                manager.locate(manager.code.node)
                raise TileTypeError("A context manager must reach a `yield`")
            self._cleanups += manager._cleanups
            manager._cleanups = []
            if item.optional_vars is not None:
                self.assign(item.optional_vars, value)

    def _run_until_yield(self, statements: list[ast.stmt]) -> Any:
        """Gives the value yielded, and leaves all that follows in `_cleanups`."""
        for i, statement in enumerate(statements):
            expression = statement.value if isinstance(statement, ast.Expr) else None
            if isinstance(expression, ast.Yield):
                self._cleanups.append(_Cleanup(self, statements[i + 1 :]))
                return None if expression.value is None else self.evaluate(expression.value)
            if isinstance(statement, ast.With) and _yields_directly(statement):
                self._cleanups.append(_Cleanup(self, statements[i + 1 :]))
                self._enter(statement)
                return self._run_until_yield(statement.body)
            if not self._block([statement]):
                break
        return ABSENT

    def _clean_up(self, outer: int, value: Any = None) -> Any:
        """Leaves the context managers past the first `outer`. Closures stop reading them."""
        leaving = self._cleanups[outer:][::-1]
        for cleanup in leaving:
            with self.progress.inlining(cleanup.manager.code):
                cleanup.manager._block(cleanup.statements)
        for scope in dict.fromkeys(cleanup.manager.scope for cleanup in leaving):
            value = detach(value, scope)
            self.scope.variables = {
                name: detach(held, scope) for name, held in self.scope.variables.items()
            }
        return value

    def _clean_up_early(self, outer: int, value: Any = None) -> Any:
        """`_clean_up` on one path, while the others stay inside."""
        saved = {c.manager.scope: dict(c.manager.scope.variables) for c in self._cleanups[outer:]}
        value = self._clean_up(outer, value)
        for scope, variables in saved.items():
            scope.variables = variables
        return value


def _carried_out(path: Exit, carried: Variables) -> list[Operand | None]:
    return list(operands_in(tuple(path.variables[name] for name in carried)))


def _yields_directly(node: ast.With) -> bool:
    return any(
        _yields_directly(inner)
        if isinstance(inner, ast.With)
        else isinstance(inner, ast.Expr) and isinstance(inner.value, ast.Yield)
        for inner in node.body
    )
