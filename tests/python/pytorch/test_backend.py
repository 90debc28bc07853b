"""The backend of torch.distributed. One job checks everything, since each imports torch anew."""

import os
import signal
import sys

import pytest
from folders import JOBS, ROOT
from launchers import run_together

torch = pytest.importorskip("torch")


def run_job(device, size, folder):
    command = [sys.executable, JOBS / "torch_backend.py", device, folder / "store"]
    shared = {
        "WORLD_SIZE": str(size),
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join([str(JOBS.parent), *sys.path]),
    }
    return run_together([command] * size, [{**shared, "RANK": str(rank)} for rank in range(size)])


def assert_right(endings):
    for ending in endings:
        assert ending.status == 0, "\n".join(each.output for each in endings)
        assert "this rank is right" in ending.output


def test_four_processes_on_the_cpu(tmp_path):
    *survivors, killed = run_job("cpu", 4, tmp_path)
    assert_right(survivors)
    assert killed.status == -signal.SIGKILL, killed.output


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with a GPU")
def test_two_processes_that_share_a_gpu(tmp_path):
    assert_right(run_job("cuda", 2, tmp_path))


def test_the_entry_point_alone_registers_it(tmp_path):
    (declared,) = (ROOT / "pyproject.toml").read_text().split('."torch.backends"]\n')[1:]
    (metadata := tmp_path / "entry-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: entry\nVersion: 1\n")
    entry = declared.splitlines()[0].replace('"', "")
    (metadata / "entry_points.txt").write_text(f"[torch.backends]\n{entry}\n")
    program = (
        "import sys, torch, torch.distributed as dist\n"
        "assert 'tilewire' not in sys.modules\n"
        "dist.init_process_group('tilewire', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.all_reduce(x := torch.ones(1))\n"
        "print(dist.group.WORLD.name(), x.item())"
    )
    path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    (ending,) = run_together([[sys.executable, "-c", program]], [path])
    assert (ending.status, ending.output) == (0, "tilewire 1.0\n")
