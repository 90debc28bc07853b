"""The benchmarks are right, keep their fast paths and outlive a bad row. No test needs a time."""

import importlib.util
import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import raw_cuda

import tilewire as ct
from bench import __main__ as command
from bench import bare_flags, comm_kernels, kernels, supervisor

TILE = 128, 256, 64


def assert_uses_hopper(code):
    assert "cp.async.bulk.tensor" in code.ptx
    assert "wgmma.mma_async" in code.ptx
    assert "serializ" not in code.log
    assert code.spilled_bytes == 0


def test_matmul_is_right_with_partial_tiles_and_a_partial_group(device):
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, s).astype(ml_dtypes.bfloat16) for s in [(300, 136), (136, 264)])
    c = np.zeros((300, 264), ml_dtypes.bfloat16)
    device.run(kernels.matmul_grid(c, *TILE[:2]), kernels.matmul, a, b, c, *TILE, 2)
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(c.dtype))


def test_vector_add_is_right(device):
    a, b, c = np.random.default_rng(0).standard_normal((3, 2500), np.float32)
    device.run((3,), kernels.vector_add, a, b, c, 1024)
    np.testing.assert_array_equal(c, a + b)


def test_matmul_uses_hopper():
    a = np.zeros((256, 256), ml_dtypes.bfloat16)
    assert_uses_hopper(ct.inspect(kernels.matmul, (a, a.copy(), a.copy(), *TILE, 8)))


def test_the_looping_kernels_are_right_launch_after_launch(device):
    pes, rounds = 4, 3
    tiles = np.random.default_rng(0).integers(-9, 9, (pes, 1024)).astype(np.float32)

    def main(world):
        mine, flags = world.array(tiles[world.my_pe]), world.zeros(1, ct.int32)
        inbox, *outs = (world.zeros(1024, ct.float32) for _ in range(5))
        for kernel, args in 2 * [
            (comm_kernels.barriers, (mine, inbox, outs[0], rounds)),
            (comm_kernels.signalled_puts, (mine, outs[1], flags, rounds)),
            (comm_kernels.all_reduces, (mine, outs[2], rounds)),
            (comm_kernels.large_put, (mine, outs[3], 1024)),
        ]:
            ct.launch(world.stream, (1,), kernel, args)
            world.barrier()
        return [out.numpy() for out in outs]

    for pe, results in enumerate(ct.comm.run(main, pes, device.comm)):
        left, reduced = tiles[pe - 1], tiles[pe] + rounds * tiles.mean(0)
        np.testing.assert_array_equal(results, [left, left + rounds, reduced, left])


def test_bare_flag_rounds_count_on(gpu):
    pes, rounds = 4, 5
    flags = raw_cuda.upload(gpu, np.zeros((pes, bare_flags.PITCH), np.int32))

    def main(world):
        launch = bare_flags.launcher(world.stream, flags.address, world.my_pe, pes, rounds)
        world.barrier()
        launch()
        launch()

    ct.comm.run(main, pes, "cuda")
    assert (gpu.numpy(flags)[:, :pes] == 2 * rounds).all()


def test_the_bare_flag_round_compiles_for_hopper():
    raw_cuda.require_nvrtc()
    assert bare_flags.cubin_for(90).startswith(b"\x7fELF")


# A worker whose CPU group has these rows.
WORKER = """
import os, runpy, time
from bench.groups import cpu
from bench.row import Comparison, Row

def wrong():
    cpu.np.exp = cpu.np.negative
    return cpu.softmax(3, 64)

def timed(peer_s):
    peers = [Comparison("fast", peer_s, 0.9), Comparison("slow", 99.0)]
    return lambda: Row(2.0, peers, family=("pair", 1.0))

cpu.REST_S = 0
cpu.ROWS = {
    "first": timed(1.0),
    "product": lambda: cpu.matmul(64),
    "wrong": wrong,
    "crash": lambda: os._exit(7),
    "hang": lambda: time.sleep(600),
    "broken peer": lambda: Row(1.0, [Comparison("peer", error="no")]),
    "last": timed(16.0),
}
runpy.run_module("bench.worker", run_name="__main__")
"""


