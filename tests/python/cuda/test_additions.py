"""Atomic additions to a box of an array, which TMA makes in a kernel that has a pipeline."""

import ml_dtypes
import numpy as np
import pytest
import raw_cuda
from cuda_kernels import ZERO, Int, product, small_integers

import tilewire as ct

RELAXED = ct.MemoryOrder.RELAXED


def part_of_product(a, b, tile):
    """Block (i, j, s) takes every so manyth step of K."""
    total = ct.zeros((tile, tile), ct.float32)
    for k in range(ct.bid(2), ct.cdiv(a.shape[1], 64), ct.num_blocks(2)):
        x = ct.load(a, (ct.bid(0), k), (tile, 64), padding_mode=ZERO)
        total = ct.mma(x, ct.load(b, (k, ct.bid(1)), (64, tile), padding_mode=ZERO), total)
    return total


def places(tile, shift=0):
    steps = ct.arange(tile, dtype=ct.int32)
    return (ct.bid(0) * tile + shift + steps)[:, None], (ct.bid(1) * tile + steps)[None, :]


@ct.kernel
def through_a_view(a, b, c, tile: Int):
    part = part_of_product(a, b, tile).astype(c.dtype)
    c.tiled_view((tile, tile)).atomic_store_add((ct.bid(0), ct.bid(1)), part)


@ct.kernel
def by_indices(a, b, c, tile: Int, shift):
    ct.atomic_add(c, places(tile, shift), part_of_product(a, b, tile), memory_order=RELAXED)


@ct.kernel
def transposed(a, b, c, tile: Int):
    ct.atomic_add(c, places(tile)[::-1], part_of_product(a, b, tile), memory_order=RELAXED)


@ct.kernel
def to_every_other_row(a, b, c, tile: Int):
    rows, columns = places(tile)
    ct.atomic_add(c, (2 * rows, columns), part_of_product(a, b, tile), memory_order=RELAXED)


@ct.kernel
def with_an_order(a, b, c, tile: Int):
    ct.atomic_add(c, places(tile), part_of_product(a, b, tile))


@ct.kernel
def between_a_store_and_a_load(a, b, c, seen, tile: Int):
    at = ct.bid(0), ct.bid(1)
    ct.store(c, at, ct.ones((tile, tile), ct.float32))
    for _ in range(c.shape[0] // 64):
        c.tiled_view((tile, tile)).atomic_store_add(at, part_of_product(a, b, tile))
    ct.store(seen, at, ct.load(c, at, (tile, tile)))


def factors(m, n, k=200):
    return small_integers((m, k), np.float16), small_integers((k, 256), np.float16, 1)[:, :n]


def adds_by_tma(kernel, *args):
    raw_cuda.require_nvrtc()
    lowered = ct.inspect(kernel, args, arch="sm_90a").lowered_ir
    assert (" adds" in lowered) != (" = atomic " in lowered)
    return " adds" in lowered


def test_only_relaxed_additions_to_a_box_take_tma():
    args = *factors(256, 256), np.zeros((512, 256), np.float32), 128
    assert adds_by_tma(through_a_view, *args)
    assert adds_by_tma(by_indices, *args, 3)
    for kernel in transposed, to_every_other_row, with_an_order:
        assert not adds_by_tma(kernel, *args)
    assert not adds_by_tma(through_a_view, *args[:2], args[2].astype(np.float64), 64)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int64])
@pytest.mark.parametrize("n", [200, 197])
def test_split_k(device, dtype, n):
    """A row of 197 ends inside TMA's 16 bytes, so the threads add it."""
    a, b = factors(150, n)
    whole = device.array(np.full((150, 208), 3, dtype))
    c = device.view(whole, lambda x: x[:, :n])
    device.launch((2, 2, 3), through_a_view, device.array(a), device.array(b), c, 128)
    found = device.numpy(whole).astype(np.float64)
    np.testing.assert_array_equal(found[:, :n], 3 + product(a, b))
    assert (found[:, n:] == 3).all()


