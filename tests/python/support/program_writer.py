"""The bookkeeping behind random_programs.py: text, arguments, and operands of any type."""

import contextlib
import dataclasses
import math
import random

import numpy as np
from numpy_tiles import numpy_dtype

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
# Each holds every whole number up to this.
EXACT_UP_TO = {"float16": 2**11, "bfloat16": 2**8, "float32": 2**24, "float64": 2**24}
FLOATS = list(EXACT_UP_TO)
NUMBERS = [*INTEGERS, *FLOATS, "int32", "float16", "float32", "float32"]
DTYPES = [*NUMBERS, "bool_"]
SMALL = 3  # The bound of a float that was loaded or tamed.
MOST_ITERATIONS = 3


@dataclasses.dataclass(eq=False)
class Tile:
    name: str
    dtype: str
    shape: tuple
    bound: int  # Of a float's magnitude.
    used: bool = False

    def __str__(self):
        self.used = True
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)


def as_tuple(items):
    items = list(map(str, items))
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def random_values(rng, dtype, shape):
    numbers = np.random.default_rng(rng.getrandbits(32))
    if dtype in INTEGERS and rng.random() < 0.5:
        return numbers.integers(0, 2**64, shape, np.uint64).astype(dtype)
    least, most = (0, 1) if dtype == "bool_" else (-SMALL, SMALL)
    return numbers.integers(least, most + 1, shape).astype(numpy_dtype(dtype))


