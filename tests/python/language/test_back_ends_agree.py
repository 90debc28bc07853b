"""Where cuTile leaves a result open, a GPU gives the one that the CPU does."""

import numpy as np
import pytest
import raw_cuda
from pe_checks import PES, launch, on_each_pe, right_neighbour

import tilewire as ct

T = 64
TILE = (T, T)
LEAST, GREATEST = -(2**31), 2**31 - 1


@ct.kernel
def list_the_range(out, start, stop, step):
    trips = 0
    for i in range(start, stop, step):
        trips += 1
        ct.store(out, trips, i)
    ct.store(out, 0, trips)


def test_a_range_follows_python_with_a_step_of_either_sign(device):
    for bounds in [
        (88, -1, -8),
        (8, 0, -8),
        (0, 8, -1),
        (8, 0, 3),
        (0, 8, 3),
        (5, 5, -1),
        (LEAST + 5, LEAST, -3),
        (GREATEST - 5, GREATEST, 3),
        (GREATEST, LEAST, LEAST),
        (LEAST, GREATEST, GREATEST),
    ]:
        out, expected = np.zeros(16, np.int32), range(*bounds)
        device.run((1,), list_the_range, out, *bounds)
        assert out[: 1 + out[0]].tolist() == [len(expected), *expected]


@ct.kernel
def sum_products(a, b, c, start, stop, step):
    total = ct.zeros(TILE, ct.float32)
    for _ in range(8):  # Were a stage kept after each inner loop, the channel would run out.
        for k in range(start, stop, step):
            total = ct.mma(ct.load(a, (0, k), TILE), ct.load(b[0], (k, 0), TILE), total)
    ct.store(c, (0, 0), total)


def test_a_pipeline_counts_down(device):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, s).astype(np.float16) for s in [(T, 6 * T), (6 * T, T)])
    c = np.zeros(TILE, np.float32)
    device.run((1,), sum_products, a, [b], c, 5, 0, -2)
    odd = np.arange(6 * T) // T % 2 == 1
    np.testing.assert_array_equal(c / 8, a[:, odd].astype(np.float32) @ b[odd].astype(np.float32))


def test_the_checks_of_steps_and_list_indices_leave_wgmma_pipelined():
    raw_cuda.require_nvrtc()
    a = np.zeros(TILE, np.float16)
    found = ct.inspect(sum_products, (a, [a], np.zeros(TILE, np.float32), 0, 1, 1))
    assert "trap" in found.ptx
    assert found.remarks == ()


@ct.kernel
def fill_an_item(arrays, index):
    ct.store(arrays[index], 0, 1)


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        (list_the_range, lambda x: (x, 0, 4, 0), "the step of a range is zero"),
        (fill_an_item, lambda x: ([x, x], 2), "outside the list"),
        (fill_an_item, lambda x: ([x, x], -1), "outside the list"),
    ],
    ids=["zero step", "past the list", "before the list"],
)
def test_what_python_refuses_fails_the_launch(device, kernel, arguments, message):
    def main(world):
        launch(world, kernel, *arguments(world.zeros(8, ct.int32)))
        world.synchronize()

    with pytest.raises(RuntimeError, match=message) as caught:
        ct.comm.run(main, 1, device.comm)
    assert "test_back_ends_agree.py" in str(caught.value)


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_zero_divisors_and_oversized_shifts(device, dtype):
    @ct.kernel
    def kernel(x, zero, count, out):
        a, b, c = ct.load(x, 0, 4), ct.load(zero, 0, 4), ct.load(count, 0, 4)
        results = a // b, a % b, ct.cdiv(a, b), a << c, a >> c
        for i in ct.static_iter(range(5)):
            ct.store(out, i, results[i])

    x, out = np.array([-7, 0, 5, 20], dtype), np.ones(20, dtype)
    device.run((1,), kernel, x, np.zeros(4, dtype), np.full(4, 8 * x.itemsize + 1, dtype), out)
    assert out.tolist() == [*[0] * 12, *(x << 1), *(x >> 1)]


def test_a_slice_is_pulled_into_its_array(device):
    @ct.kernel
    def kernel(x, length, start, stop):
        part = x.slice(0, start, stop)
        ct.store(part, 0, ct.full(32, 1, ct.int32))
        ct.store(length, 0, part.shape[0])

    for start, stop in [(4, 20), (-4, 3), (10, 20), (6, 2), (-8, -2), (LEAST, GREATEST)]:
        memory, length = device.zeros(64, np.int32), device.zeros(1, np.int32)
        device.launch((1,), kernel, device.view(memory, lambda x: x[16:24]), length, start, stop)
        expected = np.zeros(64, np.int32)
        expected[16:24][max(start, 0) : max(stop, 0)] = 1
        np.testing.assert_array_equal(device.numpy(memory), expected)
        assert device.numpy(length)[0] == expected.sum()


def tile_at(array, row, column, shape):
    """With zeros outside the array."""
    margin = 4 * T
    return np.pad(array, margin)[margin + row :, margin + column :][: shape[0], : shape[1]]


def stored_at(array, row, column, tile):
    margin = 4 * T
    padded = np.pad(array, margin)
    padded[margin + row :, margin + column :][: tile.shape[0], : tile.shape[1]] = tile
    return padded[margin:-margin, margin:-margin]


