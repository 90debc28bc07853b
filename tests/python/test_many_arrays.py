"""What an array costs does not grow with the number of those that are alive."""

import gc
import time

import numpy as np
import pytest
from test_world import run

import tilewire as ct

FEW, MANY = 200, 6000


def seconds_for(make, count):
    """Of this thread alone, and the least of three, so that a busy machine changes little."""
    times = []
    for _ in range(3):
        start = time.thread_time()
        for _ in range(count):
            make()
        times.append(time.thread_time() - start)
    return min(times)


@pytest.mark.parametrize("others", ["kept", "dropped by one PE", "registered"])
def test_an_allocation_takes_no_time_for_the_others(device, others):
    def main(world):
        allocate = lambda: world.empty(8, ct.int32)
        alone = seconds_for(allocate, FEW)
        if others == "registered":
            rows = pools[world.my_pe]
            arrays = [world.register(rows[row]) for row in range(MANY)]
        else:
            arrays = [allocate() for _ in range(MANY)]
        if others == "dropped by one PE" and world.my_pe == 0:
            arrays.clear()
        gc.collect()
        return seconds_for(allocate, FEW) / alone

    pools = [device.zeros((MANY, 4), np.int32) for _ in range(2)]
    assert max(run(device, main)) < 3
