"""A child of a PE is in no world, can start its own, and leaves that of its parent whole."""

import sys

import pytest
from folders import JOBS
from launchers import run_together, slurm_tasks

FORKS = JOBS / "forks.py"


@pytest.mark.parametrize("entry", ["run", "init"])
@pytest.mark.parametrize("has_launcher", [False, True], ids=["alone", "under a launcher"])
def test_a_child_starts_worlds_of_its_own(entry, has_launcher):
    arguments = [FORKS, entry]
    endings = (
        slurm_tasks(2, arguments) if has_launcher else run_together([[sys.executable, *arguments]])
    )
    for ending in endings:
        assert ending.status == 0, ending.output
    assert endings[0].output.count("KeyError: 'in the child'") == 1, endings[0].output
