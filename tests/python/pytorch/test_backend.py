"""The backend of torch.distributed. A job checks many things, since each imports torch anew."""

import os
import signal
import sys
import types

import pytest
from folders import JOBS, ROOT
from launchers import run_together

import tilewire as ct

torch = pytest.importorskip("torch")
_transfers = pytest.importorskip("tilewire._distributed._transfers")
_loopback = pytest.importorskip("tilewire._distributed._loopback")


def run_job(device, size, folder, *parts):
    command = [sys.executable, JOBS / "torch_backend.py", device, folder / "store", *parts]
    shared = {
        "WORLD_SIZE": str(size),
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join([str(JOBS.parent), *sys.path]),
    }
    return run_together([command] * size, [{**shared, "RANK": str(rank)} for rank in range(size)])


def assert_right(endings):
    print(endings[0].output)  # the time of each step, for `pytest -rP`
    for ending in endings:
        assert ending.status == 0, "\n".join(each.output for each in endings)
        assert "this rank is right" in ending.output


def test_four_processes_on_the_cpu(tmp_path):
    parts = "collective", "call", "training", "example", "faults"
    *survivors, killed = run_job("cpu", 4, tmp_path, *parts)
    assert_right(survivors)
    assert killed.status == -signal.SIGKILL, killed.output


def test_inductor_fuses_collectives_with_matmuls(tmp_path):
    assert_right(run_job("cpu", 2, tmp_path, "fusion"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with a GPU")
@pytest.mark.parametrize("part", ["collective", "call", "training", "fusion"])
def test_two_processes_that_share_a_gpu(tmp_path, part):
    assert_right(run_job("cuda", 2, tmp_path, part))


def test_transfers_need_no_kernel_of_torchs():
    """Those of CUDA tensors, here on the CPU."""
    views = [
        lambda x: x[1:],
        lambda x: x.T,
        lambda x: x.conj(),
        lambda x: x.conj().imag,
        lambda x: torch._neg_view(x),
        lambda x: torch._neg_view(x).conj()[:, ::2],
    ]
    whole = torch.randn(4, 5, dtype=torch.complex64)

    def main(world):
        for view in views:
            if world.my_pe == 0:
                _transfers.send(world, view(whole), 1)
                _transfers.send(world, view(whole).resolve_conj().resolve_neg().contiguous(), 1)
                continue
            plain = torch.zeros(view(whole).shape, dtype=view(whole).dtype)
            for target in plain, view(torch.zeros_like(whole)):
                with torch.profiler.profile(
                    activities=[torch.profiler.ProfilerActivity.CPU]
                ) as profile:
                    _transfers.recv(world, target, 0)
                assert "aten::copy_" not in {event.name for event in profile.events()}
                assert torch.equal(target, view(whole))

    ct.comm.run(main, 2, "cpu")


def test_a_rank_sends_to_itself_as_on_a_gpu():
    def submit(job, _results, _inputs):
        job()
        return types.SimpleNamespace(wait=lambda _timeout: True)

    loopback, x = _loopback.Loopback(submit), torch.arange(6.0).view(2, 3)
    first, second = torch.zeros(3, 2), torch.zeros(6, 2)
    early = loopback.post(first, sends=False)
    with pytest.raises(torch.distributed.DistBackendError, match="both the isend and the irecv"):
        early.wait()
    works = [early, loopback.post(x.T, sends=True), loopback.post(-x, sends=True)]
    works.append(loopback.post(second[:, 1], sends=False))
    assert all(work.wait() for work in works)
    assert torch.equal(first, x.T) and second.tolist() == [[0, -i] for i in range(6)]
    loopback.post(x, sends=True)
    with pytest.raises(torch.distributed.DistBackendError, match="sent itself 24 bytes"):
        loopback.post(x[0], sends=False)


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
