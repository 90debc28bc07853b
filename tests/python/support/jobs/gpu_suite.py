"""Runs examples or tests, unchanged, as one PE of a job on GPUs.

Arguments: "examples" and their names, or "tests" and what pytest is to be given.
"""

import os
import runpy
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

from example_sizes import SMALL
from folders import EXAMPLES

import tilewire as ct

if __name__ == "__main__":
    kind, *words = sys.argv[1:]
    ((transport, n_pes),) = ct.comm.run(lambda world: (world.transport, world.n_pes), None, "cuda")
    assert transport in os.getenv("EXPECTED_TRANSPORT", "VMM handles or fabric handles"), transport
    if kind == "tests":
        sys.exit(pytest.main(["-qx", "--tb=short", "-pno:cacheprovider", *words]))
    for name in words:
        sizes = [] if ct._core.uses_system_driver() else SMALL[name]
        sys.argv = [name, "--device=cuda", f"--pes={n_pes}", *sizes]
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
