"""Where a worker runs: what it needs, what it says of the machine, and when it must end."""

import importlib
import os
import platform
from types import ModuleType

from bench import mode
from bench.row import Unavailable


def needed(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"needs {name}: {error}") from None


class Place:
    def describe(self, must_run: bool) -> str:
        """Raises `Unavailable` if something is missing."""
        pinned = os.getenv("OPENBLAS_CORETYPE")
        note = f" with OPENBLAS_CORETYPE={pinned}, which may slow it" if pinned else ""
        cores = len(os.sched_getaffinity(0))
        return f"{cores} {platform.machine()} cores, NumPy {needed('numpy').__version__}{note}"

    def speaks(self) -> bool:
        return True

    def recover(self, has_failed: bool) -> bool:
        """Tidies up after a row, and says whether this process can run another."""
        return True


class Gpu(Place):
    def describe(self, must_run: bool) -> str:
        torch = needed("torch")
        if not must_run:
            return f"PyTorch {torch.__version__} on the CPU"
        if not torch.cuda.is_available():
            raise Unavailable("needs a GPU, and PyTorch built for CUDA")
        return (
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
            f"TILEWIRE_SYSTEM_SCOPE={os.getenv('TILEWIRE_SYSTEM_SCOPE')}"
        )

    def recover(self, has_failed: bool) -> bool:
        if mode.REHEARSAL:
            return True
        try:
            needed("torch").cuda.synchronize()
            needed("torch").cuda.empty_cache()
        except RuntimeError:
            return False
        return True


class Mpi(Place):
    rank = 0

    def describe(self, must_run: bool) -> str:
        mpi = needed("mpi4py.MPI")
        self.rank = mpi.COMM_WORLD.rank
        if mpi.COMM_WORLD.size == 1:
            raise Unavailable("needs the mpirun of the MPI that mpi4py loads; see --mpirun")
        name, version = mpi.get_vendor()
        cores = mpi.COMM_WORLD.allgather(sorted(os.sched_getaffinity(0)))
        return f"{name} {'.'.join(map(str, version))}, with processes on the cores {cores}"

    def speaks(self) -> bool:
        return self.rank == 0

    def recover(self, has_failed: bool) -> bool:
        return not has_failed  # The other process may be anywhere in the row.


PLACES = {"cpu": Place, "gpu": Gpu, "mpi": Mpi}
