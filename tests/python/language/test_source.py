"""Errors name the user's line and columns, however the source was saved."""

import ast
import gc
import importlib.util
import linecache
import math
import pickle
import sys

import numpy as np
import pytest
from kernel_checks import ir_of, refusal, underlined

import tilewire as ct
from tilewire._errors import UnsupportedCallError


@pytest.fixture
def load(tmp_path):
    def load_kernel(source, encoding="utf-8"):
        path = tmp_path / "kernels é.py"
        path.write_bytes(source.encode(encoding))
        spec = importlib.util.spec_from_file_location("kernels", path)
        module = importlib.util.module_from_spec(spec)
        module.ct = ct
        spec.loader.exec_module(module)
        return module.kernel

    return load_kernel


def test_one_frame_for_each_call(load):
    kernel = load(
        "def helper(x):\n    return ct.load(x, 0, 3)\n\ndef kernel(x):\n    y = helper(x)\n"
    )
    error = refusal(kernel, ct.TileTypeError)
    path = kernel.__code__.co_filename
    assert str(error) == (
        'Invalid argument "shape" of load(): '
        "A tile's extents must be powers of two, but (3,) has 3\n"
        f'    "{path}", line 5, col 9-17, in kernel:\n'
        "        y = helper(x)\n"
        "            ^^^^^^^^^\n"
        f'    "{path}", line 2, col 12-27, in helper:\n'
        "        return ct.load(x, 0, 3)\n"
        "               ^^^^^^^^^^^^^^^^\n"
    )
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


PLAIN = "def kernel(x):\n    y = 1 + oops\n"
NESTED = '''\
class Kernels:
    @staticmethod
    def make():
        def kernel(x):
            """Text
at the margin."""
# A comment at the margin.
            y = 1 + oops
        return kernel
kernel = Kernels.make()
'''


@pytest.mark.parametrize(
    ("source", "encoding", "place"),
    [
        (PLAIN, "utf-8", "line 2, col 13-16"),
        (PLAIN.replace("\n", "\r\n"), "utf-8", "line 2, col 13-16"),
        (PLAIN.rstrip(), "utf-8", "line 2, col 13-16"),
        (PLAIN.replace("    ", "\t"), "utf-8", "line 2, col 13-16"),
        ("\f\n" + PLAIN, "utf-8", "line 3, col 13-16"),
        ("def kernel(x): y = oops\n", "utf-8-sig", "line 1, col 20-23"),
        (PLAIN.replace("y", "größe"), "utf-8", "line 2, col 17-20"),
        (PLAIN.replace("y", "大小"), "utf-8", "line 2, col 16-19"),
        ("# coding: latin-1\n" + PLAIN.replace("y", "é"), "latin-1", "line 3, col 13-16"),
        (NESTED, "utf-8", "line 8, col 21-24"),
        ("other, kernel = lambda x: x, lambda x: oops\n", "utf-8", "line 1, col 40-43"),
    ],
    ids="plain crlf no_newline tabs form_feed bom accents wide latin_1 nested lambda".split(),
)
def test_columns(load, source, encoding, place):
    error = refusal(load(source, encoding), ct.TileSyntaxError, "Undefined variable `oops`")
    assert place in str(error)


def test_notebook_cell(monkeypatch):
    name, namespace = "<cell 3>", {}
    monkeypatch.setitem(linecache.cache, name, (len(PLAIN), None, PLAIN.splitlines(True), name))
    exec(compile(PLAIN, name, "exec"), namespace)
    assert underlined(refusal(namespace["kernel"], ct.TileSyntaxError)) == "oops"


def test_lambdas_that_share_a_line():
    outer, other = lambda a: lambda b: a - b, lambda a: lambda b: a * b
    assert "value=-16" in ir_of(lambda x: ct.scatter(x, 0, outer(4)(other(4)(5))))


def test_missing_source():
    refusal(eval("lambda x: None"), ct.TileSyntaxError, "define it in a file or a notebook cell")


@pytest.mark.parametrize(
    ("statement", "culprit"),
    [
        ("y = [1, 2]", "[1, 2]"),
        ("y = {1: 2}", "{1: 2}"),
        ("y = sum(i for i in x)", "(i for i in x)"),
        ("y = tuple(i for i in range(2))", "range(2)"),
        ("print(y := 1)", "y := 1"),
        ("assert x", "assert x"),
        ("import math", "import math"),
        ("x.y = 1", "x.y"),
        ("a, *b = x", "*b"),
        ("for i in ct.static_iter(()): return", "return"),
        ("for i in ct.static_iter(()): break", "break"),
        ("y = ct.static_iter(())", "ct.static_iter(())"),
    ],
)
def test_syntax_is_checked_in_dead_code(load, statement, culprit):
    kernel = load(f"def kernel(x):\n    if False:\n        {statement}\n")
    assert underlined(refusal(kernel, ct.TileSyntaxError)) == culprit


