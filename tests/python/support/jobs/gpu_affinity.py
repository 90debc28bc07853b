"""Starts two PEs on GPUs, which say where they run. It needs a mount namespace of its own.

There the file that its argument names hides each GPU's list of the processors near it.
"""

import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from launchers import merged, slurm_tasks

NVIDIA = "0x10de"
PE = """
import os, tilewire
with tilewire.comm.init("cuda"):
    print("runs on", sorted(os.sched_getaffinity(0)))
"""

if __name__ == "__main__":
    for device in Path("/sys/bus/pci/devices").iterdir():
        if (device / "vendor").read_text().strip() == NVIDIA:
            subprocess.run(["mount", "--bind", sys.argv[1], device / "local_cpulist"], check=True)
    ending = merged(slurm_tasks(2, ["-c", PE]))
    print(ending.output)
    sys.exit(ending.status)
