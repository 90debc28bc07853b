"""Writes random, well-typed tile programs, and the arrays to run them on.

Every back end must give exactly NumPy's results, though each fuses and orders its sums as it likes.
So floats hold whole numbers, with a known bound that keeps every sum and product exact. Functions
that must round, such as `exp`, feed nothing but an output, which is compared with a tolerance.
"""

import contextlib
import dataclasses
import math

from program_writer import (
    DTYPES,
    EXACT_UP_TO,
    FLOATS,
    INTEGERS,
    MOST_ITERATIONS,
    NUMBERS,
    SMALL,
    Writer,
    as_tuple,
)

LARGEST_TILE = 2**13
PRODUCTS = [
    *[("float16", "float32"), ("bfloat16", "float32")] * 3,
    ("float16", "float16"),
    ("float32", "float32"),
    ("tfloat32", "float32"),
    ("float64", "float64"),
    ("float8_e4m3fn", "float32"),
    ("float8_e5m2", "float32"),
    ("int8", "int32"),
    ("uint8", "int32"),
]


@dataclasses.dataclass
class Program:
    source: str
    blocks: int
    arguments: dict
    rounded: set  # The names of the outputs that need a tolerance.


class Generator(Writer):
    """Each method up to `statements` adds one kind of statement."""

    def constant(self):
        dtype, shape = self.rng.choice(NUMBERS), self.shape()
        if self.chance(0.5):
            return self.define(f"ct.full({shape}, {self.scalar()}, ct.{dtype})", dtype, shape)
        numbers = f"ct.arange({math.prod(shape)}, dtype=ct.int32)"
        return self.define(f"ct.reshape({numbers}, {shape})", "int32", shape)

    def unary(self):
        x = self.pick()
        if x.dtype in FLOATS:
            forms = ["-{}", "ct.abs({})", "ct.floor({} / 2)", "ct.ceil({} / 4)"]
        else:
            forms = ["~{}"] + ["-{}", "ct.abs({})", "{} >> 3", "{} << 2"] * (x.dtype != "bool_")
        self.like(x, self.rng.choice(forms).format(x))

    def arithmetic(self):
        x = self.pick(NUMBERS)
        y = self.operand(x.dtype, x.shape, exactly=False)
        forms = ["{} + {}", "{} - {}", "{} * {}", "{0} * {1} + {1}", "ct.minimum({}, {})"]
        if x.dtype in FLOATS:
            limit = math.isqrt(EXACT_UP_TO[x.dtype]) - 1
            x, y = self.tamed(x, limit), self.tamed(y, limit)
        else:
            forms += ["{} & {}", "{} | {}", "{} ^ {}", "{} << ({} & 7)", "{} >> ({} & 7)"]
            forms += ["{} // ({} % 9 + 1)", "{} % ({} % 9 + 1)", "ct.cdiv({}, {} % 9 + 1)"]
        bound = x.bound * y.bound + x.bound + y.bound
        form = self.rng.choice([*forms, "ct.maximum({}, {})"])
        self.like(x, form.format(*self.rng.sample([x, y], 2)), bound=bound)

    def selection(self):
        x = self.pick(NUMBERS)
        y = self.operand(x.dtype, x.shape, exactly=False)
        symbol = self.rng.choice(["<", "<=", ">", ">=", "==", "!="])
        mask = self.define(f"{x} {symbol} {y}", "bool_", x.shape)
        if self.chance(0.8):
            yes = self.operand(self.rng.choice(DTYPES), x.shape, exactly=False)
            no = self.operand(yes.dtype, x.shape, exactly=False)
            bound = max(yes.bound, no.bound)
            self.define(f"ct.where({mask}, {yes}, {no})", yes.dtype, x.shape, bound)

    def conversion(self):
        x = self.pick()
        if x.dtype in INTEGERS and self.chance(0.2):
            other = x.dtype[1:] if x.dtype.startswith("u") else "u" + x.dtype
            self.like(x, f"ct.bitcast({x}, ct.{other})", dtype=other)
        elif x.dtype in FLOATS and self.chance(0.2):
            narrow = self.rng.choice(["float8_e4m3fn", "float8_e5m2", "tfloat32"])
            x = self.tamed(x, 8)
            self.like(x, f"ct.astype(ct.astype({x}, ct.{narrow}), ct.{x.dtype})")
        else:
            self.converted(x, self.rng.choice(DTYPES))

    def rounding_function(self):
        x = self.tamed(self.pick(["float32", "float64"]))
        forms = ["ct.exp({})", "ct.exp2({} / 3)", "ct.tanh({} / 5)", "ct.sin({})", "ct.cos({})"]
        forms += [f"ct.{name}({{}} + 4)" for name in ["log", "log2", "sqrt", "rsqrt"]]
        self.rounded.add(self.output(self.like(x, self.rng.choice(forms).format(x))))
        self.tiles = [tile for tile in self.tiles if int(tile.name[1:]) <= int(x.name[1:])]

    def reshape(self):
        x = self.pick()
        if x.size <= LARGEST_TILE // 8 and self.chance(0.4):
            self.fitted(x, x.dtype, self.shape(x.size * self.rng.choice([2, 4, 8])))
        else:
            self.reshaped(x, self.shape(x.size))

    def permute(self):
        x = self.pick(least_rank=2)
        axes = self.permutation(len(x.shape))
        self.like(x, f"ct.permute({x}, {axes})", shape=[x.shape[k] for k in axes])

    def pieces(self):
        x = self.pick(least_rank=1)
        part = tuple(max(1, extent >> self.rng.randrange(3)) for extent in x.shape)
        index = as_tuple(self.index(whole // extent) for whole, extent in zip(x.shape, part))
        if self.chance(0.35):
            self.like(x, f"ct.extract({x}, {index}, {part})", shape=part)
        elif self.chance(0.5) or x.size >= LARGEST_TILE:
            y = self.operand(x.dtype, part)
            self.like(x, f"ct.insert({x}, {index}, {y})", bound=max(x.bound, y.bound))
        else:
            y, axis = self.operand(x.dtype, x.shape), self.rng.randrange(len(x.shape))
            shape = [extent << (k == axis) for k, extent in enumerate(x.shape)]
            self.like(x, f"ct.cat(({x}, {y}), {axis})", shape=shape, bound=max(x.bound, y.bound))

    def summable(self, x, count):
        if x.dtype in FLOATS and count * SMALL > EXACT_UP_TO[x.dtype]:
            x = self.converted(x, "float32")
        return self.tamed(x, EXACT_UP_TO.get(x.dtype, 0) // count)

    def reduction(self):
        x = self.pick(NUMBERS, least_rank=1)
        name = self.rng.choice(["sum", "sum", "max", "min", "argmax", "argmin", "reduce"])
        rank, keep = len(x.shape), self.chance(0.5) and name != "reduce"
        count = self.rng.randint(1, rank) if len(name) == 3 and self.chance(0.3) else 1
        axes = self.rng.sample(range(rank), count)
        shape = [1 if k in axes else n for k, n in enumerate(x.shape) if keep or k not in axes]
        dtype, bound, options = x.dtype, x.bound, f"keepdims={keep}"
        if name == "sum":
            x = self.summable(x, x.size // math.prod(shape))
            dtype, bound = x.dtype, x.bound * x.size // math.prod(shape)
        elif name == "reduce":
            x = self.converted(x, self.rng.choice(INTEGERS))
            dtype, options = x.dtype, "lambda a, b: a + b + a * b * 2, 0"
        elif name.startswith("arg"):
            dtype = "int32"
        axis = axes[0] if count == 1 else tuple(axes)
        self.define(f"ct.{name}({x}, {axis}, {options})", dtype, shape, bound)

    def scan(self):
        x = self.pick(NUMBERS, least_rank=1)
        axis, reverse = self.rng.randrange(len(x.shape)), self.chance(0.3)
        if x.dtype in FLOATS or self.chance(0.5):
            x = self.summable(x, x.shape[axis])
            self.like(
                x, f"ct.cumsum({x}, {axis}, reverse={reverse})", bound=x.bound * x.shape[axis]
            )
        else:
            # Composing affine maps does not commute, so this sees any change of order.
            y, compose = self.operand(x.dtype, x.shape), "lambda a, b, c, d: (a * c, b * c + d)"
            self.like(
                x, f"ct.scan(({x} | 1, {y}), {axis}, {compose}, (1, 0), reverse={reverse})[1]"
            )

    def factor(self, dtype, shape, counts, index):
        """The text of an operand of `mma`, whose floats are within twice `SMALL`."""
        stored = "float32" if dtype == "tfloat32" else dtype
        if self.chance(0.7):
            text = self.load_expression(stored, shape, counts, index)
        else:
            stored = dtype if dtype in NUMBERS else "float32"
            text = str(self.tamed(self.operand(stored, shape), 2 * SMALL))
        return text if stored == dtype else f"ct.astype({text}, ct.{dtype})"

    def product(self):
        dtype, acc_dtype = self.rng.choice(PRODUCTS)
        sizes = [64, 64, 128] if self.chance(0.5) else [1, 2, 8, 16, 16, 32, 32, 64]
        m, n = self.rng.choice(sizes), self.rng.choice(sizes)
        k = min(self.rng.choice(sizes), 16 if acc_dtype == "float16" else 64)
        batch = (2,) if m * n <= 1024 and self.chance(0.2) else ()
        shape, ones, zeros = (*batch, m, n), [1] * len(batch), [0] * len(batch)
        start = f"ct.zeros({shape}, ct.{acc_dtype})"
        if self.chance(0.3):
            start = str(self.tamed(self.operand(acc_dtype, shape)))
        bound = SMALL + MOST_ITERATIONS * k * (2 * SMALL) ** 2
        acc = self.define(start, acc_dtype, shape, bound)
        step, loop = 0, contextlib.nullcontext()
        if self.chance(0.6):
            step = self.fresh("k")
            loop = self.nested(f"for {step} in range({self.rng.choice(['n', 2, 3])}):", step)
        with loop:
            counts, row = [*ones, 2, MOST_ITERATIONS], self.index(2)
            x = self.factor(dtype, (*batch, m, k), counts, [*zeros, row, step])
            y = self.factor(dtype, (*batch, k, n), [*ones, MOST_ITERATIONS, 1], [*zeros, step, 0])
            self.write(f"{acc.name} = ct.mma({x}, {y}, {acc.name})")

    def coordinates(self, lengths, shape):
        """Some are out of range, and only the first has the whole shape."""
        tiles = [self.operand("int32", shape, exactly=k == 0) for k in range(len(lengths))]
        return as_tuple(f"{tile} % {length + 2} - 1" for tile, length in zip(tiles, lengths))

    def gather(self):
        dtype, shape = self.rng.choice(NUMBERS), self.pick().shape
        lengths = [self.rng.randint(1, 20) for _ in range(self.rng.randint(1, 3))]
        array, options = self.array(dtype, lengths, read_only=True), ""
        if self.chance(0.5):
            options = f", mask={self.operand('bool_', shape, exactly=False)}, padding_value=2"
        self.define(
            f"ct.gather({array}, {self.coordinates(lengths, shape)}{options})", dtype, shape
        )

    def histogram(self):
        x, lengths = (
            self.pick(["int32", "int64", "uint32"], least_rank=1),
            [self.rng.randint(1, 40)],
        )
        indices = self.coordinates(lengths, x.shape)
        self.write(f"ct.atomic_add({self.array(x.dtype, lengths)}, {indices}, {x})")

    def update_in_place(self):
        """Writes the block's own part of an array, and reads it back in another arrangement."""
        x = self.tamed(self.pick(NUMBERS, least_rank=1))
        scatters = self.chance(0.3)
        x = self.reshaped(x, (x.size,)) if scatters else x
        rows, *rest = map(self.ragged, x.shape)
        array, view = self.array(x.dtype, [rows * self.blocks, *rest]), self.fresh("v")
        self.write(f"{view} = {array}.slice(0, ct.bid(0) * {rows}, (ct.bid(0) + 1) * {rows})")
        origin = (0,) * len(x.shape)
        old = self.like(x, f"ct.load({view}, {origin}, {x.shape}, padding_mode=ZERO)", bound=SMALL)
        new = self.tamed(self.like(x, f"{old} + {x}", bound=2 * SMALL))
        if scatters:
            shuffled = f"(ct.arange({x.size}, dtype=ct.int32) * 5 + {self.scalar()}) % {x.size}"
            self.write(f"ct.scatter({view}, ({shuffled},), {new}, mask={x} != 1)")
        else:
            self.write(f"ct.store({view}, {origin}, {new})")
        order = self.permutation(len(x.shape))
        shape = tuple(x.shape[k] for k in order)
        self.define(
            f"ct.load({view}, {origin}, {shape}, order={order}, padding_mode=ZERO)", x.dtype, shape
        )

    def condition(self):
        if self.chance(0.6):
            return f"({self.scalar()} + {self.scalar()}) % 3 == {self.rng.randrange(3)}"
        return f"ct.sum({self.converted(self.pick(), 'int32')}) % 2 == 0"

    def variables(self):
        tiles = [self.tamed(self.pick(NUMBERS)) for _ in range(self.rng.randint(1, 2))]
        if self.chance(0.3):
            tiles.append(self.tamed(self.operand(tiles[0].dtype, tiles[0].shape)))
        return [self.like(tile, str(tile), bound=SMALL) for tile in tiles]

    def reassign(self, variables):
        self.statements(self.rng.randint(0, 2))
        values = []
        for variable in variables:
            twins = [v for v in variables if (v.dtype, v.shape) == (variable.dtype, variable.shape)]
            value = self.rng.choice(twins)
            if self.chance(0.8):
                term = self.tamed(self.fitted(self.pick(), value.dtype, value.shape, exactly=False))
                value = self.tamed(self.like(value, f"{value} + {term}", bound=2 * SMALL))
            values.append(str(value))
        self.write(f"{', '.join(v.name for v in variables)} = {', '.join(values)}")
        for variable in variables:
            variable.used = False

    def branch(self):
        variables = self.variables()
        with self.nested(f"if {self.condition()}:"):
            self.reassign(variables)
        if self.chance(0.6):
            with self.nested("else:"):
                self.reassign(variables)

    def loop(self):
        variables, counter = self.variables(), self.fresh("i")
        limit, counted = self.rng.choice(["n", "ct.bid(0)", 2, 3]), self.chance(0.6)
        if not counted:
            self.write(f"{counter} = 0")
        header = f"for {counter} in range({limit}):" if counted else f"while {counter} < {limit}:"
        with self.nested(header, counter):
            if not counted:
                self.write(f"{counter} += 1")
            self.reassign(variables)
            if self.chance(0.4):
                with self.nested(f"if {self.condition()}:"):
                    self.write(self.rng.choice(["break", "continue"]))
                self.reassign(variables)

    def statements(self, count):
        kinds = [
            self.load,
            self.constant,
            self.unary,
            self.selection,
            self.conversion,
            self.reshape,
        ]
        kinds += [self.scan, self.gather, self.histogram, self.update_in_place]
        kinds += [self.arithmetic, self.permute, self.pieces, self.reduction, self.product] * 2
        kinds += [self.branch, self.loop] * (self.depth < 2)
        kinds += [self.rounding_function] * (self.depth == 0)
        for _ in range(count):
            self.rng.choice(kinds)()


def generate(seed, reversible=True):
    """`reversible` allows negative strides, and changes nothing else."""
    generator = Generator(seed, reversible)
    generator.load()
    generator.statements(generator.rng.randint(2, 7))
    for tile in [tile for tile in generator.tiles if not tile.used]:
        generator.output(tile)
    header = f"ZERO = ct.PaddingMode.ZERO\n\n\ndef program({', '.join(generator.arguments)}):"
    source = "\n".join([header, *generator.lines, ""])
    return Program(source, generator.blocks, generator.arguments, generator.rounded)
