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

    def load(self, array):
        index, shape = {
            "a": (f"0, {self.index()}", (self.m, self.k)),
            "b": (f"{self.index()}, 0", (self.k, self.n)),
            "scratch": (f"me * {TILES} + {self.index()}, 0", (self.m, self.k)),
            "out": (f"me * {TILES} + {self.index()}, 0", (self.m, self.n)),
        }[array]
        tma = self.rng.choice([None] * 5 + [False])
        return f"ct.load({array}, ({index}), {shape}, padding_mode=ZERO, allow_tma={tma})"

    def tamed(self):
        return f"({self.rng.choice(self.sums)} % 3 - 1)"

    def left(self):
        chained = [f"{self.tamed()}.astype(a.dtype)"] * (self.n == self.k)
        return self.rng.choice([self.load("a")] * 3 + [self.load("scratch"), "x", *chained])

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
            kind = self.rng.choice(kinds + ["leave"] * in_loop)
            total = self.rng.choice(self.sums)
            if kind == "product":
                right = self.rng.choice([self.load("b")] * 3 + ["y"])
                self.write(depth, f"{total} = ct.mma({self.left()}, {right}, {total})")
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
    kernel = ct.kernel(names["program"])
    actual, expected = program.arguments(), program.arguments()
    ct.launch(None, (program.blocks,), kernel, tuple(expected))
    gpu.run((program.blocks,), kernel, *actual)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))
