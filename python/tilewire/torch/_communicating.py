"""The operators that communicate. Each takes a team's two numbers as its last arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewire import ops
from tilewire._language.teams import WORLD
from tilewire.comm import Team
from tilewire.ops._autocast import POLICIES, Policy
from tilewire.torch._derivatives import NOTHING, Derivatives, product_rule
from tilewire.torch._local import like_first, matmul_op, outer_products, product_dtype
from tilewire.torch._registration import TEAM, define, numbers_of, team_numbered


def define_joint(
    name: str,
    parameters: str,
    fake: Callable[..., Any],
    derivatives: Derivatives | Callable[..., Any] | None = None,
    *,
    run: Callable[..., Any] | None = None,
    results: str = "Tensor",
    autocast: Policy | None = None,
) -> Any:
    """`run` takes the parameters and `team=`. It defaults to the operation of that name."""
    function = run or getattr(ops, name)

    def with_team(*args: Any) -> Any:
        return function(*args[:-2], team=team_numbered(name, args[-2], args[-1], args[0]))

    signature = f"{name}({parameters}, {TEAM}) -> {results}"
    return define(signature, with_team, fake, derivatives, autocast)


def _rows(x: Tensor, count: int) -> Tensor:
    return x.new_empty((count, *x.shape[1:]))


def _product(a: Tensor, b: Tensor, rows: int) -> Tensor:
    return a.new_empty((rows, *a.shape[1:-1], b.shape[1]), dtype=product_dtype(a))


def fake_all_gather_matmul(a: Tensor, b: Tensor, _team: int, pes: int) -> Tensor:
    return _product(a, b, a.shape[0] * pes)


def fake_matmul_reduce_scatter(a: Tensor, b: Tensor, _team: int, pes: int) -> Tensor:
    return _product(a, b, a.shape[0] // pes)


def fake_matmul_all_reduce(a: Tensor, b: Tensor, *_: int) -> Tensor:
    return _product(a, b, a.shape[0])


def _of_a_sum(adjoint: Callable[..., Tensor]) -> Derivatives:
    def gradients(grad: Tensor, _wanted: Any, _x: None, op: str, *team: int) -> tuple[Tensor]:
        return (adjoint(grad, *team) if op == "sum" else _no_gradient(grad, op),)

    def tangent(operator: Any, tangents: Any, x: Tensor, op: str, *team: int) -> Any:
        if op != "sum":
            _refuse_gradient(x, op)
        return product_rule(operator, tangents, x, op, *team)

    return Derivatives(gradients, tangent, keeps=NOTHING)


def _refuse_gradient(_grad: Tensor, op: str) -> Tensor:
    raise NotImplementedError(f'a reduction over PEs has a gradient for op="sum", not for {op!r}')


# An operator, so that it fails when a backward pass runs, and not when one is traced.
_no_gradient = define("_no_gradient(Tensor grad, str op) -> Tensor", _refuse_gradient, like_first)

all_reduce_op: Any = define_joint(
    "all_reduce",
    "Tensor x, str op",
    like_first,
    _of_a_sum(lambda grad, *team: all_reduce_op(grad, "sum", *team)),
)
all_gather_op: Any = define_joint(
    "all_gather",
    "Tensor x",
    lambda x, _, pes: _rows(x, x.shape[0] * pes),
    Derivatives(
        lambda grad, _wanted, _x, *team: (_reduce_scatter(grad, "sum", *team),), keeps=NOTHING
    ),
)
_reduce_scatter: Any = define_joint(
    "reduce_scatter",
    "Tensor x, str op",
    lambda x, _op, _, pes: _rows(x, x.shape[0] // pes),
    _of_a_sum(all_gather_op),
)
_all_to_all: Any = define_joint(
    "all_to_all",
    "Tensor x",
    like_first,
    Derivatives(lambda grad, _wanted, _x, *team: (_all_to_all(grad, *team),), keeps=NOTHING),
)


def _uneven_gradients(grads: Any, _: Any, x: Tensor, counts: Tensor, _rows: int, *team: int) -> Any:
    return _uneven_all_to_all(grads[0], _all_to_all(counts, *team), x.shape[0], *team)[:1]


_uneven_all_to_all = define_joint(
    "uneven_all_to_all",
    "Tensor x, Tensor counts, SymInt rows",
    lambda x, counts, rows, *_: (_rows(x, rows), like_first(counts)),
    Derivatives(_uneven_gradients),
    run=lambda x, counts, rows, team: ops.all_to_all(
        x, counts, team=team, out=_rows(x, rows).zero_()
    ),
    results="(Tensor, Tensor)",
)


def gather_gradients(grad: Tensor, wanted: Any, a: Tensor, b: Tensor, *team: int) -> Any:
    """The gathered rows are gathered again, which is cheaper than keeping them."""
    return (
        matmul_reduce_scatter_op(grad, b.T, *team) if wanted[0] else None,
        outer_products(all_gather_op(a, *team), grad) if wanted[1] else None,
    )


def scatter_gradients(grad: Tensor, wanted: Any, a: Tensor, b: Tensor, *team: int) -> Any:
    if not wanted[1]:
        return all_gather_matmul_op(grad, b.T, *team) if wanted[0] else None, None
    if not wanted[0]:
        return None, outer_products(a, all_gather_op(grad, *team))
    of_a, gathered = _all_gather_matmul_with_rows(grad, b.T, *team)
    return of_a, outer_products(a, gathered)


def local_gradients(grad: Tensor, wanted: Any, a: Tensor, b: Tensor) -> Any:
    return (
        matmul_op(grad, b.T) if wanted[0] else None,
        outer_products(a, grad) if wanted[1] else None,
    )


all_gather_matmul_op = define_joint(
    "all_gather_matmul",
    "Tensor a, Tensor b",
    fake_all_gather_matmul,
    Derivatives(gather_gradients),
)


def _multiply_and_keep(a: Tensor, b: Tensor, team: Team) -> tuple[Tensor, Tensor]:
    gathered = _rows(a, a.shape[0] * team.n_pes)
    return ops.all_gather_matmul(a, b, team=team, out_gathered=gathered), gathered


def _gradients_with_rows(grads: Any, wanted: Any, a: Tensor, b: Tensor, *team: int) -> Any:
    of_a, of_b = gather_gradients(grads[0], wanted, a, b, *team)
    return of_a + _reduce_scatter(grads[1], "sum", *team) if wanted[0] else None, of_b


def _tangents_with_rows(_: Any, tangents: Any, a: Tensor, b: Tensor, *team: int) -> Any:
    of_a = torch.zeros_like(a) if tangents[0] is None else tangents[0]
    return product_rule(all_gather_matmul_op, tangents, a, b, *team), all_gather_op(of_a, *team)


_all_gather_matmul_with_rows = define_joint(
    "all_gather_matmul_with_rows",
    "Tensor a, Tensor b",
    lambda a, b, _, pes: (_product(a, b, a.shape[0] * pes), _rows(a, a.shape[0] * pes)),
    Derivatives(_gradients_with_rows, _tangents_with_rows),
    run=_multiply_and_keep,
    results="(Tensor, Tensor)",
    autocast=POLICIES["all_gather_matmul"],
)
matmul_reduce_scatter_op = define_joint(
    "matmul_reduce_scatter",
    "Tensor a, Tensor b",
    fake_matmul_reduce_scatter,
    Derivatives(scatter_gradients),
)
matmul_all_reduce_op = define_joint(
    "matmul_all_reduce",
    "Tensor a, Tensor b",
    fake_matmul_all_reduce,
    Derivatives(
        lambda grad, wanted, a, b, *team: local_gradients(
            all_reduce_op(grad, "sum", *team), wanted, a, b
        )
    ),
)


def all_reduce(x: Tensor, op: str = "sum", *, team: Any = WORLD) -> Tensor:
    """`tilewire.ops.all_reduce`. A sum has a gradient."""
    return all_reduce_op(x, op, *numbers_of("all_reduce", team))


def all_gather(x: Tensor, *, team: Any = WORLD) -> Tensor:
    """`tilewire.ops.all_gather`, with a gradient."""
    return all_gather_op(x, *numbers_of("all_gather", team))


def reduce_scatter(x: Tensor, op: str = "sum", *, team: Any = WORLD) -> Tensor:
    """`tilewire.ops.reduce_scatter`. A sum has a gradient."""
    return _reduce_scatter(x, op, *numbers_of("reduce_scatter", team))


def all_to_all(
    x: Tensor, counts: Tensor | None = None, *, max_rows: int | None = None, team: Any = WORLD
) -> Any:
    """`tilewire.ops.all_to_all`, with a gradient.

    With `counts`, the result has `max_rows` rows, and those that nothing filled are zero.
    """
    number, pes = numbers_of("all_to_all", team)
    if counts is None:
        return _all_to_all(x, number, pes)
    rows = pes * x.shape[0] if max_rows is None else max_rows
    return _uneven_all_to_all(x, counts, rows, number, pes)