def with_random_layout(rng, values, reversible):
    """The same values, maybe transposed, padded, misaligned, strided or reversed."""
    rank, kind = values.ndim, rng.choice(["dense", "dense", "aligned", "aligned", "any", "any"])
    order = rng.sample(range(rank), rank) if rng.random() < 0.3 else list(range(rank))
    padded, selection = [], []
    for axis in order:
        extent = values.shape[axis]
        start, step = (rng.randrange(3), rng.choice([1, 1, 2])) if kind == "any" else (0, 1)
        unit = 16 if kind == "aligned" and axis == order[-1] else 1
        padded.append(-(-(start + extent * step) // unit) * unit)
        selection.append(slice(start, start + extent * step, step))
    size = math.prod(padded) * values.itemsize
    memory = np.zeros(size + 64, np.uint8)
    storage = memory[-memory.ctypes.data % 64 :][:size].view(values.dtype).reshape(padded)
    array = storage[(*selection, ...)].transpose(np.argsort(order))
    if rank and rng.random() < 0.1 and reversible:
        array = array[::-1]
    array[...] = values
    return array


class Writer:
    """Keeps the text, the arguments and the tiles in scope, and finds operands of any type."""

    def __init__(self, seed, reversible):
        self.rng, self.reversible = random.Random(seed), reversible
        self.blocks = self.rng.choice([1, 2, 3])
        self.arguments = {"n": self.rng.randint(0, MOST_ITERATIONS)}
        self.lines, self.tiles, self.counters, self.rounded = [], [], [], set()
        self.depth = self.names = 0

    def chance(self, probability):
        return self.rng.random() < probability

    def fresh(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def write(self, line):
        self.lines.append("    " * (self.depth + 1) + line)

    def define(self, expression, dtype, shape, bound=SMALL):
        tile = Tile(self.fresh("t"), dtype, tuple(shape), bound if dtype in FLOATS else 0)
        self.write(f"{tile.name} = {expression}")
        self.tiles.append(tile)
        return tile

    def like(self, tile, expression, **changes):
        fields = {"dtype": tile.dtype, "shape": tile.shape, "bound": tile.bound} | changes
        return self.define(expression, **fields)

    def shape(self, size=None, least_rank=0):
        """Shares the factors of two of `size` among a random number of axes."""
        size = size or 2 ** self.rng.choice([0, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12])
        shape = [1] * max(self.rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 4]), least_rank, size > 1)
        weights = [self.rng.random() for _ in shape]
        while math.prod(shape) < size:
            shape[self.rng.choices(range(len(shape)), weights)[0]] *= 2
        return tuple(shape)

    def permutation(self, rank):
        return tuple(self.rng.sample(range(rank), rank))

    def ragged(self, extent, tiles=1):
        """The length of an axis that has `tiles` tiles, the last maybe in part."""
        return extent * tiles - (self.rng.randrange(extent) if self.chance(0.4) else 0)

    def array(self, dtype, shape, read_only=False):
        name, values = self.fresh("a"), random_values(self.rng, dtype, shape)
        array = with_random_layout(self.rng, np.asarray(values), self.reversible)
        if read_only and shape and self.chance(0.05):
            array = np.broadcast_to(array[:1], shape)
        self.arguments[name] = array
        return name

    def scalar(self):
        return self.rng.choice(["n", "ct.bid(0)", *self.counters, *self.counters])

    def index(self, count):
        if count == 1 or self.chance(0.3):
            return self.rng.randrange(count)
        return f"({self.scalar()} + {self.rng.randrange(count)}) % {count}"

    def load_expression(self, dtype, shape, counts, index):
        rank = len(shape)
        order = self.permutation(rank) if self.chance(0.25) else tuple(range(rank))
        lengths = [self.ragged(shape[k], counts[k]) for k in np.argsort(order)]
        array = self.array(dtype, lengths, read_only=True)
        options = f"order={order}, " * (list(order) != sorted(order))
        return f"ct.load({array}, {as_tuple(index)}, {shape}, {options}padding_mode=ZERO)"

    def load(self, dtype=None, shape=None):
        dtype, shape = dtype or self.rng.choice(DTYPES), self.shape() if shape is None else shape
        counts = [self.rng.choice([1, 1, 2, 3]) for _ in shape]
        expression = self.load_expression(dtype, shape, counts, list(map(self.index, counts)))
        return self.define(expression, dtype, shape)

    def tamed(self, tile, limit=SMALL):
        if tile.bound <= limit:
            return tile
        return self.like(tile, f"{tile} % {2 * SMALL + 1} - {SMALL}", bound=SMALL)

    def converted(self, tile, dtype):
        if tile.dtype == dtype:
            return tile
        text, bound = str(tile), max(tile.bound, 2 * SMALL)
        if tile.dtype in FLOATS and dtype in FLOATS:
            tile = self.tamed(tile, EXACT_UP_TO[dtype])
            text, bound = str(tile), tile.bound
        elif tile.dtype in FLOATS and dtype in INTEGERS:
            text = f"ct.astype({tile}, ct.int32)"
        elif tile.dtype in INTEGERS and dtype in FLOATS:
            text = f"{tile} % {2 * SMALL + 1}"
        return self.like(tile, f"ct.astype({text}, ct.{dtype})", dtype=dtype, bound=bound)

    def reshaped(self, tile, shape):
        if tile.shape == shape:
            return tile
        return self.like(tile, f"ct.reshape({tile}, {shape})", shape=shape)

    def stretchable(self, tile, shape):
        """`tile` made into one that broadcasts to `shape`, with as much of its content as fits."""
        within = list(shape)
        while math.prod(within) > tile.size:
            within[self.rng.choice([k for k, extent in enumerate(within) if extent > 1])] = 1
        surplus = tile.size // math.prod(within)
        if surplus == 1:
            return self.reshaped(tile, tuple(within))
        axis = self.rng.randint(0, len(within))
        stack = (*within[:axis], surplus, *within[axis:])
        stacked = self.reshaped(self.converted(tile, "int32"), stack)
        return self.define(f"ct.sum({stacked}, {axis})", "int32", within)

    def fitted(self, tile, dtype, shape, exactly=True):
        if tile.shape != shape:
            tile = self.stretchable(tile, shape)
        tile = self.converted(tile, dtype)
        if tile.shape == shape or not exactly:
            return tile
        return self.like(tile, f"ct.broadcast_to({tile}, {shape})", shape=shape)

    def pick(self, dtypes=DTYPES, least_rank=0):
        """Any tile, most often one that nothing has used."""
        unused = [tile for tile in self.tiles if not tile.used]
        tile = self.rng.choice(unused if unused and self.chance(0.7) else self.tiles)
        if len(tile.shape) < least_rank:
            tile = self.reshaped(tile, self.shape(tile.size, least_rank))
        return tile if tile.dtype in dtypes else self.converted(tile, self.rng.choice(dtypes))

    def operand(self, dtype, shape, exactly=True):
        if self.chance(0.5):
            return self.fitted(self.rng.choice(self.tiles), dtype, shape, exactly)
        if not exactly:
            shape = tuple(1 if self.chance(0.3) else extent for extent in shape)
        return self.load(dtype, shape)

    def output(self, tile):
        """Each block stores to its own tile of a new array."""
        tile = tile if tile.shape else self.reshaped(tile, (1,))
        rank = len(tile.shape)
        counts = [self.blocks] + [1] * (rank - 1)
        order = self.permutation(rank) if self.chance(0.25) else tuple(range(rank))
        lengths = [self.ragged(tile.shape[k], counts[k]) for k in np.argsort(order)]
        array, index = self.array(tile.dtype, lengths), as_tuple(["ct.bid(0)"] + [0] * (rank - 1))
        self.write(f"ct.store({array}, {index}, {tile}, order={order})")
        return array

    @contextlib.contextmanager
    def nested(self, header, counter=None):
        self.write(header)
        tiles, counters = list(self.tiles), self.counters
        self.depth, self.counters = self.depth + 1, counters + [counter] * bool(counter)
        yield
        self.depth, self.tiles, self.counters = self.depth - 1, tiles, counters
