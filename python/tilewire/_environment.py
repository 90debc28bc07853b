"""What this machine offers, for `tilewire info`."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from tilewire import _core
from tilewire.comm import _launchers, _mpi_library

_PARTNERS = ("numpy", "ml_dtypes", "torch", "jax", "mpi4py")
_HOPPER, _OLDEST_SM = 90, 80


def _packages() -> Iterator[str]:
    for name in _PARTNERS:
        try:
            yield f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"no {name}"


def _gpus() -> Iterator[tuple[str, str]]:
    try:
        _core.has_gpu()
    except RuntimeError as error:
        yield "GPU", f"unusable. {error}"
        yield "PEs", 'threads or processes on the CPU, only with device="cpu"'
        return
    try:
        yield "CUDA driver", "{}.{}".format(*_core.driver_version())
        found = [_core.gpu_properties(ordinal) for ordinal in range(_core.gpu_count())]
    except RuntimeError as error:
        yield "GPU", f"none. {error}"
        yield "PEs", "threads or processes on the CPU"
        return
    for ordinal, gpu in enumerate(found):
        path = "TMA and WGMMA" if gpu.sm == _HOPPER else "the portable path"
        support = path if gpu.sm >= _OLDEST_SM else f"unsupported: older than sm_{_OLDEST_SM}"
        yield f"GPU {ordinal}", f"{gpu.name}, sm_{gpu.sm}, {gpu.sm_count} SMs, {support}"
    yield (
        "PEs",
        "threads or processes on the CPU; partitions of one GPU"
        + "; a GPU each" * (len(found) > 1),
    )


def _nvrtc() -> str:
    try:
        return "{}.{}, {}".format(*_core.nvrtc_version())
    except RuntimeError as error:
        return f"none. {error}"


def _nvshmem() -> str:
    try:
        version, path, ships_lto_ir = _core.nvshmem_version()
        linker = "nvJitLink {}.{}".format(*_core.linker_version())
    except RuntimeError as error:
        return f"none. Only GPUs on several machines need it. {error}"
    source = "LTO-IR library" if ships_lto_ir else "headers, with no GPU-initiated networking"
    return f"{version}, {path}; {linker} links it from its {source}"


def _launcher() -> str:
    try:
        place = _launchers.find_place()
    except ValueError as error:
        return f"unknown. {error}"
    if place is None:
        return "none. Under torchrun, mpirun or srun each process is a PE"
    return f"{place.launcher}: this is PE {place.pe} of {place.n_pes}"


def _mpi() -> str:
    try:
        place = _launchers.find_place()
    except ValueError:
        place = None
    try:
        return "{}, {}".format(*_mpi_library.find(place.launcher if place else ""))
    except RuntimeError as error:
        return f"none. {error}"


def _torch() -> str:
    if importlib.util.find_spec("torch") is None:
        return "none. Only torchrun and process groups need it"
    return "torch.distributed can start a job, and its store can join several machines"


def _cache() -> str:
    try:
        folder = os.fsdecode(_core.cache_folder())
    except (RuntimeError, ValueError) as error:
        return f"unknown. {error}"
    if not folder:
        return "off"
    existing = next(path for path in (Path(folder), *Path(folder).parents) if os.path.lexists(path))
    advice = "Set CUDA_TILE_CACHE_DIR to a folder of your own"
    if existing != Path(folder) and os.path.isdir(existing):
        if os.access(existing, os.W_OK | os.X_OK):
            return f"{folder}, not made yet"
        return f"unused: {folder} cannot be made in {existing}. {advice}"
    try:
        if _core.is_cache_shared():
            return f"{folder}. Its first use will close it to its group, and delete its kernels"
    except (RuntimeError, ValueError) as error:
        return f"unused: {error}. {advice}"
    return folder if os.access(folder, os.W_OK) else f"{folder}, read-only"


def report() -> str:
    rows = [
        ("Tilewire", f"{_core.version}, {os.path.dirname(__file__)}"),
        ("Python", f"{platform.python_version()}, with {', '.join(_packages())}"),
        ("CPU", f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores"),
        *_gpus(),
        ("NVRTC", _nvrtc()),
        ("Launcher", _launcher()),
        ("MPI", _mpi()),
        ("NVSHMEM", _nvshmem()),
        ("torch", _torch()),
        ("Cache", _cache()),
    ]
    return "\n".join(f"{label:<13}{text}" for label, text in rows)
