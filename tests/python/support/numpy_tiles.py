"""The tile operations that random programs use, in NumPy: an oracle that shares no code with us.

A kernel's source runs as plain Python with an instance of `NumpyTiles` as its `ct`.
"""

import types

import ml_dtypes
import numpy as np


def numpy_dtype(name):
    """A `tfloat32` is a float32 here, since random programs keep to values that both hold."""
    name = "float32" if name == "tfloat32" else name
    return np.dtype(getattr(ml_dtypes, name, None) or getattr(np, name))


class Array(np.ndarray):
    def slice(self, axis, start, stop):
        return self[(slice(None),) * axis + (slice(start, stop),)]


def box(index, shape):
    return tuple(slice(i * extent, (i + 1) * extent) for i, extent in zip(index, shape))


def corner(part):
    return tuple(slice(extent) for extent in part.shape)


def active_elements(array, indices, mask):
    """Which lanes are active, and the coordinates of those."""
    *indices, active = np.broadcast_arrays(*indices, mask)
    for index, extent in zip(indices, array.shape):
        active = active & (index >= 0) & (index < extent)
    return active, tuple(index[active] for index in indices)


class NumpyTiles:
    PaddingMode = types.SimpleNamespace(ZERO=None)

    minimum, maximum, bitwise_not = np.minimum, np.maximum, np.invert

    def __init__(self, block):
        self.block = block

    def __getattr__(self, name):
        """Dtypes, and the functions that NumPy spells alike."""
        found = getattr(np, name, None)
        return numpy_dtype(name) if found is None or isinstance(found, type) else found

    def bid(self, _axis):
        return np.int32(self.block)

    def load(self, array, index, shape, order=None, padding_mode=None):
        part = array.transpose(order or tuple(range(array.ndim)))[(*box(index, shape), ...)]
        tile = np.zeros(shape, array.dtype)
        tile[corner(part)] = part
        return tile

    def store(self, array, index, tile, order=None):
        part = array.transpose(order or tuple(range(array.ndim)))[
            (*box(index, np.shape(tile)), ...)
        ]
        part[...] = np.asarray(tile)[corner(part)]

    def gather(self, array, indices, mask=True, padding_value=0):
        active, where = active_elements(array, indices, mask)
        tile = np.full(active.shape, padding_value, array.dtype)
        tile[active] = array[where]
        return tile

    def scatter(self, array, indices, value, mask=True):
        active, where = active_elements(array, indices, mask)
        array[where] = value[active]

    def atomic_add(self, array, indices, update):
        active, where = active_elements(array, indices, True)
        np.add.at(array, where, update[active])

    def astype(self, x, dtype):
        return np.asarray(x).astype(dtype)

    def bitcast(self, x, dtype):
        return np.array(x).view(dtype)

    def permute(self, x, axes):
        return np.transpose(x, axes)

    def cat(self, tiles, axis):
        return np.concatenate(tiles, axis)

    def extract(self, x, index, shape):
        return x[box(index, shape)]

    def insert(self, x, index, value):
        x = x.copy()
        x[box(index, value.shape)] = value
        return x

    def cdiv(self, x, y):
        return x // y + (x % y != 0).astype(x.dtype)

    def rsqrt(self, x):
        return 1 / np.sqrt(x)

    def sum(self, x, axis=None, keepdims=False):
        return np.sum(x, axis, x.dtype, keepdims=keepdims)

    def argmax(self, x, axis, keepdims):
        return np.argmax(x, axis, keepdims=keepdims).astype(np.int32)

    def argmin(self, x, axis, keepdims):
        return np.argmin(x, axis, keepdims=keepdims).astype(np.int32)

    def cumsum(self, x, axis, reverse):
        return self.scan((x,), axis, lambda a, b: (a + b,), None, reverse)[0]

    def reduce(self, x, axis, func, identity):
        return np.take(self.scan((x,), axis, lambda a, b: (func(a, b),), identity)[0], -1, axis)

    def scan(self, tiles, axis, func, identity, reverse=False):
        results = [tile.copy() for tile in tiles]
        views = [np.moveaxis(result, axis, 0)[:: -1 if reverse else 1] for result in results]
        for i in range(1, len(views[0])):
            combined = func(*(view[i - 1] for view in views), *(view[i] for view in views))
            for view, value in zip(views, combined):
                view[i] = value
        return tuple(results)

    def mma(self, x, y, acc):
        if acc.dtype == np.int32:
            return saturating_mma(x, y, acc).view(type(acc))
        product = x.astype(np.float64) @ y.astype(np.float64)
        return acc + product.astype(np.int64).astype(acc.dtype)


def saturating_mma(x, y, acc):
    total = acc.astype(np.int64)
    for run in (slice(first, first + 32) for first in range(0, x.shape[-1], 32)):
        total = np.clip(total + x[..., run].astype(np.int64) @ y[..., run, :], -(2**31), 2**31 - 1)
    return total.astype(np.int32)


def run(source, blocks, arguments):
    """Runs the function `program` of `source` for each block, in place."""
    arguments = [x.view(Array) if isinstance(x, np.ndarray) else np.int32(x) for x in arguments]
    for block in range(blocks):
        names = {"ct": NumpyTiles(block)}
        exec(source, names)
        with np.errstate(all="ignore"):
            names["program"](*arguments)