@pytest.fixture
def run(tmp_path):
    """Runs the command, and gives its status and its JSON."""

    def run(*words):
        status = command.main([f"--json={tmp_path}/out", *words])
        return status, json.loads((tmp_path / "out").read_text())

    return run


@pytest.fixture
def small_rows(monkeypatch):
    monkeypatch.setattr(supervisor, "WORKER", [sys.executable, "-c", WORKER])


def test_reports_the_chosen_rows(run, small_rows, capsys):
    status, results = run("cpu", "-k", "PROD", "-k", "st")
    assert (status, [row["name"] for row in results["rows"]]) == (0, ["first", "product", "last"])
    assert [peer["ratio"] for peer in results["rows"][0]["comparisons"]] == [0.5, 49.5]
    assert [mean["ratio"] for mean in results["means"]] == [pytest.approx(2)]
    assert capsys.readouterr().out.count("MISSED") == 1


@pytest.mark.parametrize(
    ("name", "error"),
    [("wrong", "AssertionError"), ("crash", "status 7"), ("hang", "no result within 5 s")],
)
def test_a_bad_row_has_no_figure_and_the_next_runs(run, small_rows, name, error):
    status, results = run("cpu", "-k", name, "-k", "last", *["--timeout=5"] * (name == "hang"))
    bad, last = results["rows"]
    assert status == 1 and error in bad["error"] and "seconds" not in bad
    assert last["seconds"] == 2


def test_a_failed_peer_fails_the_command_but_leaves_our_figure(run, small_rows):
    status, results = run("cpu", "-k", "broken")
    assert (status, results["rows"][0]["seconds"]) == (1, 1)


def test_a_named_group_that_cannot_run_fails_the_command(run):
    status, results = run("cpu", "mpi", "--rehearse", "--mpirun=no-such-program")
    assert (status, results["skipped"]) == (1, {"mpi": "needs no-such-program"})
    assert len(results["rows"]) == 3


def test_plots_the_ratios(run, small_rows, tmp_path):
    pytest.importorskip("matplotlib", reason="needs matplotlib")
    run("cpu", "-k", "st", "-k", "crash", f"--plot={tmp_path}/plot.svg")
    assert "0.50  fast" in (tmp_path / "plot.svg").read_text()


def test_rehearses_a_row_of_each_gpu_group_with_torch(run):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    groups = [name for name, group in command.GROUPS.items() if group.place == "gpu"]
    patterns = ["fp8", "128 groups", "128, causal", "norm, 32768", "user's", "launch", "2 PEs"]
    patterns += ["1024 x 4096 x 3584", "1 x 8192, 4", "128 tokens a PE, 4", "causal, 4"]
    patterns += ["example's all-gather + GEMM", "width 4096, 4", "0.7 of compute, 4"]
    patterns += ["2048, 128 tokens a PE, in a graph, 4"]
    patterns += ["in C++", "deterministic", "15 x 1024", "moe, forward", "1B"]
    status, results = run(*groups, "--rehearse", *(f"-k={text}" for text in patterns))
    assert status == 0, results
    assert {row["group"] for row in results["rows"]} == set(groups)
    if (supervisor.ROOT / "build" / "prefix").is_dir():  # Without it the C++ rows may be skipped.
        skips = [row.get("skipped") for row in results["rows"] if row["group"] == "cpp"]
        assert skips == [None, None]


def test_rehearses_the_rows_under_mpirun(run):
    if not (importlib.util.find_spec("mpi4py") and shutil.which("mpirun.openmpi")):
        pytest.skip("needs mpi4py and Open MPI")
    mpirun = "mpirun.openmpi --allow-run-as-root --oversubscribe"
    status, results = run("mpi", "--rehearse", f"--mpirun={mpirun}")
    if results["skipped"]:
        pytest.skip(results["skipped"]["mpi"])
    assert (status, len(results["rows"])) == (0, 2)
