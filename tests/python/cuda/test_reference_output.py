"""What the CUDA back end makes of a few kernels, so that each change to it is read in a diff."""

from pathlib import Path

import numpy as np
import pytest
import raw_cuda
import reference_kernels as kernels
from folders import ROOT

import tilewire as ct

FOLDER = ROOT / "tests" / "reference"


def arrays(count, shape, dtype):
    return tuple(np.zeros((count, *shape), dtype))


def put_and_all_reduce():
    def main(world):
        args = *arrays(2, (1024,), np.float32), np.zeros(4, np.int32)
        return ct.inspect(kernels.put_and_all_reduce, args)

    return ct.comm.run(main, 2, "cpu")[0]


MATRICES = arrays(4, (256, 256), np.float16)
CASES = {
    "vector_add": lambda: ct.inspect(kernels.vector_add, arrays(3, (1024,), np.float32)),
    "softmax": lambda: ct.inspect(kernels.softmax, arrays(2, (4, 2048), np.float32)),
    "gemm": lambda: ct.inspect(kernels.gemm, (*MATRICES[:3], 256)),
    "gemm_sm_80": lambda: ct.inspect(kernels.gemm, (*MATRICES[:3], 128), "sm_80"),
    "attention": lambda: ct.inspect(kernels.attention, MATRICES),
    "put_and_all_reduce": put_and_all_reduce,
}


@pytest.mark.parametrize("name", CASES)
def test_the_output_is_that_of_the_reference(name, request):
    raw_cuda.require_nvrtc()
    found = CASES[name]()
    for suffix, text in [("ir", found.lowered_ir), ("cu.txt", found.source)]:
        path = FOLDER / f"{name}.{suffix}"
        text = text.replace(f"{Path(kernels.__file__).parent}/", "")
        if request.config.getoption("--update-reference"):
            path.write_text(text)
        assert text == path.read_text(), "if the change is meant, pass --update-reference"


def test_the_ir_can_be_shown_after_each_pass(monkeypatch, capfd):
    raw_cuda.require_nvrtc()
    monkeypatch.setenv("CUDA_TILE_LOGS", "PASSES")
    found = CASES["gemm"]()
    sections = dict(part.split("\n", 1) for part in capfd.readouterr().err.split("// after ")[1:])
    assert "tma_load" not in sections["choose_units"]
    assert "tma_load" in sections["stage_loads"]
    assert sections["insert_barriers"].strip() == found.lowered_ir.strip()
