"""Says whether the kernels that a call launches got the fast paths."""

import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import tilewire as ct
from bench import mode

Launch = tuple[ct.kernel, tuple[object, ...]]


def launches_of(action: Callable[[], object]) -> list[Launch]:
    """Calls `action`. Other threads may launch meanwhile, but only one may be in here."""
    launches: list[Launch] = []
    launch, me = ct.launch, threading.current_thread()

    def recording(
        stream: Any, grid: Any, kernel: ct.kernel, args: tuple[object, ...], **options: bool
    ) -> None:
        if threading.current_thread() is me:
            launches.append((kernel, args))
        launch(stream, grid, kernel, args, **options)

    with mock.patch.object(ct, "launch", recording):
        action()
    return launches


def notes_on(launches: list[Launch]) -> dict[str, object]:
    if mode.REHEARSAL or not launches:
        return {}
    name = "sm_{}{}".format(*torch.cuda.get_device_capability())
    arch = "sm_90a" if name == "sm_90" else name
    # A whole model makes hundreds of launches, of a few kinds.
    kinds = {(kernel, kernel._describe(args)): (kernel, args) for kernel, args in launches}
    codes = [ct.inspect(*each, arch=arch) for each in kinds.values()]
    notes: dict[str, object] = {"registers": max(code.registers for code in codes)}
    if spilled := sum(code.spilled_bytes for code in codes):
        notes["spilled bytes"] = spilled
    if any("wgmma.mma_async" in code.ptx for code in codes):
        notes["WGMMA"] = "serialised" if any("serializ" in code.log for code in codes) else "yes"
        notes["TMA"] = "yes" if any("cp.async.bulk.tensor" in code.ptx for code in codes) else "no"
    return notes
