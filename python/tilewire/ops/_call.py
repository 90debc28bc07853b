"""The host's side of an operation: its arrays, its result, its stream and its refusals."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, SupportsFloat

import tilewire as ct
from tilewire import _core
from tilewire._core import Array
from tilewire._interop import dtype_of, is_instance, row_major_strides
from tilewire._language.channels import Channel
from tilewire._scratch import allocate
from tilewire._strided_array import element_bytes, numpy_dtype
from tilewire.comm import Team, _world
from tilewire.comm._array import RegisteredTensor, SymmetricArray
from tilewire.ops import _long_strides, _torch_tensors, _views
from tilewire.ops._local_array import LocalArray

HALVES = ct.float16, ct.bfloat16
FLOATS = *HALVES, ct.float32, ct.float64
INTEGERS = ct.int8, ct.int16, ct.int32, ct.int64, ct.uint8, ct.uint16, ct.uint32, ct.uint64
FLOAT8S = ct.float8_e4m3fn, ct.float8_e5m2


@functools.cache
def library_of(kind: type) -> str:
    """The library that allocates the results for arrays of this type; empty for Tilewire."""
    for name, class_name in [("torch", "Tensor"), ("numpy", "ndarray"), ("cupy", "ndarray")]:
        if name in sys.modules and issubclass(kind, getattr(sys.modules[name], class_name)):
            return name
    return ""


def tensor_behind(value: Any) -> Any:
    """The torch tensor that `value` is, or is a registered view of; None if there is none."""
    if value.__class__ is RegisteredTensor:
        return value._tensor
    return value if library_of(value.__class__) == "torch" else None


@functools.cache
def _torch_dtype(dtype: ct.DType) -> object:
    return getattr(sys.modules["torch"], dtype.name.rstrip("_"))


def current_stream(library: str, gpu: int, first: Any) -> int:
    """For a call whose first array is `first`."""
    if library == "torch":
        # `torch.cuda.current_stream` makes an object, which takes as long as a launch.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu))
    if library == "cupy":
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)
    if (world := _world.current()) is not None and world._gpu is not None:
        return int(world.stream or 0)
    if isinstance(first, SymmetricArray) and not first._world.closed:
        return first._world.stream(first._pe)
    return first._stream if isinstance(first, LocalArray) else 0


def as_number(value: Any) -> int | float | None:
    """Python's own number for one of any library, such as `x.max()` in NumPy; None for the rest."""
    if isinstance(value, int):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def _either(names: Collection[object]) -> str:
    *most, last = map(str, names)
    return f"{', '.join(most)} or {last}" if most else last


@functools.cache
def with_hints(kernel: ct.kernel, **hints: Any) -> ct.kernel:
    """The same object each time, since it holds the compiles."""
    return kernel.replace_hints(**hints) if any(hints.values()) else kernel


def _unnegated(value: Any) -> Any:
    tensor = tensor_behind(value)
    return value.resolve_neg() if tensor is not None and tensor.is_neg() else value


@functools.cache
def _waiting_first(kernel: ct.kernel) -> ct.kernel:
    """A twin that is safe in a dependent launch."""
    twin = kernel.replace_hints()
    twin._waits_first = True
    return twin


# The id of a symmetric allocation and an offset there in bytes, or None for a plain array.
Place = tuple[int, int] | None
# Makes an array, given the call's first array and its stream.
Allocator = Callable[[Any, int], Any]


def _allocator(library: str, gpu: int | None, shape: tuple[int, ...], dtype: ct.DType) -> Allocator:
    if library == "torch":
        return _torch_tensors.allocator(gpu, shape, _torch_dtype(dtype))
    if library == "numpy":
        return lambda *_: sys.modules["numpy"].empty(shape, numpy_dtype(dtype))
    if library == "cupy":

        def on_its_device(first: Any, _: int) -> Any:
            with first.device:
                return sys.modules["cupy"].empty(shape, numpy_dtype(dtype))

        return on_its_device
    return lambda _, stream: LocalArray(allocate(shape, dtype, gpu, stream), stream)


