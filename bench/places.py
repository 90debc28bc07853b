"""Where a worker runs: what it needs, what it says of the machine, and when it must end."""

import atexit
import importlib
import os
import platform
from types import ModuleType

from bench import mode, mps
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

    def is_root(self) -> bool:
        return True

    def seed(self) -> None:
        """Gives the next row the same data in every run and in every process."""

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

    def seed(self) -> None:
        needed("torch").manual_seed(0)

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
        if mpi.COMM_WORLD.size == 1 and (must_run or mode.REHEARSAL):
            raise Unavailable("needs the mpirun of the MPI that mpi4py loads; see --mpirun")
        name, version = mpi.get_vendor()
        cores = mpi.COMM_WORLD.allgather(sorted(os.sched_getaffinity(0)))
        return f"{name} {'.'.join(map(str, version))}, with processes on the cores {cores}"

    def is_root(self) -> bool:
        return self.rank == 0

    def recover(self, has_failed: bool) -> bool:
        return not has_failed  # The other process may be anywhere in the row.


class Gpus(Gpu):
    """One of torchrun's processes, which meet through gloo."""

    rank = int(os.getenv("RANK", "0"))

    def describe(self, must_run: bool) -> str:
        torch = needed("torch")
        if must_run and torch.cuda.is_available():
            torch.cuda.set_device(self.rank % torch.cuda.device_count())
            torch.cuda.synchronize()  # This makes the context, by which a world chooses its GPU.
        machine = super().describe(must_run)
        if torch.distributed.is_torchelastic_launched():
            torch.distributed.init_process_group("gloo")
            atexit.register(torch.distributed.destroy_process_group)
        return f"{os.environ['WORLD_SIZE']} processes: {machine}"

    def is_root(self) -> bool:
        return self.rank == 0

    def recover(self, has_failed: bool) -> bool:
        return not has_failed and super().recover(has_failed)


class Mps(Gpus):
    def describe(self, must_run: bool) -> str:
        machine = super().describe(must_run)
        if not must_run:
            return machine
        # One process asks: of several at once, the daemon leaves some without an answer.
        answer = [self.is_root() and mps.is_serving()]
        needed("torch").distributed.broadcast_object_list(answer)
        if not answer[0]:
            raise Unavailable("needs MPS, whose daemon has started no server")
        sms = needed("torch").cuda.get_device_properties().multi_processor_count
        return f"{machine}, under MPS with {sms} SMs each"


PLACES = {"cpu": Place, "gpu": Gpu, "mpi": Mpi, "gpus": Gpus, "mps": Mps}
