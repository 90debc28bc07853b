"""Programs that import `nvshmem.core.device.tile`, with nvshmem4py and without."""

import os
import sys

import pytest
from folders import JOBS, ROOT
from launchers import run_together

RUN = sys.executable, "-m", "tilewire", "run"


def run_two(gpu, case, folder, **variables):
    if gpu.name != "host_gpu":
        pytest.importorskip("nvidia.nvshmem")
        variables.setdefault("NVSHMEM_REMOTE_TRANSPORT", "none")
    commands = [[*RUN, JOBS / "nvshmem_program.py", case, rank, folder] for rank in range(2)]
    return run_together(commands, [variables] * 2)


def test_a_plain_launch_joins_nvshmems_pes(gpu, tmp_path):
    for ending in run_two(gpu, "work", tmp_path):
        assert ending.status == 0, ending.output
        assert "this PE has ended" in ending.output


def test_it_reaches_unmapped_pes_through_nvshmem(gpu, tmp_path):
    if "TILEWIRE_LIBNVSHMEM" not in os.environ:
        pytest.skip("linking with the real NVSHMEM is slow, and test_network.py has it")
    for case in "one_sends", "collectives":
        (folder := tmp_path / case).mkdir()
        for ending in run_two(gpu, case, folder, TILEWIRE_UNMAPPED_PEERS="1"):
            assert ending.status == 0, ending.output


@pytest.mark.parametrize("case", ["wait_in_vain", "wait_in_vain_and_finalize"])
def test_a_wait_in_vain_ends_and_fails_the_program(gpu, case, tmp_path):
    endings = run_two(gpu, case, tmp_path, TILEWIRE_NVSHMEM_TIMEOUT="0.3")
    (failed,) = (ending for ending in endings if ending.status == 1)
    assert "CommTimeoutError" in failed.output
    assert "flag[0] >= 1" in failed.output
    assert "nvshmem_program.py" in failed.output


def test_without_nvshmem4py_the_kernels_are_checked_on_the_cpu():
    (ending,) = run_together([[*RUN, "--check", ROOT / "examples/nvshmem/ring.py"]])
    assert ending.status == 0, ending.output
    assert ending.output.count("is right") == 4