def _flat(args: tuple[object, ...]) -> Iterator[object]:
    for arg in args:
        yield from _flat(arg) if isinstance(arg, tuple) else (arg,)


class Launch(NamedTuple):
    grid: tuple[int, ...]
    kernel: ct.kernel
    args: tuple[object, ...]


class _Recording(threading.local):
    calls: list[Call] | None = None


_recording = _Recording()


@contextlib.contextmanager
def recording() -> Iterator[list[Call]]:
    """Collects the calls that this thread makes."""
    calls: list[Call] = []
    outer, _recording.calls = _recording.calls, calls
    try:
        yield calls
    finally:
        _recording.calls = outer


class Call:
    """One call of an operation. Its first array chooses the device, the stream and the library."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.gpu: int | None = None
        self.stream = 0
        self.first: Any = None
        self.library = ""
        self._inputs: list[tuple[str, Array]] = []
        self._temporaries: list[Any] = []
        # What a replay needs to know.
        self.is_replayable = True
        self.array_arguments = 0
        self.written: list[Any] = []  # the arguments that have a version in torch
        self.allocations: list[tuple[Any, Allocator]] = []
        self.launches: list[Launch] = []
        self.located_by: Team | None = None
        if _recording.calls is not None:
            _recording.calls.append(self)

    def forbid_replay(self) -> None:
        """For a call that depends on more than its arrays' layouts and its other arguments."""
        self.is_replayable = False

    def place_of(self, array: Array, team: Team) -> Place:
        """For a view of an argument. The call then has a plan for each place of its arguments."""
        self.located_by = team
        return team._own().locate(array)

    def refuse(self, problem: str, kind: type[Exception] = ValueError) -> NoReturn:
        raise kind(f"{self.name}: {problem}")

    def input(
        self, name: str, value: Any, dtypes: Collection[ct.DType] = (), rank: int | None = None
    ) -> Array:
        """Describes an argument. The caller must keep `value` alive."""
        if (tensor := tensor_behind(value)) is not None:
            self.expect_no_derivative(name, tensor)
            if tensor.is_neg():
                self._temporaries.append(value := value.resolve_neg())
        array = self._describe(name, value)
        if dtypes and array.dtype not in dtypes:
            self.refuse(f"{name} must be {_either(dtypes)}, not {array.dtype}", TypeError)
        if rank is not None and len(array.shape) != rank:
            self.refuse(f"{name} must have rank {rank}, but its shape is {array.shape}")
        self._inputs.append((name, array))
        self.array_arguments += 1
        return array

    def input_like(self, name: str, value: Any, shape: tuple[int, ...], dtype: ct.DType) -> Array:
        array = self.input(name, value, [dtype])
        self.expect_shape(name, array, shape)
        return array

    def expect_no_derivative(self, name: str, value: Any) -> None:
        if library_of(value.__class__) == "torch" and (
            lost := _torch_tensors.lost_derivative(value)
        ):
            self.refuse(f"{name} {lost}", RuntimeError)

    def shape_of(self, name: str, value: Any) -> tuple[int, ...]:
        return self._describe(name, _unnegated(value)).shape

    def dtype_of(self, name: str, value: Any) -> ct.DType:
        return self._describe(name, _unnegated(value)).dtype

    def count(self, name: str, value: object, least: int = 0) -> int:
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            self.refuse(f"{name} must be an integer, not {type(value).__name__}", TypeError)
        if int(value) < least:
            self.refuse(f"{name} must be at least {least}, not {value}")
        return int(value)

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool) and not is_instance(value, "numpy", "bool_"):
            self.refuse(f"{name} must be True or False, not {type(value).__name__}", TypeError)
        return bool(value)

    def one_float(self, name: str, value: Any) -> float:
        """A number, or the element of an array of one. Anything else is NaN, which no range has."""
        self.expect_no_derivative(name, value)
        if not isinstance(value, SupportsFloat) or math.prod(getattr(value, "shape", ())) != 1:
            return math.nan
        return float(value.item() if hasattr(value, "item") else value)

    def is_constant(self, name: str, promise: object) -> bool:
        """A promise does not cover the copy that `input` makes of a lazily negated tensor."""
        return self.flag(name, promise) and not self._temporaries

    def expect_shape(self, name: str, array: Array, shape: tuple[int, ...]) -> None:
        if array.shape != shape:
            self.refuse(f"{name} must have the shape {shape}, not {array.shape}")

    def broadcast(self, name: str, array: Array, shape: tuple[int, ...]) -> Array:
        view = _views.broadcast(array, shape)
        if view is None:
            self.refuse(f"{name} has the shape {array.shape}, which does not broadcast to {shape}")
        return view

    def output(
        self,
        out: Any,
        shape: tuple[int, ...],
        dtype: ct.DType,
        *,
        name: str = "out",
        may_be: str = "",
        checks_overlap: bool = True,
    ) -> tuple[Any, Array]:
        """`out`, or a new array if it is None, with its description.

        `may_be` names the input that `out` may replace in place. It must not overlap the others.
        """
        if out is None:
            out = self.empty(shape, dtype)
            return out, self._describe(name, out)
        self.array_arguments += 1
        if (tensor := tensor_behind(out)) is not None:
            self.expect_no_derivative(name, tensor)
            if tensor.is_neg():
                self.refuse(f"{name} is a lazily negated view, which a kernel cannot write")
        array = self._describe(name, out)
        self.expect_shape(name, array, shape)
        if array.dtype is not dtype:
            self.refuse(f"{name} must be {dtype}, not {array.dtype}", TypeError)
        if 0 in shape:
            return out, array
        if _views.overlaps_itself(array):
            self.refuse(f"{name} has elements that share memory, as those of a broadcast view do")
        if array._read_only:
            self.refuse(f"{name} is read-only")
        for other, given in self._inputs if checks_overlap else ():
            if _views.overlap(array, given) and not (
                other == may_be and _views.are_same(array, given)
            ):
                self.refuse(f"{name} overlaps {other}")
        if tensor is not None:
            _torch_tensors.mark_written(tensor)
            self.written.append(out)
        self._inputs.append((name, array))
        return out, array

    def outputs(self, out: Any, models: Sequence[Array | None]) -> tuple[list[Any], list[Array]]:
        """An `output` like each model, or None for None; and the descriptions of the former."""
        if out is None:
            out = [None] * len(models)
        if not isinstance(out, tuple | list) or len(out) != len(models):
            self.refuse(f"out must be a tuple of {len(models)} arrays", TypeError)
        results, arrays = [None] * len(models), []
        for i, (given, model) in enumerate(zip(out, models, strict=True)):
            if model is not None:
                results[i], array = self.output(given, model.shape, model.dtype, name=f"out[{i}]")
                arrays.append(array)
            elif given is not None:
                self.refuse(f"out[{i}] must be None, as the argument whose gradient it would be")
        return results, arrays

    def output_dtype(
        self, out: Any, asked: object, default: ct.DType, allowed: Collection[ct.DType]
    ) -> ct.DType:
        """That of `out_dtype=`, else that of `out=`, else the default."""
        if asked is not None:
            dtype = dtype_of(asked)
        else:
            dtype = default if out is None else self._describe("out", out).dtype
        if dtype not in allowed:
            self.refuse(f"the result must be {_either(allowed)}, not {dtype}", TypeError)
        return dtype

    def empty(self, shape: tuple[int, ...], dtype: ct.DType) -> Any:
        """A new array of the caller's library. Pass it through `result` before returning it."""
        return self._allocate_with(_allocator(self.library, self.gpu, shape, dtype))

    def temporary(self, shape: tuple[int, ...], dtype: ct.DType) -> Array:
        """Memory of the caller's library, which can reuse it once this call's launches are done."""
        return self.output(None, shape, dtype)[1]

    def scratch(self, shape: tuple[int, ...], dtype: ct.DType) -> Array:
        """A little memory for this call's launches."""
        gpu = self.gpu
        array: Array = self._allocate_with(lambda _, on: allocate(shape, dtype, gpu, on))
        return array

    def scratches(self, layouts: Sequence[tuple[tuple[int, ...], ct.DType]]) -> list[Array]:
        """Several in one allocation, which takes the host less time."""
        sizes = [-(-math.prod(shape) * element_bytes(dtype) // 16) * 16 for shape, dtype in layouts]
        memory = self.scratch((sum(sizes),), ct.uint8)
        starts = itertools.accumulate(sizes, initial=memory._address)
        return [
            Array(start, dtype, shape, row_major_strides(shape), self.gpu, False)
            for start, (shape, dtype) in zip(starts, layouts, strict=False)
        ]

    def result(self, filled: Any) -> Any:
        """Hands a new array to a library, such as JAX, that can only adopt finished ones."""
        if type(filled) is LocalArray and hasattr(self.first, "__array_namespace__"):
            return self.first.__array_namespace__().from_dlpack(filled)
        return filled

    @property
    def on_gpu(self) -> bool:
        return self.gpu is not None

    @property
    def sm(self) -> int | None:
        """The GPU's compute capability: 90 for Hopper."""
        return None if self.gpu is None else _core.gpu_properties(self.gpu).sm

    @property
    def workers(self) -> int:
        """The SMs that serve the stream, or the processor's cores."""
        if self.gpu is None:
            return len(os.sched_getaffinity(0))
        return _core.sm_count_of(self.gpu, self.stream)

    def launch(
        self, grid: tuple[int, ...], kernel: ct.kernel, *args: object, waits_itself: bool = False
    ) -> None:
        """A dependent launch. The kernel starts with a wait for the last, unless it has its own."""
        # The other members wait for a channel's transfers, even if this one has no block.
        if 0 in grid and not any(isinstance(leaf, Channel) for leaf in _flat(args)):
            return
        if self.gpu is not None and not waits_itself:
            kernel = _waiting_first(kernel)
        try:
            ct.launch(self.stream, grid, kernel, args, programmatic_dependent_launch=True)
        except OverflowError:  # The launch checks every stride anyway, and before it runs.
            kernel = self._for_long_strides(kernel, args)
            ct.launch(self.stream, grid, kernel, args, programmatic_dependent_launch=True)
        self.launches.append(Launch(grid, kernel, args))

    def _allocate_with(self, allocator: Allocator) -> Any:
        self.allocations.append((owner := allocator(self.first, self.stream), allocator))
        return owner

    def _for_long_strides(self, kernel: ct.kernel, args: tuple[object, ...]) -> ct.kernel:
        for array in _long_strides.arrays_in(args):
            # The kernels count tiles, rows and positions in int32.
            if (longest := max(array.shape, default=0)) not in _long_strides.INT32:
                self.refuse(
                    f"an axis has {longest} elements, and the limit is 2**31 - 1; split the arrays "
                    "along it, and make a call for each part"
                )
        chosen = tuple(map(_long_strides.has_long_stride, args))
        return _long_strides.indexed_with_int64(kernel, chosen)

    def _describe(self, name: str, value: Any) -> Array:
        library = library_of(value.__class__)
        read = _torch_tensors.read if library == "torch" else _core.read_array
        try:
            array = value if isinstance(value, Array) else read(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.name}: {name} cannot be used: {error}") from None
        if array is None:
            self.refuse(f"{name} must be an array, not {type(value).__name__}", TypeError)
        if self.first is None:
            self.first, self.gpu, self.library = value, array._gpu, library
            if library == "torch" and _torch_tensors.is_traced():
                self.refuse("torch cannot trace tilewire.ops; use tilewire.torch", RuntimeError)
            if self.gpu is not None:
                self.stream = current_stream(self.library, self.gpu, value)
        elif array._gpu != self.gpu:
            here, there = ("the host" if n is None else f"GPU {n}" for n in (array._gpu, self.gpu))
            self.refuse(f"{name} is on {here}, but {self._inputs[0][0]} is on {there}")
        if not self.library and hasattr(value, "block_until_ready"):
            value.block_until_ready()  # JAX has no stream that a launch could follow.
        return array
