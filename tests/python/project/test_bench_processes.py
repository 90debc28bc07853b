"""The benchmark's groups whose PEs are torchrun's processes, and the MPS daemon that two need."""

import importlib.util
import json
import os
from pathlib import Path

import pytest

from bench import __main__ as command
from bench import mps
from bench.row import Unavailable

# It notes each call, and fails to start for GPU 7.
CONTROL = """#!/bin/sh
[ "$1" = -d ] && said="-d $CUDA_VISIBLE_DEVICES" || read -r said
echo "$said $CUDA_MPS_PIPE_DIRECTORY" >>"$0.calls"
[ "$said" != "-d 7" ] || { echo "no such GPU"; exit 1; }
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Puts a mock in the place of MPS's control program, and reads what it has been told."""
    (tmp_path / mps.CONTROL).write_text(CONTROL)
    (tmp_path / mps.CONTROL).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return lambda: (tmp_path / f"{mps.CONTROL}.calls").read_text().splitlines()


def test_the_daemon_is_private_and_quits_after_an_error(calls):
    with pytest.raises(KeyboardInterrupt), mps.daemon("3", 4) as variables:
        pipes = variables["CUDA_MPS_PIPE_DIRECTORY"]
        assert Path(pipes).is_dir()
        raise KeyboardInterrupt
    assert calls() == [f"-d 3 {pipes}", f"quit {pipes}"]
    assert variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "25"
    assert not Path(pipes).exists()


def test_a_daemon_that_does_not_start_says_why(calls):
    with pytest.raises(Unavailable, match="no such GPU"), mps.daemon("7", 2):
        pass
    assert len(calls()) == 1


def test_rehearses_rows_under_torchrun(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    words = ["nccl", "--rehearse", f"--json={tmp_path}/out", "-k=1 x 8192", "-k=matmul"]
    status, results = command.main(words), json.loads((tmp_path / "out").read_text())
    assert (status, len(results["rows"])) == (0, 3), results
