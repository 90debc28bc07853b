"""A decoding step of examples/llama in a CUDA graph, on the whole GPU and on PEs that share it."""

import contextlib
from functools import cache, partial

import torch

import tilewire as ct
from bench import mode, partitions
from bench.case import Case, Contender, close_to, copy_of
from bench.llama_step import LLAMA_1B, LLAMA_8B, TOLERANCE, Model, Step
from bench.row import Comparison, Row

PES, CONTEXT = 4, 1024
COPY_TARGET, MOST_COST_OF_PES = 0.88, 1.12
COPIED_BYTES = 1 << 16 if mode.REHEARSAL else 1 << 30
# For the 1B shape, by a graph of kernels with dependent launch.
BEST_PUBLISHED_SECONDS = {"H100": 980e-6, "H200": 795e-6}


@cache
def on_one_pe(model: Model, batch: int, context: int, target: float | None) -> Row:
    step = Step(model, batch, context, 1, 1)

    def make_case(world: ct.comm.World) -> Case:
        copy = copy_of(COPIED_BYTES, target)
        copy.scale = step.bytes / (2 * COPIED_BYTES)
        theirs = Contender("torch's operators", lambda: step.by_torch()[0])
        return Case(step.ours(world, 0), close_to(theirs.action, TOLERANCE), copy, theirs)

    row = partitions.measure(1, make_case, calls=2)
    return row.with_rate("TB/s", step.bytes / 1e12).with_rate("tokens/s", batch)


def small() -> Row:
    row = on_one_pe(LLAMA_1B, 1, 128, None)
    name = "" if mode.REHEARSAL else torch.cuda.get_device_name()
    published = (seconds for card, seconds in BEST_PUBLISHED_SECONDS.items() if card in name)
    row.comparisons[:0] = (Comparison("the best published", each, 1.0) for each in published)
    return row


def large(batch: int) -> Row:
    return on_one_pe(LLAMA_8B, batch, CONTEXT, COPY_TARGET)


def on_several_pes(batch: int) -> Row:
    alone = Comparison("the same on one PE", large(batch).seconds, 1 / MOST_COST_OF_PES)
    step = Step(LLAMA_8B, batch, CONTEXT, PES, PES)
    expected = cache(step.by_torch)

    def make_case(world: ct.comm.World) -> Case:
        me, ours = world.my_pe, step.ours(world, world.my_pe)

        def over_link() -> torch.Tensor:
            with contextlib.nullcontext() if mode.REHEARSAL else world.emulate_link():
                return ours()

        check = close_to(lambda: expected()[me], TOLERANCE)
        return Case(ours, check, Contender("the same under the emulated link", over_link))

    row = partitions.measure(PES, make_case, calls=2)
    row.comparisons.insert(0, alone)
    return row.with_rate("TB/s", step.bytes / 1e12).with_rate("tokens/s", batch)


LARGE = {f"a token of Llama-8B's shape, batch {n}, {CONTEXT} keys": n for n in (1, 16)}
ROWS = {
    "a token of Llama-3.2-1B's shape, batch 1, 128 keys": small,
    **{name: partial(large, batch) for name, batch in LARGE.items()},
    **{partitions.label(name, PES): partial(on_several_pes, n) for name, n in LARGE.items()},
}
