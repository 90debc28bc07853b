"""A private daemon of NVIDIA's Multi-Process Service, which lets processes share a GPU at once."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.row import Unavailable

CONTROL = "nvidia-cuda-mps-control"
TIMEOUT_S = 10


def _tell(command: str, variables: dict[str, str]) -> str:
    options = {"env": {**os.environ, **variables}, "timeout": TIMEOUT_S}
    return subprocess.run(
        [CONTROL], input=command + "\n", capture_output=True, text=True, **options
    ).stdout


def is_serving() -> bool:
    """For a process that has a context. One that cannot reach the daemon silently does without."""
    return _tell("get_server_list", {}).strip().isdigit()


@contextlib.contextmanager
def daemon(gpu: str, clients: int) -> Iterator[dict[str, str]]:
    """Serves `gpu`, and gives the variables with which a client takes an equal share of it."""
    # Not under TMPDIR, whose path may be too long for a socket's.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        pipes, logs = Path(folder, "pipes"), Path(folder, "logs")
        pipes.mkdir()
        logs.mkdir()
        private = {"CUDA_MPS_PIPE_DIRECTORY": str(pipes), "CUDA_MPS_LOG_DIRECTORY": str(logs)}
        # Into a file, since the daemon would hold a pipe open.
        with (logs / "start").open("w+") as said:
            environment = {**os.environ, **private, "CUDA_VISIBLE_DEVICES": gpu}
            streams = {"stdin": subprocess.DEVNULL, "stdout": said, "stderr": said}
            if subprocess.run([CONTROL, "-d"], env=environment, **streams).returncode:
                raise Unavailable(f"needs MPS, which does not start: {Path(said.name).read_text()}")
        try:
            yield {
                **private,
                "CUDA_VISIBLE_DEVICES": "0",  # Clients count among the daemon's GPUs.
                "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(100 // clients),
                # All clients take theirs from one pool.
                "CUDA_DEVICE_MAX_CONNECTIONS": "8",
            }
        finally:
            try:
                _tell("quit", private)
            except subprocess.TimeoutExpired:
                _tell("quit -t 1", private)  # This does not wait for a client that hangs.
