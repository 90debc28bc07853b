"""A decoding step of examples/llama, beside torch's operators and its symmetric all-reduce."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, distributed

import tilewire as ct
from bench import mode, processes
from bench.case import Case, Contender, close_to
from bench.groups.llama import CONTEXT, LARGE
from bench.groups.symmetric import THEIRS, group, symmetric
from bench.llama_step import LLAMA_8B, TOLERANCE, Step
from bench.row import Row


def through_the_host(parts: Sequence[Tensor]) -> Tensor:
    distributed.all_reduce(total := parts[0].float().cpu())
    return total.to(parts[0])


def decoding(batch: int) -> Row:
    def make_case(world: ct.comm.World) -> Case:
        step = Step(LLAMA_8B, batch, CONTEXT, world.n_pes, 1)
        step.shares[0].layers[0].o.mul_(1 + world.my_pe / 2)  # The processes drew the same.
        (expected,) = step.by_torch(through_the_host)
        buffer = None if mode.REHEARSAL else symmetric((batch, LLAMA_8B.width))

        def one_shot(parts: Sequence[Tensor]) -> Tensor:
            out = torch.empty_like(parts[0])
            return THEIRS.one_shot_all_reduce_copy_out(buffer, parts[0], "sum", group(), out)

        all_reduce = through_the_host if mode.REHEARSAL else one_shot
        return Case(
            step.ours(world, 0),
            close_to(lambda: expected, TOLERANCE),
            Contender("torch, with one_shot_all_reduce", lambda: step.by_torch(all_reduce)[0], 1.0),
        )

    return processes.measure(make_case, calls=1).with_rate("tokens/s", batch)


ROWS = {processes.label(name): partial(decoding, batch) for name, batch in LARGE.items()}
