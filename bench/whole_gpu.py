"""Measures a case on the whole GPU."""

from collections.abc import Callable

import torch

import tilewire as ct
from bench import code_notes, mode, tensors
from bench.case import Case, checked_row
from bench.gpu_clock import Stopwatch
from bench.row import Row
from bench.timing import interleaved, seconds_of

BYTES_THAT_FLUSH_L2 = 256 << 20
ROUNDS, BUDGET_S = 40, 1.0


def launcher(
    grid: tuple[int, ...], kernel: ct.kernel, *args: object, result: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """A launch on the current stream, which returns the argument that it fills."""
    stream = None if mode.REHEARSAL else torch.cuda.current_stream()

    def launch() -> torch.Tensor:
        ct.launch(stream, grid, kernel, args)
        return result

    return launch


def measure(case: Case) -> Row:
    notes = code_notes.notes_on(code_notes.launches_of(case.ours))
    for peer in case.peers:
        case.warm_up(peer)
    for contender in case.contenders:
        contender.poison()
    if mode.REHEARSAL:
        return checked_row([case], interleaved(seconds_of, case.contenders, ROUNDS), notes)
    flush = tensors.empty(BYTES_THAT_FLUSH_L2, dtype=torch.uint8).zero_
    stream = torch.cuda.current_stream()
    watches = [Stopwatch([(stream, each)], before=flush) for each in case.contenders]
    return checked_row([case], interleaved(Stopwatch.sample, watches, ROUNDS, BUDGET_S), notes)
