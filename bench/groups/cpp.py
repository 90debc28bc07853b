"""The kernels of examples/cpp, beside their Python versions.

bench/cpp/compare.cpp loads the Python kernel from an exported file, and times both in one world.
"""

import atexit
import functools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import tilewire as ct
from bench import mode, partitions
from bench.groups.example import PES, ROWS_OF_A_PE, K, N
from bench.mode import REHEARSAL, sized
from bench.row import Comparison, Row, Unavailable
from bench.supervisor import ROOT
from bench.timing import Timing
from examples.all_gather_matmul import TILE_M, all_gather_matmul
from examples.remote_add import TILE, add_and_send

LENGTH = 2**25
MOST_COST = 1.02
ROUNDS = 80  # of two samples, each of about 15 ms on an H100

# Makes arguments like a launch's. An export depends on no extent, only on the rows' alignment.
Examples = Callable[[ct.comm.World], tuple[object, ...]]


def _run(*words: object, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in words]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def _output_of(*words: object, **variables: str) -> str:
    ending = _run(*words, **variables)
    if ending.returncode != 0:
        said = ending.stderr + ending.stdout
        raise RuntimeError(f"{Path(ending.args[0]).name} has status {ending.returncode}: {said}")
    return ending.stdout


@functools.cache
def built_program() -> Path:
    if not shutil.which("cmake"):
        raise Unavailable("needs CMake: run `pip install cmake ninja`")
    folder = Path(tempfile.mkdtemp(prefix="tilewire-bench-"))
    atexit.register(shutil.rmtree, folder)
    prefixes = filter(None, [os.getenv("CMAKE_PREFIX_PATH"), str(ROOT / "build" / "prefix")])
    options = ["-DCMAKE_BUILD_TYPE=Release", *(["-GNinja"] if shutil.which("ninja") else [])]
    configure = "cmake", "-S", ROOT / "bench" / "cpp", "-B", folder, *options
    ending = _run(*configure, CMAKE_PREFIX_PATH=os.pathsep.join(prefixes))
    if "tilewire-config.cmake" in ending.stderr:
        raise Unavailable(
            "needs the C++ package: install it as docs/cpp.md says, into build/prefix or a prefix "
            "in CMAKE_PREFIX_PATH"
        )
    if ending.returncode != 0:
        said = " ".join(ending.stderr.split())
        raise Unavailable(f"needs CMake 3.25, ninja or make, and a C++20 compiler in CXX: {said}")
    _output_of("cmake", "--build", folder)
    return folder / "compare"


def _architecture() -> str:
    if REHEARSAL:
        return "cpu"
    sm = ct._core.gpu_properties(0).sm
    return "sm_90a" if sm == 90 else f"sm_{sm}"


def _export(kernel: ct.kernel, examples: Examples, file: Path, arch: str) -> None:
    def main(world: ct.comm.World) -> None:
        args = examples(world)
        if world.my_pe == 0:
            ct.export(kernel, args, file, [] if arch == "cpu" else [arch])

    ct.comm.run(main, n_pes=PES, device="cpu")


def measure(kernel: ct.kernel, examples: Examples, work: Sequence[object], launches: int) -> Row:
    """`work` names the C++ kernel and its sizes. A sample is so many `launches` in a row."""
    program, arch = built_program(), _architecture()
    file = program.with_name("python.tw")
    _export(kernel, examples, file, arch)
    # With four GPUs in sight, a world would give each PE its own.
    variables = {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    if not REHEARSAL:  # A C++ program does not look for NVRTC among Python's packages.
        variables["TILEWIRE_LIBNVRTC"] = ct._core.nvrtc_version()[2]
    counts = PES, mode.counted(ROUNDS), mode.counted(launches)
    found = json.loads(_output_of(program, file, arch, *counts, *work, **variables))

    ours, theirs = map(Timing.of, zip(*found["seconds"], strict=True))
    ratios = [python / cpp for cpp, python in found["seconds"]]
    margin = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5  # two standard errors
    notes = {
        **ours.note(),
        "registers": "{} (Python {})".format(*found["registers"]),
        "mean ratio of a round": f"{statistics.mean(ratios):.3f} +- {margin:.3f}",
    }
    return Row(ours.median, [Comparison("the Python kernel", theirs.median, 1 / MOST_COST)], notes)


def remote_add() -> Row:
    work = "remote_add", 2 * TILE + 16 if REHEARSAL else LENGTH, TILE

    def examples(world: ct.comm.World) -> tuple[object, ...]:
        return tuple(world.empty(8, ct.float32) for _ in range(3))

    return measure(add_and_send, examples, work, launches=25)


def fused() -> Row:
    work = "all_gather_matmul", TILE_M if REHEARSAL else ROWS_OF_A_PE, sized(N), sized(K)

    def examples(world: ct.comm.World) -> tuple[object, ...]:
        shard, b, c = (world.empty((8, 8), ct.bfloat16) for _ in range(3))
        return world.gathered(shard), b, c

    return measure(all_gather_matmul, examples, work, launches=10)


ROWS = {
    partitions.label(f"remote add in C++, {LENGTH} float32", PES): remote_add,
    partitions.label(f"all-gather + GEMM in C++, {PES * ROWS_OF_A_PE} x {N} x {K}", PES): fused,
}
