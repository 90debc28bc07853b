"""The device library's puts, from hand-written CUDA."""

import numpy as np
import pytest
import raw_cuda
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

ELEMENTS = {
    "tw::u8": np.uint8,
    "tw::i32": np.int32,
    "tw::f16": np.float16,
    "tw::bf16": bfloat16,
    "float": np.float32,
    "double": np.float64,
}
PUTS = [("by_put", "tw::u8", threads) for threads in ("tw::Thread", "tw::Warp", "Block")]
ADDS = [("by_put_add", element, "Block") for element in list(ELEMENTS)[1:]]
BY_TMA = [(way, "tw::u8", "tw::Thread") for way in ("by_courier", "by_tma")]


@pytest.fixture(autouse=True)
def without_preamble(monkeypatch):
    """The library has a `test` of its own, so it must stay out of the global namespace."""
    monkeypatch.setattr(raw_cuda, "PREAMBLE", "")


def check(gpu, way, element, threads, count, to_skip=0, from_skip=0, dead=False):
    shape = 3, (count + 96) // 32 * 32
    values = np.random.default_rng(count).integers(1, 100, shape).astype(ELEMENTS[element])
    memory = raw_cuda.upload(gpu, values)
    places = (0, slice(to_skip, to_skip + count)), (1, slice(from_skip, from_skip + count))
    addresses = [
        np.array(memory.address + (row * shape[1] + skip) * values.itemsize, np.uint64)
        for row, skip in enumerate((to_skip, from_skip, 0))
    ]
    source = raw_cuda.source_of("transfers", WAY=way, ELEMENT=element, THREADS=threads)
    raw_cuda.run(gpu, source, *addresses, count, int(dead))

    to, source = places
    if not dead:
        values[to] = values[source] + (values[to] if way == "by_put_add" else 0)
    values[2, :count] = values[to]
    assert_array_equal(gpu.numpy(memory), values)


@pytest.mark.parametrize("way, element, threads", PUTS + ADDS)
def test_any_length_and_alignment_arrives_and_nothing_else(gpu, way, element, threads):
    for count in (0, 1, 7, 9001):
        for skips in [(0, 0), (3, 3), (0, 1), (2, 0), (5, 1), (8, 0)]:
            check(gpu, way, element, threads, count, *skips)


@pytest.mark.parametrize("way, element, threads", BY_TMA)
def test_a_put_by_tma_is_complete_after_quiet(gpu, way, element, threads):
    for count in (32, 256, 544, 9024):
        check(gpu, way, element, threads, count, 16, 32)


@pytest.mark.parametrize("way, element, threads", [PUTS[-1], ADDS[-1], *BY_TMA])
def test_a_dead_world_drops_it(gpu, way, element, threads):
    check(gpu, way, element, threads, 544, dead=True)


@pytest.mark.parametrize("arch, cases", [("sm_80", PUTS + ADDS), ("sm_90a", ADDS + BY_TMA)])
def test_they_compile_for_real_targets(arch, cases):
    raw_cuda.require_nvrtc()
    for way, element, threads in cases:
        source = raw_cuda.source_of("transfers", WAY=way, ELEMENT=element, THREADS=threads)
        assert raw_cuda.compile_cuda(source, arch).startswith(b"\x7fELF")
