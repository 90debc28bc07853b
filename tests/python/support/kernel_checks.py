"""Short ways to compile and run the kernels of the language's tests."""

import inspect

import numpy as np
import pytest

import tilewire as ct
from tilewire import _core
from tilewire._frontend import compile_kernel
from tilewire._frontend.arguments import ArrayArgument


def ir_of(function):
    """The IR of a kernel whose parameters are all 1-D arrays of int32."""
    arguments = (ArrayArgument(ct.int32, 1),) * len(inspect.signature(function).parameters)
    return str(compile_kernel(function, arguments, _core.Hints()))


def refusal(function, kind, text=""):
    """The error that compiling `function` raises."""
    with pytest.raises(ct.TileError) as caught:
        ir_of(function)
    assert type(caught.value) is kind, caught.value
    assert text in caught.value.message
    return caught.value


def result_of(expression):
    """What `expression()` gives inside a kernel: a Python number if it is a constant."""
    seen = []

    def kernel():
        value = expression()
        ct.static_eval(seen.append(value))

    ir_of(kernel)
    return seen[0]


def underlined(error):
    """The source text above the carets of the innermost frame. Only for ASCII."""
    source, carets = str(error).splitlines()[-2:]
    return source[carets.index("^") : len(carets)]


def map_over(device, function, inputs, dtype=np.int32):
    """Calls `function` in a kernel, on each input as a run-time scalar."""

    @ct.kernel
    def each(x, y):
        ct.scatter(y, ct.bid(0), function(ct.gather(x, ct.bid(0))))

    results = np.zeros(len(inputs), dtype)
    device.run((len(inputs),), each, np.array(inputs, dtype), results)
    return results.tolist()
