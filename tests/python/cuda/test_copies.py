"""`comm.copy` by TMA, and by threads where TMA turns it down."""

import numpy as np
import pytest
import raw_cuda
from numpy.testing import assert_array_equal
from pe_checks import PES, launch, on_each_pe, right_neighbour
from raw_cuda import aligned_copy

import tilewire as ct


def numbered(*shape):
    return aligned_copy(np.arange(1, 1 + np.prod(shape), dtype=np.int32).reshape(shape))


@ct.kernel
def copy_tiles(source, target, tile: ct.Constant[tuple]):
    at = (ct.bid(0), ct.bid(1), ct.bid(2))[: source.ndim]
    ct.comm.copy(target, at, source, at, tile)


@pytest.mark.parametrize(
    ("tile", "source", "target"),
    [
        ((1024,), (5000,), (4500,)),
        ((32768,), (70000,), (80000,)),
        ((256, 64), (520, 132), (600, 128)),
        ((2, 4, 128), (4, 9, 256), (5, 8, 260)),
    ],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_whole_tiles_and_those_at_an_edge(gpu, tile, source, target, is_transposed):
    x, y = numbered(*source), aligned_copy(-numbered(*target))
    expected = np.pad(x, [(0, max(t - s, 0)) for s, t in zip(source, target, strict=True)])
    expected = expected[tuple(map(slice, target))]
    if is_transposed:
        x, y, expected, tile = x.T, y.T, expected.T, tile[::-1]
    gpu.run(tuple(map(ct.cdiv, y.shape, tile)), copy_tiles, x, y, tile)
    assert_array_equal(y, expected)


@pytest.mark.parametrize("length", [2048, 32768])
def test_a_tile_may_overlap_its_own_source(gpu, length):
    @ct.kernel
    def shift(x):
        ct.comm.copy(x.slice(0, 1024, x.shape[0]), 0, x, 0, length)

    x = numbered(length + 1024)
    expected = np.concatenate([x[:1024], x[:length]])
    gpu.run((1,), shift, x)
    assert_array_equal(x, expected)


@ct.kernel
def relay(x, inbox, flags, out):
    """Each copy follows a store or a wait, and comes before a signal or a load."""
    at = ct.bid(0)
    ct.store(x, at, ct.load(x, at, 2048) + ct.comm.my_pe())
    ct.comm.copy(ct.comm.peer(inbox, right_neighbour()), at, x, at, 2048)
    ct.comm.signal(flags, at, right_neighbour())
    ct.comm.wait(flags, at, 1)
    ct.comm.copy(out, at, inbox, at, 2048)
    ct.store(out, at, -ct.load(out, at, 2048))


def test_a_copy_keeps_its_place_among_the_blocks_accesses(device):
    values = numbered(5 * 2048)

    @on_each_pe(device)
    def main(world):
        x, inbox, out = (world.array(values) for _ in range(3))
        launch(world, relay, x, inbox, world.zeros(5, ct.int32), out, grid=(5,))
        assert_array_equal(out.numpy(), -(values + (world.my_pe - 1) % PES))


def test_tma_moves_it_or_a_remark_says_why_not():
    raw_cuda.require_nvrtc()
    x = numbered(64, 256)
    wide, narrow = (ct.inspect(copy_tiles, (x, aligned_copy(x), (16, n))) for n in (256, 16))
    assert "cp.async.bulk.global" in wide.ptx and not wide.remarks
    assert "cp.async.bulk" not in narrow.ptx
    assert "through registers" in narrow.remarks[0].text
