"""Times a kernel that loops for milliseconds on every PE, with nothing enqueued behind it.

While commands wait behind running kernels in more than two streams of a GPU, a fence at system
scope takes twice as long. An event is such a command, so events would distort a latency.
"""

import time
from collections.abc import Callable, Sequence

import torch

import tilewire as ct
from bench import mode
from bench.case import Case, Contender
from bench.timing import Timing, interleaved

ROUNDS = 15


def timings_of(
    world: ct.comm.World, case: Case, gathered: Callable[[float], Sequence[float]]
) -> list[Timing]:
    """Every PE calls this. `gathered` gives each of them the values of all."""

    def sample(contender: Contender) -> float:
        world.barrier()
        start = time.perf_counter()
        contender()
        if not mode.REHEARSAL:
            torch.cuda.current_stream().synchronize()
        seconds = time.perf_counter() - start
        world.synchronize()  # Raises what the kernels reported.
        # The kernels end together, and only the last to start has not waited for another's launch.
        return min(gathered(seconds))

    return interleaved(sample, case.contenders, ROUNDS)