STARTS = [(-1, 0), (0, -1), (-2, -3), (1, 1), (-30, 0)]


def overlapping_tiles(array, shape, steps):
    return array.tiled_view(shape, traversal_steps=steps, padding_mode=ct.PaddingMode.ZERO)


@pytest.mark.parametrize("steps", [(3, 1), (3, 8)], ids=["by elements", "by vectors"])
def test_a_tile_may_start_before_its_array(device, steps):
    @ct.kernel
    def kernel(x, loaded, stored, i, j):
        tile = overlapping_tiles(x, (16, 32), steps).load((i, j))
        ct.store(loaded, (0, 0), tile)
        overlapping_tiles(stored, (16, 32), steps).store((i, j), tile + 1)

    x = np.arange(1, 1 + 12 * 24, dtype=np.int32).reshape(12, 24)[:, :21]
    for i, j in STARTS:
        loaded, stored = np.zeros((16, 32), np.int32), np.zeros((12, 24), np.int32)[:, :21]
        device.run((1,), kernel, x, loaded, stored, i, j)
        at = i * steps[0], j * steps[1]
        np.testing.assert_array_equal(loaded, tile_at(x, *at, (16, 32)))
        np.testing.assert_array_equal(stored, stored_at(0 * x, *at, loaded + 1))


@pytest.mark.parametrize("allow_tma", [True, False])
def test_a_products_tiles_may_start_before_their_arrays(device, allow_tma):
    @ct.kernel
    def kernel(a, b, c, i, j):
        x = overlapping_tiles(a, TILE, (3, 8)).load((i, j), allow_tma=allow_tma)
        total = ct.mma(x, ct.load(b, (0, 0), TILE), ct.zeros(TILE, ct.float32))
        overlapping_tiles(c, TILE, (3, 8)).store((i, j), total.astype(c.dtype) + 1)

    a, b = np.random.default_rng(1).integers(-2, 3, (2, *TILE)).astype(np.float16)
    for i, j in STARTS:
        c = np.zeros(TILE, np.float16)
        device.run((1,), kernel, a, b, c, i, j)
        product = tile_at(a, 3 * i, 8 * j, TILE) @ b
        np.testing.assert_array_equal(c, stored_at(0 * c, 3 * i, 8 * j, product + 1))


def test_a_peers_tile_may_start_before_its_array(device):
    @ct.kernel
    def kernel(x, loaded, stored, i, j):
        theirs = tuple(
            ct.comm.peer(each, right_neighbour()) for each in ct.static_iter((x, stored))
        )
        tile = overlapping_tiles(theirs[0], (8, 16), (3, 1)).load((i, j))
        ct.store(loaded, (0, 0), tile)
        overlapping_tiles(theirs[1], (8, 16), (3, 1)).store((i, j), tile + 1)

    x = np.arange(1, 1 + 6 * 16, dtype=np.int32).reshape(6, 16)

    @on_each_pe(device)
    def main(world):
        for i, j in STARTS:
            loaded, stored = world.zeros((8, 16), ct.int32), world.zeros(x.shape, ct.int32)
            launch(world, kernel, world.array(x), loaded, stored, i, j)
            world.barrier()
            expected = tile_at(x, 3 * i, j, (8, 16))
            np.testing.assert_array_equal(loaded.numpy(), expected)
            np.testing.assert_array_equal(stored.numpy(), stored_at(0 * x, 3 * i, j, expected + 1))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_any_members_nan_reaches_the_extremes_of_a_collective(device, dtype):
    @ct.kernel
    def kernel(x, out):
        tile = ct.load(x, 0, 8)
        ct.store(out, 0, ct.comm.all_reduce(tile, "max"))
        ct.store(out, 1, ct.comm.all_reduce(tile, "min"))
        ct.store(out, 2, ct.comm.reduce_scatter(ct.broadcast_to(tile, (PES, 8)), "max"))

    values = np.arange(PES * 8, dtype=dtype).reshape(PES, 8)
    np.fill_diagonal(values, np.nan)

    @on_each_pe(device)
    def main(world):
        out = world.zeros(24, dtype)
        launch(world, kernel, world.array(values[world.my_pe]), out)
        expected = values.max(0), values.min(0), values.max(0)
        np.testing.assert_array_equal(out.numpy(), np.concatenate(expected))


def test_too_many_arguments_are_refused_before_nvrtc_runs():
    @ct.kernel
    def fill(groups):
        ct.store(groups[0][0], 0, 1.0)

    with pytest.raises(ct.TileUnsupportedFeatureError, match="at most 32764") as caught:
        ct.inspect(fill, (((np.ones(4, np.float32),) * 900,) * 3,), "sm_80")
    assert caught.value.loc.filename == __file__


def test_arguments_up_to_the_limit_arrive(device):
    @ct.kernel
    def kernel(out, arrays):
        ct.store(out, 0, arrays[-1].shape[-1])

    out, bytes_264 = device.zeros(1, np.int32), device.zeros((*[1] * 31, 7))
    device.launch((1,), kernel, out, (bytes_264,) * 123)
    assert device.numpy(out)[0] == 7
