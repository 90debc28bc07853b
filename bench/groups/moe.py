"""`ops.moe_dispatch` and `ops.moe_combine`, beside a copy of the bytes that they must move."""

from collections.abc import Callable
from functools import partial

import torch

import tilewire as ct
from bench import partitions, tensors
from bench.case import Case, close_to, copy_of
from bench.mode import DEVICE, sized
from bench.row import Row
from tilewire import ops

WIDTH, EXPERTS, CHOICES = 7168, 256, 8
PREFILL, DECODING = 4096, 128
# A token's first elements are the digits of its number. bfloat16 holds each exactly.
BASE = 256


class Batch:
    """Every PE's tokens, each with its experts drawn evenly."""

    def __init__(self, pes: int, tokens: int) -> None:
        self.x = tensors.noise(pes, tokens, sized(WIDTH))
        numbers = torch.arange(pes * tokens, device=DEVICE).view(pes, tokens)
        self.x[..., 0], self.x[..., 1] = numbers // BASE, numbers % BASE
        self.ids = torch.rand((pes, tokens, EXPERTS), device=DEVICE).topk(CHOICES).indices
        self.weights = 0.5 + torch.rand(self.ids.shape, device=DEVICE)
        self.counts = self.ids.flatten().bincount(minlength=EXPERTS).view(pes, -1)
        self.most_rows = int(self.counts.sum(1).max())
        # On average, a PE reads its tokens and writes their rows, or the reverse.
        self.moved_bytes = (1 + CHOICES) * self.x[0].nbytes

    def dispatch(self, me: int) -> ops.Dispatched:
        mine = self.x[me], self.ids[me], self.weights[me]
        return ops.moe_dispatch(*mine, self.counts.shape[1], len(mine[0]), max_rows=self.most_rows)

    def check_dispatched(self, me: int, result: tuple[torch.Tensor, torch.Tensor]) -> None:
        """An expert's rows may come in any order."""
        (rows, offsets), counts, tokens = result, self.counts[me], self.x.flatten(0, 1)
        tensors.assert_close(offsets, counts.cumsum(0), 0)
        rows = rows[: int(counts.sum())]
        numbers = (rows[:, 0].long() * BASE + rows[:, 1].long()).clamp(0, len(tokens) - 1)
        tensors.assert_close(rows, tokens[numbers], 0)
        experts = me * len(counts) + torch.repeat_interleave(counts)
        wanted, choices = torch.nonzero(self.ids.flatten(0, 1) // len(counts) == me, as_tuple=True)
        chosen = self.ids.flatten(0, 1)[wanted, choices]
        pairs = experts * len(tokens) + numbers, chosen * len(tokens) + wanted
        if not torch.equal(*(each.sort().values for each in pairs)):
            raise AssertionError("an expert has other tokens than those that chose it")


Half = tuple[Callable[[], object], Callable[..., None]]


def dispatching(batch: Batch, me: int) -> Half:
    def ours() -> tuple[torch.Tensor, torch.Tensor]:
        dispatched = batch.dispatch(me)
        return dispatched.rows, dispatched.offsets

    return ours, partial(batch.check_dispatched, me)


def combining(batch: Batch, me: int) -> Half:
    """The experts leave their rows as they are."""
    dispatched, x = batch.dispatch(me), batch.x[me]
    ours = partial(ops.moe_combine, dispatched.rows, dispatched, out=torch.empty_like(x))
    check = close_to(lambda: x[:, 2:] * batch.weights[me].sum(1, keepdim=True))
    return ours, lambda result: check(result[:, 2:])  # The digits would loosen the tolerance.


def measure(half: Callable[[Batch, int], Half], pes: int, tokens: int) -> Row:
    batch, is_prefill = Batch(pes, sized(tokens)), tokens == PREFILL

    def make_case(world: ct.comm.World) -> Case:
        peer = copy_of(batch.moved_bytes // 2, 0.8 if is_prefill else None)
        partitions.settle(world)
        return Case(*half(batch, world.my_pe), peer)

    row = partitions.measure(pes, make_case, calls=3 if is_prefill else 20)
    return row.with_rate("TB/s in all", pes * batch.moved_bytes / 1e12)


ROWS = {
    partitions.label(f"{name}, {tokens} tokens a PE", pes): partial(measure, half, pes, tokens)
    for tokens in (PREFILL, DECODING)
    for pes in (4, 8)
    for name, half in [("moe_dispatch", dispatching), ("moe_combine", combining)]
}
