"""How a kernel that has no channel learns that the members have made the same call."""

from __future__ import annotations

from typing import Any

import tilewire as ct

DISAGREEMENT = "the PEs disagree on the operation, or on its shapes, dtypes or options"


def check_agreement(signature: int, team: Any) -> None:
    """For the kernels that hold collectives, and so have equal grids. One block calls it."""
    highest = ct.comm.all_reduce(
        ct.astile((signature, -signature), dtype=ct.int32), "max", team=team
    )
    ct.assert_(ct.sum(highest) == 0, DISAGREEMENT)
