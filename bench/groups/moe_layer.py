"""`ops.moe`, beside its two grouped GEMMs alone on rows that are already there."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch

import tilewire as ct
from bench import partitions, tensors
from bench.case import Case, Contender
from bench.mode import DEVICE, REHEARSAL, sized
from bench.row import Row
from bench.tensors import empty, noise, product
from tilewire import ops

CHOICES, CHECKED_TOKENS, EAGER_CALLS = 8, 4, 3
TARGETS = {4096: 0.9, 128: 0.85}  # by the tokens of a PE


class Model(NamedTuple):
    width: int
    inner: int
    experts: int


MODELS = Model(7168, 2048, 256), Model(2048, 768, 128)


@lru_cache(1)
def weights_of(model: Model) -> tuple[torch.Tensor, torch.Tensor]:
    experts, width, inner = 16 if REHEARSAL else model.experts, *map(sized, model[:2])
    gate_up, down = noise(experts, width, 2 * inner), noise(experts, inner, width)
    return gate_up.mul_(width**-0.5), down.mul_(inner**-0.5)


def measure(model: Model, pes: int, tokens: int, how: str) -> Row:
    (gate_up, down), count = weights_of(model), sized(tokens)
    x = noise(pes, count, down.shape[2])
    ids = torch.rand((pes, count, len(down)), device=DEVICE).topk(CHOICES).indices
    shares = 0.5 + torch.rand(ids.shape, device=DEVICE)
    offsets = ids.flatten().bincount(minlength=len(down)).view(pes, -1).cumsum(1).int()
    rows_of_pes = offsets[:, -1].tolist()

    def expected(me: int, token: int) -> torch.Tensor:
        gate, up = product(x[me, token], gate_up[ids[me, token]]).chunk(2, 1)
        hidden = torch.nn.functional.silu(gate) * up
        return shares[me, token] @ product(hidden[:, None], down[ids[me, token]])[:, 0]

    def make_case(world: ct.comm.World) -> Case:
        me = world.my_pe
        first, second = gate_up.chunk(pes)[me], down.chunk(pes)[me]
        rows, hidden = (noise(rows_of_pes[me], width) for width in (x.shape[2], down.shape[1]))
        outs = empty(len(rows), first.shape[2]), torch.empty_like(rows)
        arguments = x[me], ids[me], shares[me], first, second, count
        ours = partial(ops.moe, *arguments, max_rows=max(rows_of_pes), out=torch.empty_like(x[me]))

        def alone() -> torch.Tensor:
            ops.grouped_matmul(rows, first, offsets[me], out=outs[0])
            return ops.grouped_matmul(hidden, second, offsets[me], out=outs[1])

        def check(result: torch.Tensor) -> None:
            some = torch.linspace(0, count - 1, CHECKED_TOKENS).long().tolist()
            tensors.assert_close(result[some], torch.stack([expected(me, t) for t in some]))
            if not result.isfinite().all():
                raise AssertionError("some tokens have no result")

        def timed(action: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
            calls = EAGER_CALLS if how == "eager" else 1
            return lambda: [action() for _ in range(calls)][-1]

        link = Contender("itself under the emulated link", partial(over_link, world, ours))
        return Case(
            timed(ours),
            check,
            Contender("its two grouped GEMMs alone", timed(alone), TARGETS[tokens], scale=1),
            *([] if how == "eager" or REHEARSAL else [link]),
        )

    if how == "eager":
        return partitions.measure_loop(pes, make_case).per(EAGER_CALLS)
    return partitions.measure(pes, make_case, calls=1)


def over_link(world: ct.comm.World, action: Callable[[], torch.Tensor]) -> torch.Tensor:
    with world.emulate_link():
        return action()


ROWS = {
    partitions.label(f"moe of width {model.width}, {tokens} tokens a PE, {how}", pes): partial(
        measure, model, pes, tokens, how
    )
    for model in MODELS
    for tokens in TARGETS
    for pes in (4, 8)
    for how in ("in a graph", "eager")
}
