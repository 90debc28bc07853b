"""`export_kernel`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Literal

from tilewire import _core, _kernel
from tilewire._errors import TileUnsupportedFeatureError
from tilewire.compilation._aliasing import aliasing_of
from tilewire.compilation._arguments import arguments_for
from tilewire.compilation._mangling import mangle_kernel_name
from tilewire.compilation._signature import KernelSignature


@dataclass(frozen=True)
class ExportedKernel:
    """What `cuLaunchKernel` needs to be told of one kernel in a cubin."""

    symbol: str
    threads: int
    shared_bytes: int
    persistent: bool  # Any number of thread blocks along x share the grid, instead of one each.
    source: str = field(repr=False)  # CUDA C++, which shows the parameters


def export_kernel(
    kernel: _kernel.kernel,
    signatures: Sequence[KernelSignature],
    output_file: IO[bytes] | str | bytes | os.PathLike[str],
    *,
    gpu_code: str | None = None,
    output_format: str,
    bytecode_version: str | None = None,
    debug_info: Literal["full", "line", "none"] = "line",
) -> tuple[ExportedKernel, ...]:
    """Writes a cubin for `gpu_code`, such as "sm_90", that holds a kernel for each signature.

    It needs NVRTC but no GPU. `output_format` must be "cubin"; `bytecode_version` is ignored.
    `debug_info` keeps all that a debugger needs and turns optimisation off, or keeps only the
    source's lines, or nothing.
    """
    if debug_info not in ("full", "line", "none"):
        raise ValueError(f'debug_info must be "full", "line" or "none", not {debug_info!r}')
    if output_format == "tileir_bytecode":
        raise TileUnsupportedFeatureError(
            'Tilewire does not compile through Tile IR, so it has no bytecode; export a "cubin"'
        )
    if output_format != "cubin":
        raise ValueError(f'output_format must be "cubin", not {output_format!r}')
    if gpu_code is None:
        raise ValueError('A cubin is for one architecture: pass gpu_code, such as "sm_90"')
    if not isinstance(kernel, _kernel.kernel):
        raise TypeError(f"Expected a function decorated with @ct.kernel, not {kernel!r}")

    target = _core.Target(gpu_code)
    kernels: dict[str, _core.Kernel] = {}
    for signature in signatures:
        symbol = signature.symbol or mangle_kernel_name(kernel._function.__name__, signature)
        if symbol in kernels:
            raise ValueError(f"Two signatures have the symbol {symbol!r}")
        code = kernel._build_ir(arguments_for(kernel, signature.parameters), target)
        kernels[symbol] = code.with_aliasing(aliasing_of(signature.parameters))
    if not kernels:
        raise ValueError("There is nothing to export: pass at least one signature")

    cubin, programs = _core.compile_module(
        list(kernels.items()), target, _kernel.current_timeout(), debug_info
    )
    if isinstance(output_file, str | bytes | os.PathLike):
        with open(output_file, "wb") as file:
            file.write(cubin)
    else:
        output_file.write(cubin)
    return tuple(
        ExportedKernel(p.entry, p.threads, p.shared_bytes, p.persistent, p.source) for p in programs
    )
