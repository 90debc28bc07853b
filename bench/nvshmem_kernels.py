"""Builds nvshmem_kernels.cu with nvcc, as NVSHMEM's users do, and launches its kernels."""

import ctypes
import functools
import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from pathlib import Path

import torch

from bench import nvshmem
from bench.bare_cuda import LaunchConfig, call_driver
from bench.row import Unavailable

SOURCE = Path(__file__).with_suffix(".cu")
BUILT = Path(__file__).parents[1] / "build" / "bench"
THREADS = 256


def build(sm: int) -> Path:
    """The linked cubin. NVSHMEM's headers take half a minute to compile, so it is kept."""
    recipe = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    cubin = BUILT / f"nvshmem-{nvshmem.version()}-sm_{sm}-{recipe}.cubin"
    if cubin.exists():
        return cubin
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        raise Unavailable("needs nvcc")
    BUILT.mkdir(parents=True, exist_ok=True)
    home = nvshmem.home()
    with tempfile.TemporaryDirectory(dir=BUILT) as folder:
        compiled, linked = Path(folder, "compiled.cubin"), Path(folder, "linked.cubin")
        for words in [
            ["-std=c++17", "-rdc=true", f"-I{home}/include", SOURCE, "-o", compiled],
            ["-dlink", compiled, f"-L{home}/lib", "-lnvshmem_device", "-o", linked],
        ]:
            subprocess.run([nvcc, f"-arch=sm_{sm}", "-cubin", *words], check=True)
        return linked.replace(cubin)


@functools.cache
def _module() -> c_void_p:
    major, minor = torch.cuda.get_device_capability()
    module = c_void_p()
    call_driver("cuModuleLoadData", byref(module), build(10 * major + minor).read_bytes())
    nvshmem.call("nvshmemx_cumodule_init", module)
    return module


def launcher(
    name: str, tile: torch.Tensor, rounds: int, gives_inbox: bool = False
) -> Callable[[], torch.Tensor]:
    """Collective: a call that runs this kernel on the current stream, and gives its `out`."""
    function = c_void_p()
    call_driver("cuModuleGetFunction", byref(function), _module(), name.encode())
    source, inbox = (nvshmem.empty(len(tile), tile.dtype) for _ in range(2))
    words, out = nvshmem.empty(2, torch.int64), torch.empty_like(tile)
    source.copy_(tile)
    inbox.fill_(torch.nan)
    words.zero_()
    values = *(c_void_p(each.data_ptr()) for each in (source, inbox, words, out)), c_int(rounds)

    def launch() -> torch.Tensor:
        config = LaunchConfig(
            (1, 1, 1), (THREADS, 1, 1), 0, torch.cuda.current_stream().cuda_stream
        )
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        call_driver("cuLaunchKernelEx", byref(config), function, pointers, None)
        return inbox if gives_inbox else out

    return launch
