"""On Hopper, a channel's transfers get warps of their own and leave a GEMM its pipeline."""

import re

import numpy as np
import pytest
import raw_cuda

import tilewire as ct
from examples import all_gather_swiglu, matmul_reduce_scatter


def half(*shape):
    return np.zeros(shape, np.float16)


def gathering(world, width=512):
    arguments = world.gathered(half(256, width)), half(width, 256), half(width, 256), half(512, 256)
    return all_gather_swiglu.all_gather_swiglu, arguments


def summing(world):
    sums = world.scattered_sum((256, 256), ct.float16, tile=(128, 256))
    arguments = half(2, 256, 512), half(512, 256), sums, half(256, 256)
    return matmul_reduce_scatter.matmul_reduce_scatter, arguments


def inspected(make, *arguments):
    def main(world):
        launch = make(world, *arguments)
        return ct.inspect(*launch) if world.my_pe == 0 else None

    raw_cuda.require_nvrtc()
    return ct.comm.run(main, 2, "cpu")[0]


@pytest.mark.parametrize(("make", "role"), [(gathering, "dma"), (summing, "sender")])
def test_the_gemm_keeps_four_stages_and_its_registers(make, role):
    found = inspected(make)
    assert f"role={role}" in found.lowered_ir
    assert (
        re.findall(r"channel from=producer .*bytes=\d{4}.* stages=(\d+)", found.lowered_ir)[-1]
        == "4"
    )
    assert "convert_layout" not in found.lowered_ir
    assert found.remarks == ()


def test_rows_that_tma_cannot_copy_get_a_remark():
    found = inspected(gathering, 100)
    assert "role=dma" not in found.lowered_ir
    assert any("does not overlap" in remark.text for remark in found.remarks)
