"""Whatever a function of the language is given, it builds valid IR or blames the call."""

import inspect
import random

import pytest

import tilewire as ct
from tilewire import _core, nvshmem
from tilewire._frontend import compile_kernel
from tilewire._frontend.arguments import ArrayArgument, ListArgument
from tilewire._frontend.python_builtins import MEANINGS
from tilewire._language.structure import Keywords
from tilewire._language.tracing import BUILTINS
from tilewire._language.views import RawMemory, TiledView
from tilewire.nvshmem._table import CALLS

ARGUMENTS = (
    ArrayArgument(ct.int32, 1),
    ArrayArgument(ct.float16, 2, ct.int64),
    ArrayArgument(ct.float32, 0),
    ListArgument(ArrayArgument(ct.int32, 1)),
)
OPTIONS = (*ct.RoundingMode, *ct.MemoryOrder, *ct.MemoryScope, *ct.PaddingMode, *ct.DType)
CONSTANTS = (0, 1, -1, 2, 2**40, 2**63, 0.5, True, None, "F", "%d", (), (4,), (2, 4), (1, 0))
TRIES = 40
OWNERS = ct, ct.comm, ct.Tile, ct.Array, TiledView, RawMemory
PUBLIC = {
    x for owner in OWNERS for _, x in inspect.getmembers(owner, inspect.isfunction)
} & BUILTINS
# One of each set of calls that differ only in their names.
NVSHMEM = {getattr(nvshmem, call.stem) for call in {c.lower: c for c in CALLS}.values()}


def make_kernel(function, choose):
    def kernel(line, matrix, element, arrays):
        n, row = ct.bid(0), ct.arange(4, dtype=ct.int32)
        square = ct.ones((4, 4), ct.float16)
        tiles = n, row, square, row > 1, ct.ones(4, ct.float8_e5m2), ct.uint8(3), 1
        indices = n, row, (n, 0), (row, ct.Slice(n, 4)), (row[:, None], row), ()
        others = arrays, matrix.tiled_view((4, 4)), line.get_raw_memory(), max, f"{n}", range(n)
        args, names = ct.static_eval(choose((line, matrix, element), tiles, indices, others))
        function(*args, **names)

    return kernel


@pytest.mark.parametrize(
    "function",
    sorted(
        {*PUBLIC, *NVSHMEM, *MEANINGS},
        key=lambda f: (f.__qualname__, getattr(f, "__module__", None) or ""),
    ),
    ids=lambda function: function.__qualname__,
)
def test_no_call_is_an_internal_error(function):
    chooser = random.Random(function.__qualname__)
    parameters = inspect.signature(MEANINGS.get(function, function)).parameters.values()

    def choose(arrays, tiles, indices, others):
        likely = {"self": (*arrays, *tiles, *others), "team": (0, 1, *tiles)}
        likely |= dict.fromkeys(["array", "flags", "flag", "dst", "src", "local"], arrays)
        likely |= {"index": indices, "indices": indices, "dtype": tuple(ct.DType)}
        likely |= dict.fromkeys(["shape", "axis", "axes", "size"], CONSTANTS)

        def value_for(parameter):
            if parameter.name == "self":
                owner = function.__qualname__.partition(".")[0]
                return chooser.choice([x for x in likely["self"] if type(x).__name__ == owner])
            if parameter.default is not parameter.empty:
                if chooser.random() < 0.7:
                    return parameter.default
                return chooser.choice(chooser.choice([OPTIONS, CONSTANTS, tiles]))
            if chooser.random() < 0.75:
                return chooser.choice(likely.get(parameter.name, tiles))
            return chooser.choice(chooser.choice([arrays, indices, others, CONSTANTS]))

        positional = [p for p in parameters if p.kind < p.KEYWORD_ONLY]
        named = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        return tuple(map(value_for, positional)), Keywords({p.name: value_for(p) for p in named})

    kernel = make_kernel(function, choose)
    for _ in range(TRIES):
        try:
            compile_kernel(kernel, ARGUMENTS, _core.Hints(), n_pes=2)
        except ct.TileError as error:
            assert not isinstance(error, ct.TileInternalError | ct.TileStaticEvalError), error
            assert "function(*args" in str(error)
