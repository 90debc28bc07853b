"""Worlds whose PEs are processes on GPUs. Where there are too few GPUs, they share one."""

import importlib.util
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
from example_sizes import SMALL
from folders import JOBS, TESTS
from job_checks import BECAUSE, FAULTS, GPU_SUITE, assert_channels_pass, assert_tests_pass, broad
from launchers import find_program, open_mpi, run_together, slurm_tasks, torchrun
from world_checks import wait_for

import tilewire as ct

FOREIGN, KILL, AFFINITY = (
    JOBS / f"{name}.py" for name in ("foreign_memory", "gpu_kill", "gpu_affinity")
)


@pytest.mark.parametrize(
    ("launcher", "names"),
    [(open_mpi, ["ring_all_reduce"]), broad(open_mpi, list(SMALL)), broad(torchrun, list(SMALL))],
    ids=["one", "open_mpi", "torchrun"],
)
def test_the_examples_are_right_on_two_processes(gpu, launcher, names):
    ending = launcher([GPU_SUITE, "examples", *names], processes=2)
    assert ending.status == 0, ending.output
    right = re.findall(r"PE (\d) on cuda.*?right", ending.output)
    assert sorted(right) == sorted("01" * len(names)), ending.output


@pytest.mark.parametrize(
    ("launcher", "tests"),
    [
        (open_mpi, "comm/test_collectives.py::test_a_barrier_releases_and_acquires"),
        broad(torchrun, "comm/test_access.py"),
        broad(open_mpi, "comm/test_flags.py"),
        broad(open_mpi, "comm/test_collectives.py"),
    ],
)
def test_the_communication_tests_pass(gpu, launcher, tests, pytestconfig):
    assert_tests_pass(pytestconfig, launcher, TESTS / tests)


def test_channels_join_two_processes(gpu):
    assert_channels_pass(open_mpi, "cuda", "handles")


def test_a_killed_process_leaves_nothing_behind(gpu):
    start = time.time()
    survivor, killed = slurm_tasks(2, [KILL])
    assert survivor.status == 0, survivor.output
    assert killed.status == -signal.SIGKILL, killed.output
    held = re.findall(r"^held (.*)", killed.output, re.MULTILINE)
    assert "/memfd:tilewire (deleted)" in held
    files = [file for file in map(Path, held) if file.is_file() and file.parts[1] != "proc"]
    assert [file for file in files if file.stat().st_ctime > start] == []


@pytest.mark.parametrize("fault", ["is interrupted", "is interrupted on the host"])
def test_ctrl_c_ends_a_wait_after_init(gpu, fault):
    innocent, interrupted = slurm_tasks(2, [FAULTS, fault, "init", 1000, "cuda"])
    assert interrupted.status == -signal.SIGINT, interrupted.output
    assert innocent.status == 1
    assert BECAUSE + "it was interrupted" in innocent.output


@pytest.mark.parametrize("wait", ["synchronize", "close"])
def test_ctrl_c_can_be_caught_in_a_world_of_one(gpu, wait):
    with ct.comm.init("cuda", timeout=1000) as world:
        ct.launch(world.stream, (1,), wait_for, (world.zeros(1, ct.int32), 1))
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            getattr(world, wait)()
        if wait == "synchronize":
            with pytest.raises(KeyboardInterrupt):  # It is the world's failure from now on.
                world.barrier()


def test_a_process_is_pinned_near_its_gpu(gpu, tmp_path):
    if gpu.name == "host_gpu":
        pytest.skip("needs a GPU on the PCI bus")
    processors = os.sched_getaffinity(0)
    if not 1 < len(processors) == os.cpu_count():
        pytest.skip("needs several processors, and to be free to use them all")
    (tmp_path / "near").write_text(f"{max(processors)}\n")
    private_mounts = [find_program("unshare"), "--mount", "--map-root-user"]
    if run_together([[*private_mounts, "true"]])[0].status != 0:
        pytest.skip("needs to make user and mount namespaces")
    (ending,) = run_together([[*private_mounts, sys.executable, AFFINITY, tmp_path / "near"]])
    assert ending.status == 0, ending.output
    assert re.findall(r"runs on (.*)", ending.output) == [f"[{max(processors)}]"] * 2, ending.output


@pytest.mark.parametrize("handles", ["the usual", "fabric"])
def test_memory_from_the_driver_is_registered(gpu, handles, monkeypatch):
    if handles == "fabric":
        if gpu.name != "host_gpu":
            pytest.skip("only the emulator can be given fabric handles")
        monkeypatch.setenv("TILEWIRE_HOST_GPU_FABRIC", "1")
        monkeypatch.setenv("TILEWIRE_HOST_GPU_DEVICES", "2")
    for ending in slurm_tasks(2, [FOREIGN, "driver"]):
        assert ending.status == 0 and "this PE is right" in ending.output, ending.output


@pytest.mark.parametrize("library", ["torch", "nvshmem", "nccl"])
def test_another_librarys_memory_is_registered(gpu, library):
    if gpu.name == "host_gpu":
        pytest.skip(f"needs a real GPU, which alone {library} can use")
    for module in ["torch", "nvidia", *([] if library == "torch" else [f"nvidia.{library}"])]:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs PyTorch with NVIDIA's wheels, but there is no {module}")
    ending = torchrun([FOREIGN, library], processes=2)
    assert ending.status == 0, ending.output
    assert ending.output.count("this PE is right") == 2
