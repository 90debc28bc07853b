"""Measures a case on PEs that are torchrun's processes. Each of them calls everything here."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import distributed

import tilewire as ct
from bench import code_notes, comm_kernels, host_clock, mode
from bench.case import Case, Contender, checked_row
from bench.gpu_clock import Stopwatch
from bench.partitions import MakeCase, poison, settle
from bench.row import Row, summary_of
from bench.timing import Timing, interleaved, seconds_of

COUNT = int(os.environ["WORLD_SIZE"])
ROUNDS = 11
TIMEOUT_S = 20


def label(name: str) -> str:
    return f"{name}, {COUNT} processes sharing one GPU"


@dataclasses.dataclass(eq=False)
class InPlace(Contender):
    """One whose result replaces its input. One more call, after `refill`, is what is checked."""

    refill: Callable[[], object] = lambda: None


class SharedStopwatch(Stopwatch):
    """Starts the processes together, and gives each the slowest's time and the same verdict."""

    def __init__(self, world: ct.comm.World, action: Callable[[], object]) -> None:
        meet = partial(ct.launch, world.stream, (1,), comm_kernels.barrier, ())
        super().__init__([(torch.cuda.current_stream(), action)], before=meet)

    def _attempt(self) -> tuple[float, bool]:
        distributed.barrier()
        seconds, was_held = super()._attempt()
        worst = torch.tensor([seconds, not was_held], dtype=torch.float64)
        distributed.all_reduce(worst, distributed.ReduceOp.MAX)
        return float(worst[0]), not worst[1]


def gathered(value: object) -> list[Any]:
    values: list[Any] = [None] * COUNT
    distributed.all_gather_object(values, value)
    return values


def measure(make_case: MakeCase, calls: int, in_graph: bool = True) -> Row:
    """A sample is so many `calls` in a row, and a figure is for one."""

    def time_case(world: ct.comm.World, case: Case) -> list[Timing]:
        actions = [_repeated(each, calls, in_graph) for each in case.contenders]
        poison(world, case)
        return _time(world, actions, calls)

    return _run(make_case, time_case)


def measure_loop(make_case: MakeCase) -> Row:
    """For contenders that are each one long kernel. A sample is one call."""

    def time_case(world: ct.comm.World, case: Case) -> list[Timing]:
        poison(world, case)
        return host_clock.timings_of(world, case, gathered)

    return _run(make_case, time_case)


def _run(make_case: MakeCase, time_case: Callable[[ct.comm.World, Case], list[Timing]]) -> Row:
    with ct.comm.init(mode.DEVICE, timeout=TIMEOUT_S) as world:
        case = make_case(world)
        notes = _warm_up(world, case)
        timings = time_case(world, case)
        for contender in case.contenders:
            if isinstance(contender, InPlace):
                contender.refill()
                settle(world)
                contender()
        settle(world)
        return _row_checked_by_all(case, timings, notes)


def _warm_up(world: ct.comm.World, case: Case) -> dict[str, object]:
    world.prepare(comm_kernels.barrier, ())
    settle(world)
    launches = code_notes.launches_of(case.ours)
    for peer in case.peers:
        settle(world)
        case.warm_up(peer)
        peer.error = next(filter(None, gathered(peer.error)), None)
    settle(world)
    return code_notes.notes_on(launches)


def _repeated(contender: Contender, calls: int, in_graph: bool) -> Callable[[], object]:
    def repeat() -> None:
        for _ in range(mode.counted(calls)):
            contender()

    if mode.REHEARSAL or not in_graph:
        return repeat
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        repeat()
    return graph.replay


def _time(world: ct.comm.World, actions: list[Callable[[], object]], calls: int) -> list[Timing]:
    def rehearse(action: Callable[[], object]) -> float:
        settle(world)  # As in a sample, no PE starts before all have ended the last.
        return seconds_of(action)

    if mode.REHEARSAL:
        return interleaved(rehearse, actions, ROUNDS)

    def sample(watch: Stopwatch) -> float:
        seconds = watch.sample()
        world.synchronize()  # Raises what the kernels reported.
        return seconds / calls

    return interleaved(sample, [SharedStopwatch(world, action) for action in actions], ROUNDS)


def _row_checked_by_all(case: Case, timings: list[Timing], notes: dict[str, object]) -> Row:
    try:
        mine: Row | str = checked_row([case], timings, notes)
    except AssertionError as error:
        mine = summary_of(error)
    rows = gathered(mine)
    for pe, row in enumerate(rows):
        if isinstance(row, str):
            raise AssertionError(f"on PE {pe}: {row}")
    by_peer = zip(*(row.comparisons for row in rows), strict=True)
    comparisons = [next((each for each in found if each.error), found[0]) for found in by_peer]
    return dataclasses.replace(rows[0], comparisons=comparisons)
