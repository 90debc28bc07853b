"""Whether this process measures, or only rehearses the rows with tiny shapes on the CPU."""

import os

VARIABLE = "TILEWIRE_BENCH_REHEARSAL"
REHEARSAL = os.getenv(VARIABLE) == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"


def sized(extent: int) -> int:
    """In a rehearsal a long axis shrinks to a multiple of 16, and most stay unlike each other."""
    return 16 * extent.bit_length() if REHEARSAL and extent > 256 else extent


def counted(count: int) -> int:
    """For batches, heads and repetitions."""
    return min(count, 3) if REHEARSAL else count
