"""The programs in jobs/ that several tests start, and what they must print."""

import re

import pytest
from folders import JOBS
from pe_checks import PES

SUITE, GPU_SUITE, FAULTS = (JOBS / f"{name}.py" for name in ("suite", "gpu_suite", "faults"))
BECAUSE = "PeerFailedError: PE 0 stops because PE 1 failed: "
# The large tiles are 48 MiB between the hosts, and the tests some 25. Neighbours exchange more than
# 16 besides, which must stay off the link.
SUITE_BYTES_ON_LINK = range(48 << 20, 83 << 20)


def assert_suite_passed(ending):
    assert ending.status == 0, ending.output
    assert sorted(re.findall(r"PE (\d) has run the suite", ending.output)) == list("0123")


def broad(*values):
    return pytest.param(*values, marks=pytest.mark.broad)


def assert_tests_pass(config, launcher, *selection, hosts=None):
    """Runs pytest as each PE of a job, on the GPU of this run."""
    folder = config.getoption("--host-gpu")
    choice = f"--host-gpu={folder.resolve()}" if folder else "-kcuda"
    ending = launcher([GPU_SUITE, "tests", choice, *selection], hosts, processes=PES)
    assert ending.status == 0, ending.output
    assert len(re.findall(r"\d passed", ending.output)) == PES, ending.output


def assert_channels_pass(launcher, device, transport, hosts=None, processes=2):
    ending = launcher([JOBS / "channels.py", device, transport], hosts, processes=processes)
    assert ending.status == 0, ending.output
    assert ending.output.count("is right") == processes, ending.output
