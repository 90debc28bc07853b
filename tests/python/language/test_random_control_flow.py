"""Random nests of branches, loops and jumps give what Python gives."""

import random
import runpy

import numpy as np
import pytest
from kernel_checks import map_over

import tilewire as ct

VARIABLES = ("a", "b", "c")


class Writer:
    """Writes a function of one integer. Its values stay small, and its loops end."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def term(self):
        return self.random.choice([*VARIABLES, "n", str(self.random.randrange(7))])

    def value(self):
        if self.random.random() < 0.2:
            return f"{self.term()} if {self.condition()} else {self.term()}"
        return f"({self.term()} {self.random.choice('+-*')} {self.term()}) % 23"

    def assignment(self):
        return f"{self.random.choice(VARIABLES)} = {self.value()}"

    def result(self):
        return self.value()

    def condition(self):
        simple = f"{self.term()} % 5 {self.random.choice(['<', '==', '>='])} {self.term()}"
        joiner = self.random.choice(["and", "or not", *[None] * 6])
        return f"{simple} {joiner} {self.condition()}" if joiner else simple

    def block(self, depth, loop):
        lines = [
            line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, loop)
        ]
        jumps = ["break", "continue"] * (loop is not None)
        jumps.append(f"return {self.result()}")
        if self.random.random() < 0.35:
            lines.append(self.random.choice(jumps))
        return [f"    {line}" for line in lines]

    def statement(self, depth, loop):
        kind = self.random.choice(["set", "if", "if", "else", "for", "while"]) if depth else "set"
        if kind == "set":
            return [self.assignment()]
        if kind == "for":
            head = f"for {self.random.choice(['_', 'c'])} in range({self.term()} % 4):"
            return [head, *self.block(depth - 1, "for")]
        if kind == "while":
            fuel = f"fuel{depth}"
            head = [
                f"{fuel} = 3",
                f"while {fuel} > 0 and ({self.condition()}):",
                f"    {fuel} -= 1",
            ]
            return [*head, *self.block(depth - 1, "while")]
        lines = [f"if {self.condition()}:", *self.block(depth - 1, loop)]
        return [*lines, "else:", *self.block(depth - 1, loop)] if kind == "else" else lines

    def function(self):
        body = [line for _ in range(3) for line in self.statement(3, None)]
        lines = ["a, b, c = n, 1, 2", *body, "return a + 100 * b + 10000 * c"]
        return "\n    ".join(["def function(n):", *lines])


class TileWriter(Writer):
    """Its function also takes a tile. Most of what happens to that is the addition of scalars."""

    def assignment(self):
        if self.random.random() < 0.3:
            return super().assignment()
        name = self.random.choice("xy")
        return f"{name} = {self.shifted(name) if self.random.random() < 0.8 else self.result()}"

    def shifted(self, tile):
        return self.random.choice(["{0} + {1}", "{0} - {1}", "{1} + {0}"]).format(tile, self.term())

    def result(self):
        return self.random.choice([self.shifted("x"), self.shifted("y"), "x + y", "n - x"])

    def function(self):
        body = [line for _ in range(3) for line in self.statement(3, None)]
        lines = ["a, b, c, y = n, 1, 2, x", *body, "return x + 1000 * y"]
        return "\n    ".join(["def function(n, x):", *lines])


@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_python(device, tmp_path, seed):
    inputs = range(16)
    for i in range(1 if device.is_gpu else 25):
        path = tmp_path / f"program_{i}.py"
        path.write_text(Writer(f"{seed} {i}").function())
        function = runpy.run_path(str(path))["function"]
        assert map_over(device, function, inputs) == list(map(function, inputs)), path.read_text()


@pytest.mark.parametrize("seed", range(4))
def test_tiles_agree_with_numpy(device, tmp_path, seed):
    path = tmp_path / "program.py"
    path.write_text(TileWriter(seed).function())
    function = runpy.run_path(str(path))["function"]

    @ct.kernel
    def kernel(x, out):
        ct.store(out, (ct.bid(0), 0), function(ct.bid(0), ct.load(x, (0, 0), (1, 64))))

    x, out = np.arange(64, dtype=np.int32)[None] ** 2, np.zeros((16, 64), np.int32)
    device.run((16,), kernel, x, out)
    np.testing.assert_array_equal(out, [function(n, x[0]) for n in range(16)], path.read_text())
