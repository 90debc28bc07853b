"""Each example checks its own results against NumPy, so running it is the test."""

import functools
import runpy
import sys

import pytest
from example_sizes import SMALL
from folders import EXAMPLES

import tilewire as ct


@pytest.mark.parametrize("n_pes", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("example", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example_is_right_on_every_pe(device, example, n_pes, monkeypatch, capsys):
    if device.name == "host_gpu" and n_pes > 4:
        pytest.skip("the GPU emulator has SMs for four partitions")
    sizes = SMALL[example] if device.name == "host_gpu" else []
    monkeypatch.setattr(sys, "argv", [example, f"--device={device.comm}", f"--pes={n_pes}", *sizes])

    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")

    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines] == [["PE", str(pe)] for pe in range(n_pes)]
    assert all(line.endswith("right") for line in lines)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("example", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example_passes_the_checker(example, seed, monkeypatch, capsys):
    monkeypatch.setattr(ct.comm, "run", functools.partial(ct.comm.run, check=True, seed=seed))
    monkeypatch.setattr(sys, "argv", [example, "--device=cpu", "--pes=3"])
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    assert capsys.readouterr().out.count("right\n") == 3


@pytest.mark.parametrize("n_pes", range(1, 9))
@pytest.mark.parametrize(
    "example", ["all_gather_swiglu", "matmul_reduce_scatter", "ring_attention"]
)
def test_channels_pass_the_checker_while_the_shapes_change(example, n_pes, monkeypatch, capsys):
    monkeypatch.setattr(ct.comm, "run", functools.partial(ct.comm.run, check=True))
    monkeypatch.setattr(sys, "argv", [example, "--device=cpu", f"--pes={n_pes}", *SMALL[example]])
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    assert capsys.readouterr().out.count("right\n") == n_pes
