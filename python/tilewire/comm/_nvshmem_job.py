"""The end of a process whose kernels have joined NVSHMEM's PEs."""

from __future__ import annotations

import atexit
import os
import sys
import traceback

from tilewire import _core


@atexit.register
def _leave() -> None:
    """A program that launched nothing after a failed kernel must not end as if all were well."""
    try:
        _core.leave_nvshmem_world(ends_nvshmem=False)
    except Exception as error:
        traceback.print_exception(error.with_traceback(None))
        sys.stdout.flush()
        os._exit(1)  # An exit handler has no other way to change the status.
