"""`ct.inspect`: what the CUDA back end makes of a kernel."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field

from tilewire import _core, _kernel
from tilewire._errors import Location
from tilewire.comm._options import MAX_PES


@dataclass(frozen=True)
class Remark:
    """A fast path that a line missed, and why."""

    filename: str | None
    line: int | None
    text: str

    def __str__(self) -> str:
        return self.text if self.filename is None else f"{self.filename}:{self.line}: {self.text}"


@dataclass(frozen=True)
class Inspection:
    """A kernel at each stage of its compile, and what it takes of an SM."""

    ir: str = field(repr=False)
    lowered_ir: str = field(repr=False)  # with layouts, shared memory and warp roles
    source: str = field(repr=False)  # CUDA C++
    ptx: str = field(repr=False)  # empty if the kernel is linked with NVSHMEM
    cubin: bytes = field(repr=False)
    log: str = field(repr=False)  # of NVRTC and ptxas
    entry: str  # the kernel's symbol
    threads: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    remarks: tuple[Remark, ...]


def inspect(
    kernel: _kernel.kernel,
    args: tuple[object, ...],
    arch: str = "sm_90a",
    *,
    n_pes: int | None = None,
) -> Inspection:
    """Compiles a kernel as a launch with `args` would. It needs NVRTC but no GPU.

    The arrays may be on the host. "sm_90a" is Hopper with TMA and WGMMA; "sm_90" and every other
    architecture get the portable path. Inside `comm.run` it compiles for that world, and with
    `n_pes` for a world of so many GPUs.
    """
    if not isinstance(arch, str):
        raise TypeError(f'arch must be a name such as "sm_90a", not {arch!r}')
    arguments, target = _core.describe(kernel, args), _core.target_in_world(arch)
    if n_pes is not None:
        if not 1 <= operator.index(n_pes) <= MAX_PES:
            raise ValueError(f"n_pes must be from 1 to {MAX_PES}, not {n_pes}")
        target = _core.Target(arch, n_pes, system_scope=True)
    code = kernel._build_ir(arguments, target, target.n_pes)
    code = code.with_aliasing(_core.find_aliasing(kernel, args, code))
    fields = _kernel.compile_ir(code, _core.narrow_target(kernel, args, code, target)).report()
    remarks = tuple(_remark(*remark) for remark in fields.pop("remarks"))
    return Inspection(**fields, remarks=remarks)


def _remark(location: Location | None, text: str) -> Remark:
    if location is None:
        return Remark(None, None, text)
    return Remark(location.filename, location.line, text)
