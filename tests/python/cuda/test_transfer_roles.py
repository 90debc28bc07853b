"""On Hopper, a channel's transfers get warps of their own and leave a GEMM its pipeline."""

import re

import numpy as np
import pytest
import raw_cuda

import tilewire as ct
from examples import all_gather_swiglu, matmul_reduce_scatter, ring_attention


def half(*shape):
    return np.zeros(shape, np.float16)


def gathering(world, width=512):
    arguments = world.gathered(half(256, width)), half(width, 256), half(width, 256), half(512, 256)
    return all_gather_swiglu.all_gather_swiglu, arguments


def summing(world):
    sums = world.scattered_sum((256, 256), ct.float16, tile=(128, 256))
    arguments = half(2, 256, 512), half(512, 256), sums, half(256, 256)
    return matmul_reduce_scatter.matmul_reduce_scatter, arguments


def relaying(world):
    keys = (128, 128), ct.float16
    ring = world.queue(keys, keys, slots=8, readers=2)
    return ring_attention.ring_attention, (*(half(2, 128, 128) for _ in range(4)), ring)


def counting(world):
    @ct.kernel
    def kernel(counters):
        counters.add(0)
        counters.wait(0, counters.team.n_pes)

    return kernel, (world.counters(1),)


def inspected(make, *arguments, n_pes=2):
    def main(world):
        launch = make(world, *arguments)
        return ct.inspect(*launch) if world.my_pe == 0 else None

    raw_cuda.require_nvrtc()
    return ct.comm.run(main, n_pes, "cpu")[0]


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


def test_no_role_waits_for_the_sender_while_it_relays():
    ir = inspected(relaying, n_pes=4).lowered_ir
    # One gives it each block's id, and one says that the block has begun.
    assert len(re.findall(r"channel from=producer to=sender", ir)) == 1
    assert len(re.findall(r"channel from=consumer to=sender bytes=8 ", ir)) == 1
    assert re.search(r"^      send ", ir[ir.index("role=consumer") :], re.MULTILINE)


def test_a_kernel_with_no_product_or_copy_has_one_role():
    assert inspected(counting).lowered_ir.count(" role=") == 1
