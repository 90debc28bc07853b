"""The link that PEs which share a GPU can emulate."""

from __future__ import annotations

import math
from dataclasses import dataclass

# An H100 in an NVSwitch system: what TMA sends to a peer, and a flag's time on the way.
NVLINK_BYTES_PER_SECOND = 350e9
NVLINK_LATENCY_SECONDS = 822e-9
SMS_OF_AN_H100 = 132


@dataclass(frozen=True)
class Link:
    """What `world.emulate_link` emulates."""

    latency: float
    """In seconds, one way."""
    bandwidth: float
    """In bytes a second, that one PE can send, and fetch."""

    def __post_init__(self) -> None:
        # A wait lingers with no deadline, so none of these may make that endless.
        if not 0 <= self.latency <= 1:
            raise ValueError(f"latency must be from 0 to 1 second, not {self.latency!r}")
        if not 1e6 <= self.bandwidth <= math.inf:
            raise ValueError(
                f"bandwidth must be 1e6 bytes a second or more, not {self.bandwidth!r}"
            )


def nvlink_for(sm_count: int) -> Link:
    """An H100's, scaled to a PE with so many SMs."""
    return Link(NVLINK_LATENCY_SECONDS, NVLINK_BYTES_PER_SECOND * sm_count / SMS_OF_AN_H100)
