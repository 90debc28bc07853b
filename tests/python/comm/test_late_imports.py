"""A PE's stream becomes the current one of a library that its `main` imports."""

import importlib.util
import sys
from unittest import mock

import pytest
from launchers import run_together

import tilewire as ct

PROGRAM = """
import tilewire as ct

@ct.kernel
def double(x):
    ct.store(x, 0, 2 * ct.load(x, 0, 8))

def main(world):
    import torch

    x = torch.zeros(8, device="cuda")
    world.prepare(double, (x,))
    x += 1
    torch.cuda._sleep(200_000_000)
    x += 2
    ct.launch(world.stream, (1,), double, (x,))
    assert torch.cuda.current_stream().cuda_stream == world.stream
    return x.tolist()

assert ct.comm.run(main, 1, "cuda") == [[6] * 8]
"""


def test_a_launch_follows_the_work_of_a_torch_that_main_imports(gpu, tmp_path):
    if gpu.name == "host_gpu" or importlib.util.find_spec("torch") is None:
        pytest.skip("needs torch on a real GPU")
    (tmp_path / "program.py").write_text(PROGRAM)
    (ending,) = run_together([[sys.executable, tmp_path / "program.py"]])
    assert ending.status == 0, ending.output


@pytest.mark.parametrize("its_stream", [0, 1234], ids=["default", "chosen"])
def test_only_the_default_stream_is_replaced(gpu, monkeypatch, its_stream):
    torch = mock.MagicMock()
    torch.cuda.current_stream().cuda_stream = its_stream
    monkeypatch.setattr(ct._core, "uses_system_driver", lambda: True)
    monkeypatch.setitem(sys.modules, "torch", None)

    def main(world):
        sys.modules["torch"] = torch
        return world.stream, world.split(0, 1, 1).stream

    ((stream, _),) = ct.comm.run(main, 1, "cuda")
    if its_stream:
        torch.cuda.stream.assert_not_called()
        return
    torch.cuda.ExternalStream.assert_called_once_with(stream, gpu.ordinal)
    ours = torch.cuda.ExternalStream.return_value
    ours.wait_stream.assert_called_once_with(torch.cuda.current_stream())
    torch.cuda.stream.assert_called_once_with(ours)
