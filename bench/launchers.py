"""How many worker processes some groups need, and what starts them."""

import contextlib
import dataclasses
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from bench import mps
from bench.row import Unavailable
from tilewire import _core

# The machine's own name may not resolve.
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
GPUS_IN_A_REHEARSAL = 2


@dataclasses.dataclass(frozen=True)
class Launcher:
    """What goes before the worker's own command, and the worker's environment variables."""

    command: list[str]
    variables: dict[str, str]


def _require_program(name: str) -> None:
    if not shutil.which(name):
        raise Unavailable(f"needs {name}")


def _count_gpus() -> int:
    try:
        count = _core.gpu_count()
    except RuntimeError as error:
        raise Unavailable(f"needs at least two GPUs. {error}") from None
    if count < 2:
        raise Unavailable("needs at least two GPUs")
    return count


@contextlib.contextmanager
def launcher_for(
    place: str, processes: int | None, mpirun: Sequence[str], rehearses: bool, only_lists: bool
) -> Iterator[Launcher]:
    """Raises `Unavailable` if something is missing."""
    first_gpu = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if place in ("cpu", "gpu"):
        # The rows with several PEs are defined on partitions of one GPU.
        yield Launcher([], {"CUDA_VISIBLE_DEVICES": first_gpu})
    elif only_lists:
        yield Launcher([], {"WORLD_SIZE": str(processes or GPUS_IN_A_REHEARSAL)})
    elif place == "mpi":
        _require_program(mpirun[0])
        yield Launcher([*mpirun, "-n", str(processes)], {})
    else:
        if not find_spec("torch"):
            raise Unavailable("needs torch")
        processes = processes or (GPUS_IN_A_REHEARSAL if rehearses else _count_gpus())
        command = [*TORCHRUN, f"--nproc-per-node={processes}", "--no-python"]
        variables = {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        }
        if place == "mps" and not rehearses:
            _require_program(mps.CONTROL)
            with mps.daemon(first_gpu, processes) as shares:
                yield Launcher(command, variables | shares)
        else:
            yield Launcher(command, variables)
