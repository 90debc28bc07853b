"""Whether a symmetric allocation slows down beside many others, on two CPU PEs."""

import numpy as np

import tilewire as ct
from bench import mode
from bench.row import Comparison, Row
from bench.timing import interleaved, seconds_of

PES, TIMED, OTHERS = 2, 500, 6000
TARGET = 1 / 2


def allocate(world: ct.comm.World, state: str, count: int) -> float:
    """The seconds for one allocation, beside `count` arrays in that state."""
    if state == "registered":
        others = [world.register(row) for row in np.zeros((count, 4), np.int32)]
    else:
        others = [world.empty(8, ct.int32) for _ in range(count)]
    if state == "dropped by one PE" and world.my_pe == 0:
        others.clear()
    timed = mode.counted(TIMED)

    def allocate_all() -> None:
        for _ in range(timed):
            world.empty(8, ct.int32)

    return seconds_of(allocate_all) / timed


def compare(state: str) -> Row:
    def slowest(count: int) -> float:
        return max(ct.comm.run(allocate, PES, "cpu", (state, count)))

    crowded, alone = interleaved(slowest, [mode.counted(OTHERS), 0], rounds=5)
    return Row(crowded.median, [Comparison("beside none", alone.median, TARGET)], crowded.note())


ROWS = {
    f"allocation beside {OTHERS} arrays, {state}": lambda state=state: compare(state)
    for state in ("alive", "dropped by one PE", "registered")
}
