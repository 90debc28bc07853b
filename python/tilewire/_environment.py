"""What this machine offers, for `tilewire info`."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from collections.abc import Iterator

from tilewire import _core

_PARTNERS = ("numpy", "ml_dtypes", "torch", "jax")
_HOPPER, _OLDEST_SM = 90, 80


def _packages() -> Iterator[str]:
    for name in _PARTNERS:
        try:
            yield f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"no {name}"


def _gpus() -> Iterator[tuple[str, str]]:
    try:
        yield "CUDA driver", "{}.{}".format(*_core.driver_version())
        found = [_core.gpu_properties(ordinal) for ordinal in range(_core.gpu_count())]
    except RuntimeError as error:
        yield "GPU", f"none. {error}"
        yield "PEs", "threads on the CPU"
        return
    for ordinal, gpu in enumerate(found):
        path = "TMA and WGMMA" if gpu.sm == _HOPPER else "the portable path"
        support = path if gpu.sm >= _OLDEST_SM else f"unsupported: older than sm_{_OLDEST_SM}"
        yield f"GPU {ordinal}", f"{gpu.name}, sm_{gpu.sm}, {gpu.sm_count} SMs, {support}"
    yield "PEs", "threads on the CPU; partitions of one GPU" + "; a GPU each" * (len(found) > 1)


def _nvrtc() -> str:
    try:
        return "{}.{}, {}".format(*_core.nvrtc_version())
    except RuntimeError as error:
        return f"none. {error}"


def _cache() -> str:
    try:
        return os.fsdecode(_core.cache_folder()) or "off"
    except (RuntimeError, ValueError) as error:
        return f"unknown. {error}"


def report() -> str:
    rows = [
        ("Tilewire", f"{_core.version}, {os.path.dirname(__file__)}"),
        ("Python", f"{platform.python_version()}, with {', '.join(_packages())}"),
        ("CPU", f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores"),
        *_gpus(),
        ("NVRTC", _nvrtc()),
        ("Cache", _cache()),
    ]
    return "\n".join(f"{label:<13}{text}" for label, text in rows)
