"""The benchmarks' kernels are right and keep their fast paths. Nothing here depends on a time."""

import json

import ml_dtypes
import numpy as np
import pytest

import tilewire as ct
from bench import __main__ as command
from bench import cpu, kernels
from examples import all_gather_matmul as fused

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


def test_all_gather_matmul_uses_hopper():
    def main(world):
        matrices = [world.zeros((256, 256), ct.float16) for _ in range(4)]
        args = *matrices, world.zeros((2,), ct.int32)
        return ct.inspect(fused.all_gather_matmul, args) if world.my_pe == 0 else None

    assert_uses_hopper(ct.comm.run(main, n_pes=4, device="cpu")[0])


@pytest.fixture
def report(monkeypatch, tmp_path):
    """Runs the command on small CPU rows, and gives its status and its JSON."""
    small = {
        "product": lambda: cpu.matmul(64),
        "softmax": lambda: cpu.softmax(3, 64),
        "norm": lambda: cpu.rms_norm(3, 64),
    }
    monkeypatch.setattr(cpu, "ROWS", small)
    monkeypatch.setattr(cpu, "REST_S", 0)
    monkeypatch.setattr(command, "has_gpu", lambda: False)

    def run(*words):
        monkeypatch.setattr("sys.argv", ["bench", "cpu", f"--json={tmp_path}/out", *words])
        status = command.main(command.parse_options())
        return status, json.loads((tmp_path / "out").read_text())["rows"]

    return run


def test_reports_the_chosen_rows(report):
    status, rows = report("-k", "PROD", "-k", "norm")
    assert (status, [row["name"] for row in rows]) == (0, ["product", "norm"])
    assert all(row["ratio"] == row["peer_s"] / row["ours_s"] for row in rows)


def test_a_wrong_result_has_no_figure(report, monkeypatch):
    @ct.kernel
    def copy(x, out, width: ct.Constant[int]):
        ct.store(out, (ct.bid(0), 0), ct.load(x, (ct.bid(0), 0), (1, width)))

    monkeypatch.setattr(kernels, "softmax", copy)
    status, rows = report()
    assert (status, ["ratio" in row for row in rows]) == (1, [True, False, True])
