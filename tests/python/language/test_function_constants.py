"""An epilogue, or any function under `ct.Constant`, is compiled with the values of its launch."""

import contextvars
import dataclasses
import functools
import gc
import statistics
import threading
import types
import weakref

import numpy as np
import pytest

import tilewire as ct
from tilewire import _constants, _kernel, ops

FACTOR = 0.0
TABLE = {"factor": [0.0]}
ARRAY = np.zeros(2)
settings = types.ModuleType("settings")


class Defaults:
    factor = 0.0


class Layer:
    def __init__(self):
        self.lock, self.itself, self.factor = threading.Lock(), self, 0.0

    def read(self):
        return self.factor


@dataclasses.dataclass(frozen=True)
class Scaler:
    bias: float = 0

    @property
    def factor(self):
        return FACTOR

    def __call__(self, x):
        return x * FACTOR + self.bias


LAYER, SCALER = Layer(), Scaler()


def helper(x, depth=1):
    return x * FACTOR if depth == 0 else helper(x, depth - 1)


@ct.function
def declared(x):
    return x * FACTOR


def by_default(x, factor=0.0):
    return x * factor


def by_keyword(x, *, factor=0.0):
    return x * factor


def factor_of(owner):
    return owner.factor


PARTIAL = functools.partial(helper, depth=0)


def set_factor(value):
    global FACTOR
    FACTOR = settings.factor = Defaults.factor = LAYER.factor = value
    TABLE["factor"][0] = ARRAY[1] = value
    by_default.__defaults__, by_keyword.__kwdefaults__ = (value,), {"factor": value}


READERS = {
    "global": lambda x: x * FACTOR,
    "nested function": lambda x: (lambda: x * FACTOR)(),
    "helper": lambda x: helper(x),
    "declared helper": declared,
    "partial": lambda x: PARTIAL(x),
    "default": by_default,
    "keyword default": lambda x: by_keyword(x),
    "module": lambda x: x * settings.factor,
    "module as a value": lambda x: x * factor_of(settings),
    "getattr": lambda x: x * getattr(settings, "factor"),
    "class": lambda x: x * Defaults.factor,
    "class as a value": lambda x: x * factor_of(Defaults),
    "callable dataclass": lambda x: SCALER(x),
    "property": lambda x: x * Scaler(1).factor,
    "object": lambda x: x * ct.static_eval(LAYER.factor),
    "method": lambda x: x * ct.static_eval(LAYER.read()),
    "dictionary": lambda x: x * ct.static_eval(TABLE["factor"][0]),
    "array": lambda x: x * ct.static_eval(float(ARRAY[1])),
}


@ct.kernel
def apply(x, function: ct.Constant):
    ct.store(x, 0, function(ct.load(x, 0, ())))


def applied_to_one(function, kernel=apply):
    x = np.ones(1, np.float32)
    ct.launch(None, (1,), kernel, (x, function))
    return x[0]


def times(factor):
    return lambda x: x * factor


@pytest.fixture
def compiles(monkeypatch):
    made = []
    monkeypatch.setattr(_kernel, "compile_listeners", [lambda *_: made.append(None)])
    return made


@pytest.mark.parametrize("function", READERS.values(), ids=READERS)
def test_a_changed_value_is_seen_and_an_earlier_one_is_not_compiled_again(function, compiles):
    for value in 2.0, 3.0, 2.0, 3.0:
        set_factor(value)
        assert applied_to_one(function) == value
    assert len(compiles) == 2


def test_an_epilogue_sees_its_cell_change(device):
    a = device.array(np.ones((16, 16), np.float32))
    epilogue = lambda tile: tile * alpha
    for alpha in 1.0, 2.0:
        assert (
            device.numpy(ops.matmul(a, a, epilogue=epilogue, out=device.zeros((16, 16))))
            == 16 * alpha
        ).all()


def test_values_that_only_compare_equal_are_told_apart():
    assert [np.signbit(applied_to_one(times(zero))) for zero in (0.0, -0.0)] == [False, True]
    names = [applied_to_one(lambda x: x * len(str(one))) for one in (1, 1.0)]
    assert names == [1, 3]


def test_equal_closures_share_a_compile_and_are_not_kept(compiles):
    references = []
    for _ in range(3):
        function = times(float("nan"))
        references.append(weakref.ref(function))
        assert np.isnan(applied_to_one(function))
    del function
    gc.collect()
    assert len(compiles) == 1 and not any(each() for each in references)


def test_an_attribute_that_is_not_read_does_not_count(compiles):
    layer = Layer()
    for layer.steps in range(3):
        applied_to_one(lambda x: x * ct.static_eval(layer.factor))
    assert len(compiles) == 1


def test_state_that_pickle_cannot_save_counts():
    def holder():
        pass

    table, variable = {}, contextvars.ContextVar("factor")
    proxy = types.MappingProxyType(table)
    readers = [
        lambda x, f=holder: x * ct.static_eval(f.factor),
        lambda x: x * ct.static_eval(proxy["factor"]),
        lambda x: x * ct.static_eval(variable.get()),
    ]
    for factor in 2.0, 3.0:
        holder.factor = table["factor"] = factor
        variable.set(factor)
        assert [applied_to_one(reader) for reader in readers] == [factor] * 3


def test_a_library_is_not_walked(compiles, monkeypatch):
    for version in range(2):
        monkeypatch.setattr(statistics, "fsum", lambda values, _=version: sum(values))
        assert applied_to_one(lambda x: x * ct.static_eval(statistics.fmean((1, 3)))) == 2
    assert len(compiles) == 1


def test_only_the_functions_used_last_keep_their_kernels(monkeypatch, compiles):
    monkeypatch.setattr(_constants, "MOST_FUNCTIONS", 4)
    kernel = apply.replace_hints()
    for step in range(20):
        assert applied_to_one(times(step + 0.5), kernel) == step + 0.5
        assert applied_to_one(times(-1), kernel) == -1
    assert len(compiles) == 21 and len(kernel._variants) == len(kernel._compiling) == 4
    assert applied_to_one(times(0.5), kernel) == 0.5
