"""Other libraries' arrays, numbers and streams: the cases that C++ does not read itself."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from tilewire import _core
from tilewire._dtypes import DType, as_dtype

_DLPACK_CUDA_DEVICES = (2, 13)  # device and managed memory
_NO_SYNCHRONISATION = -1  # as the `stream` of `__dlpack__`


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    # A library that was never imported cannot have made the value.
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))


def is_numpy_array(value: object) -> bool:
    return is_instance(value, "numpy", "ndarray")


def is_numpy_scalar(value: object) -> bool:
    return is_instance(value, "numpy", "generic")


def is_torch_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def torch_is_neg() -> object:
    """The method itself, so that a launch need not look it up for each tensor."""
    return sys.modules["torch"].Tensor.is_neg


def torch_version_bump() -> Callable[[list[Any]], None]:
    """What `torch.autograd.graph.increment_version` calls, without its frame of Python."""
    bump: Callable[[list[Any]], None] = sys.modules["torch"]._C._increment_version
    return bump


def dtype_of(given: object) -> DType:
    """Our dtype for one of ours, NumPy's or torch's."""
    dtype = as_dtype(given)
    if dtype is None:
        raise TypeError(f"kernels have no dtype for {given!r}")
    return dtype


def row_major_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
    return strides


def export_array(value: Any) -> object:
    """A DLPack capsule or a `_core.Array` for the memory of `value`; None if it is no array."""
    if is_torch_tensor(value):  # Its `__dlpack__` refuses tensors that need gradients.
        return sys.modules["torch"].utils.dlpack.to_dlpack(value)
    if isinstance(value, type) or is_numpy_scalar(value):  # NumPy 2.6 gives scalars DLPack too.
        return None
    if hasattr(value, "__dlpack__"):
        on_gpu = value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
        stream = _NO_SYNCHRONISATION if on_gpu else None
        try:
            return value.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:  # from before DLPack 1
            return value.__dlpack__(stream=stream)
    interface = getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else _from_cuda_array_interface(interface)


def _from_cuda_array_interface(interface: dict[str, Any]) -> _core.Array:
    import numpy

    if interface.get("mask") is not None:
        raise ValueError("a kernel cannot take a masked array")
    element = numpy.dtype(interface["typestr"])
    shape = interface["shape"]
    strides = row_major_strides(shape)
    if (stride_bytes := interface.get("strides")) is not None:
        if any(stride % element.itemsize for stride in stride_bytes):
            raise ValueError("its strides are not whole numbers of elements; pass a copy")
        strides = [stride // element.itemsize for stride in stride_bytes]
    address, read_only = interface["data"]
    gpu = _core.current_gpu() if 0 in shape else _core.gpu_holding(address)
    return _core.Array(address or 0, dtype_of(element), shape, strides, gpu, bool(read_only))


def stream_handle(stream: Any) -> int:
    """The `CUstream` of any library's stream, or of an integer."""
    number = getattr(stream, "cuda_stream", stream)  # torch
    if isinstance(number, int) and not isinstance(number, bool):
        return int(number)
    if isinstance(pointer := getattr(stream, "ptr", None), int):  # CuPy
        return pointer
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    if (handle := getattr(stream, "handle", None)) is not None:  # Numba
        return int(getattr(handle, "value", handle) or 0)
    raise TypeError(
        "A launch on a GPU needs a torch, CuPy or Numba stream, or an integer handle (0 is the "
        f"default stream), not {type(stream).__name__}"
    )


def fields_of(instance: Any) -> tuple[object, ...]:
    if not instance.__dataclass_params__.frozen:
        raise TypeError(f"the dataclass {type(instance).__name__} must be frozen")
    return tuple(getattr(instance, field.name) for field in dataclasses.fields(instance))


def leaves_of(value: Any) -> Iterator[object]:
    """The scalars and arrays among a kernel's arguments, with each array as a `_core.Array`."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves_of(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from leaves_of(fields_of(value))
    else:
        yield _core.read_array(value) or value


def _is_constant_only(value: object) -> bool:
    if value is None or isinstance(value, str | enum.Enum | FunctionType):
        return True
    return as_dtype(value) is not None


def _is_numpy_number(value: Any) -> bool:
    return is_numpy_scalar(value) and as_dtype(value.dtype) is not None


def _refusal(value: object, expected: str) -> TypeError:
    name = type(value).__name__
    if isinstance(value, tuple | list) and type(value) not in (tuple, list):
        return TypeError(f"{name} is a subclass of {type(value).__mro__[-2].__name__}; convert it")
    return TypeError(f"expected {expected}, not {name}")


def as_number(value: Any) -> bool | int | float:
    """The Python number for a run-time argument that is not an array, a tuple or a list."""
    if _is_numpy_number(value):
        number: bool | int | float = value.item()
        return number
    if _is_constant_only(value):
        raise TypeError(f"{value!r} can only be passed for a parameter annotated as ct.Constant")
    raise _refusal(value, "an array, a number, a tuple, a frozen dataclass or a list of arrays")


def check_constant(value: object) -> None:
    if not _is_constant_only(value) and not _is_numpy_number(value):
        raise _refusal(
            value, "a constant: a number, a string, an enum, a dtype, a function or None"
        )