@pytest.mark.parametrize("shift", [5, -5, -70])
def test_a_box_may_start_anywhere(device, shift):
    (a, b), c = factors(128, 128), np.zeros((128, 128), np.float32)
    device.run((2, 2, 2), by_indices, a, b, c, 64, shift)
    np.testing.assert_array_equal(c, np.eye(128, k=-shift) @ product(a, b))


def test_additions_keep_their_order_with_other_accesses(device):
    a, b = factors(256, 128)
    c, seen = np.zeros((2, 256, 128), np.float32)
    device.run((2, 1), between_a_store_and_a_load, a, b, c, seen, 128)
    np.testing.assert_array_equal(seen, 1 + 4 * product(a, b))


@ct.kernel
def in_every_step(a, b, c, tile: Int):
    for k in range(ct.cdiv(a.shape[1], 64)):
        x = ct.load(a, (ct.bid(0), k), (tile, 64), padding_mode=ZERO)
        y = ct.load(b, (k, ct.bid(1)), (64, tile), padding_mode=ZERO)
        part = ct.mma(x, y, ct.zeros((tile, tile), ct.float32))
        c.tiled_view((tile, tile)).atomic_store_add((ct.bid(0), ct.bid(1)), part)
    ct.store(c, (ct.bid(0), ct.bid(1)), 2 * ct.load(c, (ct.bid(0), ct.bid(1)), (tile, tile)))


def test_the_sender_makes_the_additions_of_a_mainloop():
    raw_cuda.require_nvrtc()
    args = *factors(256, 256), np.zeros((256, 256), np.float32), 128
    assert "adds async" in ct.inspect(in_every_step, args, arch="sm_90a").lowered_ir
    assert "role=sender" not in ct.inspect(through_a_view, args, arch="sm_90a").lowered_ir


@pytest.mark.parametrize("n", [200, 197])
def test_a_block_reads_what_its_sender_has_added(device, n):
    (a, b), c = factors(300, n), np.zeros((300, 208), np.float32)[:, :n]
    device.run((3, 2), in_every_step, a, b, c, 128)
    np.testing.assert_array_equal(c, 2 * product(a, b))


@ct.kernel
def stored_and_added(a, b, whole, rows, tile: Int):
    c, part, at = whole.slice(0, 0, rows), part_of_product(a, b, tile), (ct.bid(0), ct.bid(1))
    ct.store(c, at, part)
    c.tiled_view((tile, tile)).atomic_store_add(at, part)


def test_a_store_and_an_addition_to_a_slice_have_a_tensor_map_each(device):
    (a, b), c = factors(128, 128), np.zeros((128, 128), np.float32)
    device.run((2, 2), stored_and_added, a, b, c, 100, 64)
    np.testing.assert_array_equal(c[:100], 2 * product(a, b)[:100])
    assert not c[100:].any()


def test_among_several_gpus_the_threads_add_at_system_scope(monkeypatch):
    raw_cuda.require_nvrtc()
    monkeypatch.setenv("TILEWIRE_SYSTEM_SCOPE", "1")
    args = *factors(256, 256), np.zeros((256, 256), np.float32), 128
    ptx = ct.inspect(through_a_view, args, arch="sm_90a", n_pes=2).ptx
    assert "red.relaxed.sys" in ptx and "cp.reduce" not in ptx


@ct.kernel
def beside_held_operands(a, b, c, count: Int):
    held = tuple(ct.load(b, (i, 0), (128, 64)) for i in ct.static_iter(range(count)))
    for i in range(a.shape[0] // 64):
        x, total = ct.load(a, (i, 0), (64, 128)), ct.zeros((64, 64), ct.float32)
        for y in ct.static_iter(held):
            total = ct.mma(x, y, total)
        c.tiled_view((64, 64)).atomic_store_add((i, 0), total)


@pytest.mark.parametrize(("count", "has_room"), [(11, True), (12, False)])
def test_additions_that_have_no_room_leave_a_remark(count, has_room):
    raw_cuda.require_nvrtc()
    a, b = np.zeros((2, 2048, 128), np.float16)
    found = ct.inspect(beside_held_operands, (a, b, a.astype(np.float32), count), arch="sm_90a")
    assert (" adds" in found.lowered_ir) == has_room
    assert any("threads make the atomic" in each.text for each in found.remarks) != has_room