TABLE = np.zeros(4)


@pytest.mark.parametrize(
    ("kernel", "kind", "culprit", "advice"),
    [
        (lambda x: ct.laod(x), ct.TileTypeError, "ct.laod", "did you mean load?"),
        (lambda x: x[0] + 1, ct.TileTypeError, "x[0]", "load() or gather()"),
        (lambda x: ct.load(x, 0), ct.TileTypeError, "ct.load(x, 0)", "'shape'"),
        (lambda x: ct.load(TABLE, 0, 4), ct.TileTypeError, "TABLE", "as an argument"),
        (lambda x: ct.zeros(x.shape, x.dtype), ct.TileTypeError, None, "ct.Constant"),
        (lambda x: 1 if ct.load(x, 0, 4) else 0, ct.TileTypeError, "ct.load(x, 0, 4)", "where()"),
        (lambda x: math.sqrt(2), UnsupportedCallError, "math.sqrt(2)", "static_eval"),
        (lambda x: len(), ct.TileTypeError, "len()", "Invalid call of len()"),
        (lambda x: ct.Slice(1), ct.TileTypeError, "ct.Slice(1)", "'length'"),
        (lambda x: ct.static_eval(1 / 0), ct.StaticException, "1 / 0", "ZeroDivisionError"),
        (lambda x: ct.static_assert(False, x), ct.TileStaticAssertionError, None, "<array[int32"),
        (lambda x: ct.printf("%s", 1), ct.TileTypeError, None, "diuoxX"),
        (lambda x: ct.comm.n_pes(), ct.comm.CommError, "ct.comm.n_pes()", "comm.run"),
        (lambda x: 1, ct.TileTypeError, "1", "cannot return a value"),
    ],
)
def test_errors_point_at_the_cause(kernel, kind, culprit, advice):
    error = refusal(kernel, kind, advice)
    assert error.loc.line == kernel.__code__.co_firstlineno
    assert culprit is None or underlined(error) == culprit


def test_a_tile_cannot_outlive_its_kernel():
    kept = []

    def keep():
        block = ct.bid(0)
        ct.static_eval(kept.append(block))

    ir_of(keep)
    refusal(lambda x: ct.scatter(x, 0, ct.static_eval(kept[0])), ct.TileTypeError, "another kernel")
    with pytest.raises(RuntimeError, match="inside a kernel"):
        kept[0] + 1


def unroll_a_billion(x):
    for i in ct.static_iter(range(1000)):
        for j in ct.static_iter(range(1000)):
            for k in ct.static_iter(range(1000)):
                ct.scatter(x, i, j)


def branch_for_ever(n):
    return 0 if n == 0 else branch_for_ever(n - 1)


def fork(depth):
    return 0 if depth == 0 else fork(depth - 1) + fork(depth - 1)


def double(items, times):
    for _ in ct.static_iter(range(times)):
        items += items


def nest(item, times):
    return item if times == 0 else nest((item, item), times - 1)


@pytest.mark.parametrize(
    ("kernel", "kind", "text"),
    [
        (lambda: ct.zeros((2**40, 2**40), ct.int8), ct.TileUnsupportedFeatureError, "elements"),
        (
            lambda: ct.zeros((2**20, 1), ct.int8)[None] + ct.zeros(2, ct.int8),
            ct.TileUnsupportedFeatureError,
            "elements",
        ),
        (unroll_a_billion, ct.TileUnsupportedFeatureError, "unrolls to more than"),
        (lambda: fork(60), ct.TileUnsupportedFeatureError, "unrolls to more than"),
        (lambda: double((1,), 60), ct.TileUnsupportedFeatureError, "items"),
        (lambda: nest(1, 60), ct.TileUnsupportedFeatureError, "items"),
        (lambda: double("a", 60), ct.TileUnsupportedFeatureError, "items"),
        (lambda: branch_for_ever(10**6), ct.TileRecursionError, "1000 deep"),
        (lambda: branch_for_ever(ct.bid(0)), ct.TileRecursionError, "compile-time condition"),
    ],
)
def test_limits(kernel, kind, text):
    refusal(kernel, kind, text)


def test_a_parse_that_another_interrupts_is_no_error(load):
    """The garbage collector can run any code, or let another PE run, in the middle of a parse."""
    kernel = load("def kernel(x):\n" + "    y = 1 + 2\n" * 500)
    interruptions = []

    def interrupt(*_):
        if sys._getframe(1).f_code is ast.parse.__code__ and len(interruptions) < 3:
            interruptions.append(ast.parse("0"))

    gc.callbacks.append(interrupt)
    try:
        assert "kernel" in ir_of(kernel)
    finally:
        gc.callbacks.remove(interrupt)
