"""TMA on arrays that only the device knows: a list's items, slices and peers' copies."""

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import ZERO, product, small_integers, tile_of_product
from raw_cuda import aligned_copy

import tilewire as ct

MODES = pytest.mark.parametrize("in_shared", [False, True])


def listed(a, b, c):
    for group in range(len(c)):
        for row in range(ct.bid(0), ct.cdiv(c[group].shape[0], 64), ct.num_blocks(0)):
            total = tile_of_product(a[group], b[group], row, 0, 64, 64, 64, None, ct.float32)
            ct.store(c[group], (row, 0), total.astype(ct.float16))


def padded(rows, columns, seed):
    return aligned_copy(small_integers((rows, -(-columns // 8) * 8 + 8), np.float16, seed))


def groups():
    """More than a switch has slots; some are empty, and some rows end inside 16 bytes."""
    sizes = (
        [(70, 64, 64), (0, 8, 8), (64, 40, 0), (9, 61, 200)] + [(64, 64, 8)] * 9 + [(200, 8, 70)]
    )
    a = [padded(m, k, i)[:, :k] for i, (m, _, k) in enumerate(sizes)]
    b = [padded(k, n, i + 20)[:, :n] for i, (_, n, k) in enumerate(sizes)]
    whole = [padded(m, n, 0) for m, n, _ in sizes]
    return a, b, [each[:, :n] for each, (_, n, _) in zip(whole, sizes, strict=True)], whole


@MODES
def test_each_group_has_its_own_shape(gpu, in_shared):
    kernel = ct.kernel(listed, maps_in_shared=in_shared)
    for blocks in [1, 3]:
        a, b, c, whole = groups()
        gpu.run((blocks,), kernel, a, b, c)
        for x, y, result, around in zip(a, b, c, whole, strict=True):
            np.testing.assert_array_equal(result, product(x, y))
            n = y.shape[1]
            np.testing.assert_array_equal(around[:, n:], padded(len(x), n, 0)[:, n:])


def test_tuning_chooses_between_the_modes(gpu, monkeypatch):
    monkeypatch.setattr("tilewire.tune._search._MAX_SAMPLES", 5)
    a, b, c = ([gpu.array(x) for x in arrays[:1]] for arrays in groups()[:3])
    result = ct.tune.exhaustive_search(
        [False, True],
        gpu.stream,
        grid_fn=lambda _: (2,),
        kernel=ct.kernel(listed),
        args_fn=lambda _: (a, b, c),
        hints_fn=lambda in_shared: {"maps_in_shared": in_shared},
    )
    assert [each.config for each in result.successes] == [False, True]
    np.testing.assert_array_equal(gpu.numpy(c[0]), product(gpu.numpy(a[0]), gpu.numpy(b[0])))


@MODES
def test_lists_use_tma(in_shared):
    raw_cuda.require_nvrtc()
    compiled = ct.inspect(ct.kernel(listed, maps_in_shared=in_shared), groups()[:3], arch="sm_90a")
    assert "cp.async.bulk.tensor.2d.global" in compiled.ptx and "cp.async.cg" not in compiled.ptx
    assert ("tensormap.cp_fenceproxy" in compiled.ptx) == in_shared
    assert not compiled.remarks


@ct.kernel
def pass_on(a, b, inbox, flags, out):
    """Multiplies the left neighbour's `a`, and hands the product to the right one."""
    me, n = ct.comm.my_pe(), ct.comm.n_pes()
    total = tile_of_product(
        ct.comm.peer(a, (me - 1) % n), b, ct.bid(0), 0, 64, 64, 64, None, ct.float32
    )
    ct.comm.put(inbox, (ct.bid(0), 0), total, (me + 1) % n, signal=(flags, ct.bid(0)))
    ct.comm.wait(flags, ct.bid(0), 1)
    ct.store(out, (ct.bid(0), 0), ct.load(inbox, (ct.bid(0), 0), (64, 64), padding_mode=ZERO))


def test_peers_are_read_and_written_by_tma(gpu):
    a = [small_integers((150, 200), np.float16, pe) for pe in range(3)]
    b = small_integers((200, 64), np.float16, 9)

    def main(world):
        inbox, out = (world.zeros((150, 64), ct.float32) for _ in range(2))
        arguments = world.array(a[world.my_pe]), world.array(b), inbox, world.zeros((3,), ct.int32)
        ct.launch(world.stream, (3,), pass_on, (*arguments, out))
        return out.numpy(), ct.inspect(pass_on, (*arguments, out)).lowered_ir.count("map_switch")

    for pe, (out, switches) in enumerate(ct.comm.run(main, n_pes=3, device="cuda")):
        np.testing.assert_array_equal(out, product(a[pe - 2], b))
        assert switches == 2
