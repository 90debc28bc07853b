"""NVSHMEM's puts, gets, views and atomics."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pe_checks import PES, checked_on_each_pe, launch, right_neighbour, values_of

import tilewire as ct
from tilewire import nvshmem
from tilewire._stand_in.preview import Tilelib, foreign_call
from tilewire.nvshmem import Teams

LIBRARY = Tilelib(__file__, "1")


def row(array, i):
    return array.slice(0, i, i + 1)


@ct.kernel
def puts(dst, src):
    pe, first = right_neighbour(), ct.load(src, (0, 0), (1, 64)).reshape((64,))
    nvshmem.put_block(row(dst, 0), src, pe)
    nvshmem.put_nbi_warp(dst=row(dst, 1), src=row(src, 1), pe=pe)
    nvshmem.putmem_block(row(dst, 2), first, pe)
    nvshmem.put64(row(dst, 3), src, pe)
    nvshmem.nvshmemx_bfloat16_put_block(row(dst, 4), first, 5, pe)
    nvshmem.nvshmem_putmem(row(dst, 5), src, 14, pe)
    nvshmem.iput(row(dst, 6), src, 2, 3, pe)
    nvshmem.p(row(dst, 7), 9, pe)
    nvshmem.quiet()


def test_each_put_sends_what_it_should_and_no_more(device):
    @checked_on_each_pe(device, 2)
    def main(world):
        src = world.array(values_of(world.my_pe, (2, 70), ml_dtypes.bfloat16))
        dst = world.zeros((8, 151), ct.bfloat16)
        launch(world, puts, dst, src)
        world.barrier()
        sent, expected = values_of(1 - world.my_pe, 140), np.zeros((8, 151))
        for i, part in enumerate([sent, sent[70:], sent[:64], sent, sent[:5], sent[:7]]):
            expected[i, : len(part)] = part
        expected[6, :94:2], expected[7, 0] = sent[::3], 9
        assert_array_equal(dst.numpy().astype(float), expected)


@ct.kernel
def gets(dst, src):
    pe, ones = right_neighbour(), ct.ones((32,), ct.int32)
    nvshmem.get_block(row(dst, 0), src, pe)
    ct.store(dst, (1, 0), nvshmem.get_block(ones, src, pe)[None, :])
    ct.store(dst, (2, 0), nvshmem.nvshmemx_int_get_block(ones, src, 3, pe)[None, :])
    nvshmem.nvshmem_int32_iget(row(dst, 3), src, 4, 2, 8, pe)
    ct.store(dst, (4, 0), nvshmem.g(src.slice(0, 9, 10), pe))
    ct.store(dst, (5, 0), ct.load(nvshmem.get_peer_array(src, pe), (1,), (32,))[None, :])
    everywhere = nvshmem.get_multicast_array(Teams.TEAM_NODE, src)
    ct.store(dst, (6, 0), ct.load(everywhere, (0,), (32,))[None, :])


def test_each_get_fills_what_it_should_and_no_more(device):
    @checked_on_each_pe(device, 2)
    def main(world):
        dst = world.zeros((7, 32), ct.int32)
        launch(world, gets, dst, world.array(values_of(world.my_pe, 64)))
        got, expected = values_of(1 - world.my_pe, 64), np.zeros((7, 32))
        expected[:2], expected[2], expected[2, :3] = got[:32], 1, got[:3]
        expected[3, ::4], expected[4, 0], expected[5] = got[:16:2], got[9], got[32:]
        expected[6] = got[:32] + values_of(world.my_pe, 64)[:32]
        assert_array_equal(dst.numpy(), expected)


@ct.kernel
def strided_tiles(inbox, src, out):
    pe, ones = right_neighbour(), ct.ones((16,), ct.int32)
    nvshmem.iput_block(row(inbox, 0), ct.load(src, 0, 16), 2, 3, pe)
    nvshmem.nvshmemx_int_iput_block(row(inbox, 1), ct.load(src, 0, 16), 5, 2, 3, pe)
    ct.store(out, (0, 0), nvshmem.iget_block(ones, src, 3, 2, pe)[None, :])
    ct.store(out, (1, 0), nvshmem.nvshmemx_int_iget_block(ones, src, 2, 5, 3, pe)[None, :])


def test_a_strided_transfer_takes_a_tile(device):
    @checked_on_each_pe(device, 2)
    def main(world):
        inbox, out = world.zeros((2, 16), ct.int32), world.zeros((2, 16), ct.int32)
        launch(world, strided_tiles, inbox, world.array(values_of(world.my_pe, 16)), out)
        world.barrier()
        theirs, put, got = values_of(1 - world.my_pe, 16), np.zeros((2, 16)), np.ones((2, 16))
        put[0, :12:2], put[1, :15:5] = theirs[::3], theirs[:6:2]
        got[0, ::3], got[1, :6:2] = theirs[:12:2], theirs[:15:5]
        assert_array_equal(inbox.numpy(), put)
        assert_array_equal(out.numpy(), got)


@ct.kernel
def atomics(words, old):
    me, pe = nvshmem.my_pe(), right_neighbour()
    nvshmem.atomic_inc(row(words, 0), 0)
    nvshmem.atomic_add(row(words, 1), me, 0)
    nvshmem.atomic_or(row(words, 2), 1 << me, 0)
    ct.store(old, 0, nvshmem.atomic_fetch_inc(row(words, 3), 0))
    nvshmem.atomic_set(row(words, 4), 6, pe)
    ct.store(old, 1, nvshmem.atomic_swap(row(words, 4), 14, pe))
    ct.store(old, 2, nvshmem.atomic_compare_swap(row(words, 4), 0, 1, pe))
    nvshmem.atomic_compare_swap(row(words, 4), 14, 15, pe)
    ct.store(old, 3, nvshmem.atomic_fetch_and(row(words, 4), 9, pe))
    nvshmem.atomic_xor(row(words, 4), 3, pe)
    ct.store(old, 4, nvshmem.atomic_fetch(row(words, 4), pe))


def test_an_atomic_is_made_once_for_the_block(device):
    @checked_on_each_pe(device)
    def results(world):
        words, old = world.zeros(5, ct.uint64), world.zeros(5, ct.uint64)
        launch(world, atomics, words, old)
        world.barrier()
        return words.numpy().tolist(), old.numpy().tolist()

    assert results[0][0] == [PES, sum(range(PES)), 2**PES - 1, PES, 10]
    assert sorted(old for _, old in results) == [[turn, 6, 14, 15, 10] for turn in range(PES)]


def foreign(symbol, inputs, *output_types):
    return foreign_call(
        tilelibs=(LIBRARY,),
        symbol_name=symbol,
        constant_params=(),
        inputs=(*inputs, ct.int32(0)),
        output_types=output_types,
    )


@ct.kernel
def through_symbols(dst, src):
    (me,) = foreign("nvshmem_my_pe", (), ct.int32)
    pointer, zeros = src.foreign_pointer, ct.zeros((8,), ct.int32)
    foreign("nvshmem_putmem__i32", (dst.foreign_pointer, pointer, 32, 1 - me), ct.int32)
    inputs, outputs = (pointer, 8, 1 - me, zeros), ((ct.int32, (8,)), ct.int32)
    ct.store(dst, 1, foreign("nvshmemx_int_get_block__tile_dest", inputs, *outputs)[0])
    (theirs,) = foreign("nvshmem_ptr__i32", (pointer, 1 - me), pointer.dtype)
    ct.store(dst, 2, ct.load(ct.Array.from_foreign(theirs, (8,), (1,)), 0, 8))


def test_a_foreign_call_reaches_nvshmems_symbols(device):
    @checked_on_each_pe(device, 2)
    def main(world):
        dst = world.zeros(24, ct.int32)
        launch(world, through_symbols, dst, world.array(values_of(world.my_pe, 8)))
        world.barrier()
        assert_array_equal(dst.numpy(), np.tile(values_of(1 - world.my_pe, 8), 3))


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda x, y: nvshmem.put_block(x, y, 0), ct.TileTypeError, "int32, but that of dst"),
        (lambda x, y: nvshmem.nvshmem_double_p(x, 1, 0), ct.TileTypeError, "float32, not float64"),
        (lambda x, y: nvshmem.put(x, x), ct.TileTypeError, r"put\(dst, src, pe\)"),
        (lambda x, y: nvshmem.put(x, x, ct.zeros(2, ct.int32)), ct.TileTypeError, "a scalar"),
        (lambda x, y: nvshmem.wait_until(y, 7, 0), ct.TileTypeError, "a ComparisonType"),
        (lambda x, y: nvshmem.barrier(ct.bid(0)), ct.TileTypeError, "passed to the kernel"),
        (lambda x, y: nvshmem.qp_quiet(0), ct.TileUnsupportedFeatureError, "qp_quiet.*queue"),
        (lambda x, y: foreign("cblas_sdot", ()), ct.TileUnsupportedFeatureError, "cblas_sdot"),
        (lambda x, y: nvshmem.put(row(x, 0), x, 0), RuntimeError, "dst is too short"),
        (lambda x, y: nvshmem.put(x, x.slice(1, 0, 2), 0), RuntimeError, "src is not contiguous"),
        (lambda x, y: nvshmem.nvshmem_putmem(x, x, 6, 0), RuntimeError, "no whole number"),
    ],
)
def test_a_misuse_is_named_with_the_users_line(misuse, error, text):
    @ct.kernel
    def kernel(x, y):
        misuse(x, y)

    def main(world):
        launch(world, kernel, world.zeros((4, 4), ct.float32), world.zeros(4, ct.int32))

    with pytest.raises(error, match=text) as raised:
        ct.comm.run(main, 1, "cpu")
    assert "test_transfers.py" in str(raised.value)
    assert "tilewire/" not in str(raised.value)
