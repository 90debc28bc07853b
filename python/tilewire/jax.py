"""Launches a kernel from JAX, eagerly or under `jit`, on the CPU or on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from tilewire import _core
from tilewire._interop import dtype_of, row_major_strides
from tilewire._kernel import kernel as Kernel

__all__ = ["InputOutput", "OutputPlaceholder", "cutile_call"]


@dataclass(frozen=True)
class OutputPlaceholder:
    """An array that JAX allocates, the kernel fills, and `cutile_call` returns."""

    shape: Sequence[int]
    dtype: Any


@dataclass(frozen=True)
class InputOutput:
    """An array that the kernel updates. `cutile_call` returns the new value."""

    array: Any


@dataclass(frozen=True)
class _Slot:
    """Where an argument is among the inputs or the outputs of the call."""

    is_output: bool
    index: int


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_map_leaves(function, item) for item in value)
    return function(value)


@dataclass(frozen=True)
class _Launch:
    """What XLA calls. Equal launches share XLA's compiled code."""

    kernel: Kernel
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    spelling: str  # of `args`, which tells 1 from 1.0 and True

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return (outputs if leaf.is_output else inputs)[leaf.index]
            return leaf

        return tuple(_map_leaves(fill, self.args))

    def __call__(self, context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        # XLA marks its inputs read-only, so a kernel that writes to one is refused.
        first = _core.read_array(outputs[0])
        stream = context.stream if first is not None and first._gpu is not None else None
        _core.launch(stream, self.grid, self.kernel, self.bind(inputs, outputs))


@dataclass
class _Buffers:
    """Sorts a kernel's arguments into XLA's inputs and outputs."""

    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    aliases: dict[int, int] = field(default_factory=dict)

    def add(self, leaf: Any) -> Any:
        if isinstance(leaf, InputOutput):
            self.aliases[len(self.inputs)] = len(self.outputs)
            self.inputs.append(jax.numpy.asarray(leaf.array))
            leaf = OutputPlaceholder(self.inputs[-1].shape, self.inputs[-1].dtype)
        if isinstance(leaf, OutputPlaceholder):
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            self.outputs.append(jax.ShapeDtypeStruct(leaf.shape, dtype))
            return _Slot(True, len(self.outputs) - 1)
        if isinstance(leaf, jax.Array | np.ndarray):
            self.inputs.append(jax.numpy.asarray(leaf))
            return _Slot(False, len(self.inputs) - 1)
        if isinstance(leaf, list):
            raise TypeError("cutile_call cannot pass a list; pass a tuple of arrays")
        return leaf


def _without_memory(buffers: Sequence[Any]) -> list[_core.Array]:
    return [
        _core.Array(0, dtype_of(x.dtype), x.shape, row_major_strides(x.shape), None, False)
        for x in buffers
    ]


def _check(launch: _Launch, buffers: _Buffers) -> None:
    """Raises a kernel's errors now. From inside XLA's call they would lose their class."""
    kernel = launch.kernel
    args = launch.bind(_without_memory(buffers.inputs), _without_memory(buffers.outputs))
    descriptions = _core.describe(kernel, args)
    kernel._build_ir(descriptions)


def cutile_call(grid: tuple[int, ...], kernel: Kernel, args: Sequence[Any]) -> Any:
    """Runs `kernel` over `grid`, and returns its one output, or a tuple of them in order.

    An argument is an array to read, an `OutputPlaceholder`, an `InputOutput`, a number that is
    static under `jit`, or a tuple of these.
    """
    buffers = _Buffers()
    template = _map_leaves(buffers.add, tuple(args))
    if not buffers.outputs:
        raise ValueError("cutile_call needs an OutputPlaceholder or an InputOutput to return")
    launch = _Launch(kernel, tuple(grid), template, repr(template))
    _check(launch, buffers)
    call = buffer_callback(launch, tuple(buffers.outputs), input_output_aliases=buffers.aliases)
    results = call(*buffers.inputs)
    return results[0] if len(results) == 1 else results
