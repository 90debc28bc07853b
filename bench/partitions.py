"""Measures a case on PEs that share one GPU.

While a kernel waits for a PE, that PE must not load code, free memory or wait for the device. So
the work goes in stages, between which the GPU is idle, and all is loaded before the first sample.
Results are checked once the world has ended.
"""

import threading
from collections.abc import Callable

import torch

import tilewire as ct
from bench import code_notes, host_clock, mode
from bench.case import Case, Contender, checked_row
from bench.gpu_clock import Lane, Stopwatch
from bench.row import Row
from bench.timing import Timing, interleaved, seconds_of

ROUNDS, BUDGET_S = 15, 1.0
TIMEOUT_S = 10

MakeCase = Callable[[ct.comm.World], Case]


def label(name: str, pes: int) -> str:
    return f"{name}, {pes} PEs sharing one GPU"


def settle(world: ct.comm.World) -> None:
    world.synchronize()
    world.barrier()


def poison(world: ct.comm.World, case: Case) -> None:
    for contender in case.contenders:
        contender.poison()
    settle(world)


def measure(pes: int, make_case: MakeCase, calls: int, timeout_s: float = TIMEOUT_S) -> Row:
    """Every PE calls `make_case`. A sample is so many `calls` in a row, and a figure is for one.

    Eight Python threads cannot launch as fast as short kernels run. So each PE captures its calls
    in a graph, and the first replays and times them all. The timeout bounds the others' wait.
    """
    lanes: dict[int, list[Lane]] = {}
    one_at_a_time = threading.Lock()

    def time_case(world: ct.comm.World, case: Case) -> list[Timing]:
        if not mode.REHEARSAL:
            with one_at_a_time:
                lanes[world.my_pe] = [_capture(each, calls) for each in case.contenders]
            settle(world)
        poison(world, case)
        if mode.REHEARSAL:
            return interleaved(seconds_of, case.contenders, ROUNDS)
        timings = _replay(world, list(lanes.values()), calls) if world.my_pe == 0 else []
        world.barrier()
        return timings

    return _run(pes, make_case, time_case, timeout_s)


def measure_loop(pes: int, make_case: MakeCase) -> Row:
    """For contenders that are each one long kernel. A sample is one call."""
    posted = [0.0] * pes

    def time_case(world: ct.comm.World, case: Case) -> list[Timing]:
        def gathered(seconds: float) -> list[float]:
            posted[world.my_pe] = seconds
            world.barrier()
            return posted

        poison(world, case)
        return host_clock.timings_of(world, case, gathered)

    return _run(pes, make_case, time_case, TIMEOUT_S)


def _run(
    pes: int,
    make_case: MakeCase,
    time_case: Callable[[ct.comm.World, Case], list[Timing]],
    timeout_s: float,
) -> Row:
    def main(world: ct.comm.World) -> tuple[Case, list[Timing], dict[str, object]]:
        case = make_case(world)
        notes = _warm_up(world, case)
        return case, time_case(world, case), notes

    if not mode.REHEARSAL:
        torch.cuda.synchronize()
    results = ct.comm.run(main, n_pes=pes, device=mode.DEVICE, timeout=timeout_s)
    return checked_row([case for case, _, _ in results], *results[0][1:])


def _warm_up(world: ct.comm.World, case: Case) -> dict[str, object]:
    settle(world)
    launches = code_notes.launches_of(case.ours) if world.my_pe == 0 else case.ours()
    settle(world)
    notes = code_notes.notes_on(launches or [])
    for peer in case.peers:
        settle(world)
        case.warm_up(peer)
    settle(world)
    return notes


def _capture(contender: Contender, calls: int) -> Lane:
    # `torch.cuda.graph` would take a stream of its own, wait for the device and free memory.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for _ in range(calls):
            contender()
    finally:
        graph.capture_end()
    return torch.cuda.current_stream(), graph.replay


def _replay(world: ct.comm.World, lanes_of_pes: list[list[Lane]], calls: int) -> list[Timing]:
    watches = [Stopwatch(lanes) for lanes in zip(*lanes_of_pes, strict=True)]

    def sample(watch: Stopwatch) -> float:
        seconds = watch.sample()
        world.synchronize()  # Raises what the kernels reported.
        return seconds / calls

    return interleaved(sample, watches, ROUNDS, BUDGET_S)
