"""Random control flow around products and their loads, on a GPU against the CPU.

Rings, roles and asynchronous stores must survive any nest of loops, branches and dependent
accesses. TILEWIRE_RANDOM_COUNT sets how many programs run, and TILEWIRE_RANDOM_SEED the first seed.
"""

import os
import random
import runpy

import numpy as np
import pytest
from cuda_kernels import small_integers
from ml_dtypes import bfloat16, float8_e4m3fn
from raw_cuda import aligned_copy

import tilewire as ct

FIRST_SEED = int(os.environ.get("TILEWIRE_RANDOM_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("TILEWIRE_RANDOM_COUNT", "24")))
TILES = 4  # along the depth of `a` and `b`, and in each block's part of `scratch` and `out`


class Pipeline:
    """A kernel whose every value is a small integer, so that no order of summation rounds."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.m, self.n = rng.choice([16, 64, 64, 128, 128]), rng.choice([32, 64, 64, 128])
        self.dtype = rng.choice([np.float16, np.float16, bfloat16, float8_e4m3fn])
        self.k = rng.choice([self.n, self.n, 32] + [256] * (self.dtype is float8_e4m3fn))
        self.blocks = rng.choice([1, 3, 70 if self.m * self.n * self.k <= 64**3 else 5])
        self.sums = ["s", "t"][: rng.choice([1, 1, 2])]
        self.counters = ["me", "place"]
        self.lines = [
            "def program(a, b, scratch, out, numbers, tickets):",
            "    me = ct.bid(0)",
            "    place = me",
            f"    x, y = {self.load('a')}, {self.load('b')}",
            *(f"    {name} = ct.zeros(({self.m}, {self.n}), ct.float32)" for name in self.sums),
        ]
        self.block(1, rng.randint(2, 5), in_loop=False)
        self.write(1, f"ct.store(out, (me * {TILES}, 0), ({' + '.join(self.sums)}))")
        self.source = "\n".join(self.lines) + "\n"

    def write(self, depth, line):
        self.lines.append("    " * depth + line)

    def index(self):
        return f"({self.rng.choice(self.counters[-2:])} + {self.rng.randrange(TILES)}) % {TILES}"

    def view(self, array):
        """The array, or a slice that starts a whole tile in, which needs its own tensor map."""
        if array in "ab" and self.rng.random() < 0.25:
            axis, start = ("ba".index(array), f"{self.index()} * {self.k // 2}")
            return f"{array}.slice({axis}, {start}, {array}.shape[{axis}])"
        return array

    def load(self, array):
        row, column, shape = {
            "a": ("0", self.index(), (self.m, self.k)),
            "b": (self.index(), "0", (self.k, self.n)),
            "scratch": (f"me * {TILES} + {self.index()}", "0", (self.m, self.k)),
            "out": (f"me * {TILES} + {self.index()}", "0", (self.m, self.n)),
        }[array]
        if self.rng.random() < 0.2:
            rows, columns = (f"ct.arange({size}, dtype=ct.int32)" for size in shape)
            if array == "a":
                rows = f"{rows} + ct.gather(numbers, {rows} % 4)"
            rows, columns = f"({row}) * {shape[0]} + {rows}", f"({column}) * {shape[1]} + {columns}"
            return f"ct.gather({self.view(array)}, (({rows})[:, None], ({columns})[None, :]))"
        options = f"padding_mode=ZERO, allow_tma={self.rng.choice([None] * 5 + [False])}"
        return f"ct.load({self.view(array)}, ({row}, {column}), {shape}, {options})"

    def tamed(self):
        return f"({self.rng.choice(self.sums)} % 3 - 1)"

    def left(self):
        negated = f"(-{self.load('a')}.astype(ct.float32)).astype(a.dtype)"
        chained = [f"{self.tamed()}.astype(a.dtype)"] * (self.n == self.k)
        return self.rng.choice(
            [self.load("a")] * 3 + [self.load("scratch"), "x", negated, *chained]
        )

    def scalar(self):
        return self.rng.choice(
            [
                f"ct.load(numbers, ({self.index()},), ())",
                "ct.atomic_add(tickets, me, 1)",
                f"ct.sum({self.tamed()}).astype(ct.int32)",
                *[self.rng.choice(self.counters)] * 3,
            ]
        )

    def block(self, depth, length, in_loop):
        for _ in range(length):
            kinds = ["product"] * 4 + ["other"] * 3 + ["for", "for", "while", "if"] * (depth < 4)
            kind = self.rng.choice(kinds + ["leave"] * in_loop + ["chain"] * 2 * (self.n == self.k))
            total = self.rng.choice(self.sums)
            if kind == "product":
                right = self.rng.choice([self.load("b")] * 3 + ["y"])
                self.write(depth, f"{total} = ct.mma({self.left()}, {right}, {total})")
            elif kind == "chain":
                self.chain(depth, total)
            elif kind == "other":
                self.write(depth, self.rng.choice(self.statements(total)))
            elif kind == "leave":
                self.write(depth, f"if {self.scalar()} % 3 == 0:")
                self.write(depth + 1, self.rng.choice(["break", "continue"]))
            elif kind == "if":
                for head in [f"if {self.scalar()} % 2 == 0:", "else:"][: self.rng.randint(1, 2)]:
                    self.write(depth, head)
                    self.block(depth + 1, self.rng.randint(1, 2), in_loop)
            else:
                self.loop(depth, kind)

    def chain(self, depth, total):
        """A loop whose second product takes the first one's result, as in attention."""
        counter = f"i{len(self.lines)}"
        self.write(depth, f"for {counter} in range({self.scalar()} % 5):")
        self.counters.append(counter)
        left, zeros = self.rng.choice(["x", self.load("a")]), f"ct.zeros({total}.shape, ct.float32)"
        self.write(depth + 1, f"keys = {self.load('b')}")
        self.write(depth + 1, f"weights = ct.mma({left}, keys, {zeros}) % 3 - 1")
        if self.rng.random() < 0.4:
            self.block(depth + 1, 1, in_loop=True)
        right = self.rng.choice([self.load("b")] * 3 + ["keys", "y"])
        faded = self.rng.choice([total, f"{total} * ct.min(weights, 1, keepdims=True)"])
        self.write(depth + 1, f"{total} = ct.mma(weights.astype(a.dtype), {right}, {faded})")
        self.counters.pop()

    def statements(self, total):
        row = f"me * {TILES} + {self.index()}"
        axis = self.rng.randrange(2)
        spilled = f"{self.tamed()}.astype(a.dtype)" if self.n == self.k else "x"
        return [
            f"x = {self.load('a')}",
            f"y = {self.load('b')}",
            f"place = {self.scalar()}",
            f"ct.store(scratch, ({row}, 0), {spilled})",
            f"ct.store(out, ({row}, 0), {total})",
            f"ct.store(out.slice(0, ({row}) * {self.m}, ({row} + 1) * {self.m} - 3), "
            f"(0, 0), {total})",
            f"{total} = {self.tamed()} + {self.load('out')} % 5",
            f"{total} = {self.tamed()} - ct.max({total} % 7, {axis}, keepdims=True)",
        ]

    def loop(self, depth, kind):
        counter = f"i{len(self.lines)}"
        stop = self.rng.choice([f"{self.scalar()} % 4", "3", "9" if depth == 1 else "2"])
        if kind == "for":
            self.write(depth, f"for {counter} in range(0, {stop}, {self.rng.choice([1, 1, 2])}):")
        else:
            self.write(depth, f"{counter} = 0")
            self.write(depth, f"while {counter} < {stop}:")
            self.write(depth + 1, f"{counter} += 1")
        self.counters.append(counter)
        self.block(depth + 1, self.rng.choice([1, 1, 2, 3]), in_loop=True)
        self.counters.pop()

    def arguments(self):
        rows = self.blocks * TILES * self.m

        def matrix(shape, dtype, seed):
            values = small_integers(shape, dtype, seed)
            return aligned_copy(values.T).T if seed in transposed else aligned_copy(values)

        transposed = random.Random(self.source).sample(range(8), 3)
        return [
            matrix((self.m, TILES * self.k - 16), self.dtype, 0),
            matrix((TILES * self.k - 16, self.n), self.dtype, 1),
            matrix((rows, self.k), self.dtype, 2),
            matrix((rows, self.n), np.float32, 3),
            np.array([3, 0, 6, 1], np.int32),
            np.zeros(self.blocks, np.int32),
        ]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_pipelines_agree_with_the_cpu(gpu, seed, tmp_path, monkeypatch):
    program = Pipeline(seed)
    print(program.source)
    if seed % 4 == 3:
        monkeypatch.setenv("TILEWIRE_PORTABLE", "1")
    path = tmp_path / "pipeline.py"
    path.write_text(program.source)
    names = runpy.run_path(str(path), {"ct": ct, "ZERO": ct.PaddingMode.ZERO})
    hints = {"maps_in_shared": seed % 4 == 1, "num_ctas": 2 if seed % 3 == 0 else None}
    kernel = ct.kernel(names["program"], **hints)
    actual, expected = program.arguments(), program.arguments()
    ct.launch(None, (program.blocks,), kernel, tuple(expected))
    gpu.run((program.blocks,), kernel, *actual)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))
