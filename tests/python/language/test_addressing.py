"""The ways to address an array besides a plain tile index: orders, views, indices and offsets."""

import numpy as np

import tilewire as ct

OLD, UPDATE = np.int32([12, -7, 5, 0]), np.int32([10, 3, -6, 9])
UPDATED = np.int32(
    [
        OLD + UPDATE,
        np.maximum(OLD, UPDATE),
        np.minimum(OLD, UPDATE),
        OLD & UPDATE,
        OLD | UPDATE,
        OLD ^ UPDATE,
    ]
)


def numbers(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def test_order_permutes_the_index_and_the_shape(device):
    @ct.kernel
    def kernel(x, y, z):
        tile = ct.load(x, (1, 0, 2), (4, 2, 1), order=(2, 0, 1))
        ct.store(y, (0, 0, 0), tile)
        ct.store(z, (1, 0, 2), tile, order=(2, 0, 1))

    x, y, z = numbers(2, 3, 8), np.zeros((4, 2, 1), np.float32), np.zeros((2, 3, 8), np.float32)
    device.run((1,), kernel, x, y, z)
    np.testing.assert_array_equal(y, x[:, 2:, 4:].transpose(2, 0, 1))
    x[:, :2], x[:, :, :4] = 0, 0
    np.testing.assert_array_equal(z, x)


def test_overlapping_view_adds_atomically(device):
    @ct.kernel
    def kernel(x):
        view = x.tiled_view(4, traversal_steps=3)
        for i in range(view.num_tiles(0)):
            view.atomic_store_add(i, 1)

    x = np.zeros(8, np.int32)
    device.run((2,), kernel, x)
    assert x.tolist() == [2, 2, 2, 4, 2, 2, 4, 2]


def test_advanced_indexing_pads_every_axis(device):
    @ct.kernel
    def kernel(x, y):
        indices = ct.astile((2, 9), dtype=ct.int32), ct.Slice(3, 4)
        ct.store(y, (0, 0), ct.load_advanced_indexing(x, indices, padding_mode=ct.PaddingMode.ZERO))

    x, y = numbers(3, 5), np.ones((2, 4), np.float32)
    device.run((1,), kernel, x, y)
    assert y.tolist() == [[x[2, 3], x[2, 4], 0, 0], [0] * 4]


def test_advanced_indexing_stores_only_inside_the_array(device):
    @ct.kernel
    def kernel(x, y):
        indices = ct.astile((2, 9, 0, 3), dtype=ct.int32), ct.Slice(3, 4)
        ct.store_advanced_indexing(y, indices, ct.load(x, (0, 0), (4, 4)))

    x, y, expected = numbers(4, 4), np.zeros((3, 5), np.float32), np.zeros((3, 5))
    device.run((1,), kernel, x, y)
    expected[2, 3:], expected[0, 3:] = x[0, :2], x[2, :2]
    np.testing.assert_array_equal(y, expected)


def test_each_atomic_store_of_a_view(device):
    @ct.kernel
    def kernel(x, update):
        view, tile = x.tiled_view(4), ct.load(update, 0, 4)
        view.atomic_store_add(0, tile)
        view.atomic_store_max(1, tile)
        view.atomic_store_min(2, tile)
        view.atomic_store_and(3, tile)
        view.atomic_store_or(4, tile)
        view.atomic_store_xor(5, tile)

    x = np.tile(OLD, 6)
    device.run((1,), kernel, x, UPDATE)
    np.testing.assert_array_equal(x, UPDATED.ravel())


def test_raw_memory_ignores_strides_and_obeys_its_mask(device):
    @ct.kernel
    def kernel(x, y):
        at = ct.arange(8, dtype=ct.int32)
        tile = x.get_raw_memory().load_offset(at, mask=at < 6, padding_value=-1)
        y.get_raw_memory().store_offset(7 - at, tile, mask=at != 2)

    x, y = numbers(2, 3).T, np.zeros((2, 4), np.float32)
    device.run((1,), kernel, x, y)
    assert y.ravel().tolist() == [-1, -1, 6, 5, 4, 0, 2, 1]


def test_each_atomic_of_raw_memory_gives_the_old_value(device):
    @ct.kernel
    def kernel(x, update, seen):
        raw, at, tile = x.get_raw_memory(), ct.arange(4, dtype=ct.int32), ct.load(update, 0, 4)
        mask = at != 3
        olds = (
            raw.atomic_add_offset(at, tile, mask=mask),
            raw.atomic_max_offset(at + 4, tile, mask=mask),
            raw.atomic_min_offset(at + 8, tile, mask=mask),
            raw.atomic_and_offset(at + 12, tile, mask=mask),
            raw.atomic_or_offset(at + 16, tile, mask=mask),
            raw.atomic_xor_offset(at + 20, tile, mask=mask),
            raw.atomic_xchg_offset(at + 24, tile, mask=mask),
            raw.atomic_cas_offset(at + 28, ct.where(at == 1, -7, 0), tile, mask=mask),
        )
        for row, old in ct.static_iter(enumerate(olds)):
            ct.store(seen, (row, 0), old[None, :])

    x, seen = np.tile(OLD, (8, 1)), np.zeros((8, 4), np.int32)
    device.run((1,), kernel, x, UPDATE, seen)
    expected = np.vstack([UPDATED, UPDATE, [12, 3, 5, 0]])
    expected[:, 3] = OLD[3]
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(seen[:, :3], np.tile(OLD[:3], (8, 1)))


def test_a_slice_at_a_promised_multiple(device):
    @ct.kernel
    def kernel(x, y, start):
        start = ct.assume_divisible_by(start, 4)
        ct.store(y, 0, ct.load(x.slice(0, start, start + 512), 0, 512))

    x, y = numbers(1024), np.zeros(512, np.float32)
    device.run((1,), kernel, x, y, 12)
    np.testing.assert_array_equal(y, x[12:524])
