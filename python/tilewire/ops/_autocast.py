"""`torch.autocast`: each operation casts its tensors as its counterpart in torch does."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from tilewire._interop import is_torch_tensor

_P = ParamSpec("_P")
_T = TypeVar("_T")
Arguments = dict[str, Any]
# Takes a call's arguments by name, and gives those that it replaces.
Policy = Callable[[Arguments], Arguments]


def to_lower_precision(*names: str) -> Policy:
    def cast(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(cast, value))
        if not _is_eligible(value):
            return value
        return value.to(sys.modules["torch"].get_autocast_dtype(value.device.type))

    def policy(given: Arguments) -> Arguments:
        chose = given.get("out_dtype") is not None or given.get("precision", "exact") != "exact"
        operands = {name: given[name] for name in names if given[name] is not None}
        # Another library's array cannot be cast, and its partners must keep its dtype.
        if chose or not all(map(is_torch_tensor, _items(list(operands.values())))):
            return {}
        changed = {name: cast(value) for name, value in operands.items()}
        if given.get("constant_b") is True and changed["b"] is not given["b"]:
            changed["constant_b"] = False  # The kernel before this call writes the cast.
        return changed

    return policy


def _to_float32_like(counterpart: str) -> Policy:
    return lambda given: {"x": given["x"].float()} if _widens(counterpart, given["x"]) else {}


def _add_then_normalise(given: Arguments) -> Arguments:
    x, residual = given["x"], given["residual"]
    if not (_is_eligible(x) and _is_eligible(residual)):
        return {}
    torch = sys.modules["torch"]
    dtype = torch.promote_types(x.dtype, residual.dtype)
    changed = {"x": x.to(dtype), "residual": residual.to(dtype)}
    if given.get("out_dtype") is None and _widens("rms_norm", x):
        changed["out_dtype"] = torch.float32
    return changed


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _items(item)
    else:
        yield value


def _is_eligible(value: Any) -> bool:
    """Float64 and the 8-bit floats are chosen on purpose, and stay."""
    return (
        is_torch_tensor(value)
        and value.is_floating_point()
        and value.element_size() in (2, 4)
        and value.device.type in ("cpu", "cuda")
        and sys.modules["torch"].is_autocast_enabled(value.device.type)
    )


def _widens(counterpart: str, x: Any) -> bool:
    """Which of torch's operators run in float32 depends on the device, and on torch's version."""
    return _is_eligible(x) and sys.modules["torch"]._C._dispatch_has_kernel_for_dispatch_key(
        f"aten::{counterpart}", f"Autocast{x.device.type.upper()}"
    )


POLICIES: dict[str, Policy] = {
    "matmul": to_lower_precision("a", "b"),
    "grouped_matmul": to_lower_precision("a", "b"),
    "all_gather_matmul": to_lower_precision("a", "b"),
    "matmul_reduce_scatter": to_lower_precision("a", "b"),
    "matmul_all_reduce": to_lower_precision("a", "b"),
    "attention": to_lower_precision("q", "k", "v"),
    "ring_attention": to_lower_precision("q", "k", "v"),
    "paged_attention": to_lower_precision("q", "k_pages", "v_pages"),
    "sharded_paged_attention": to_lower_precision("q", "k_pages", "v_pages"),
    "matmul_all_reduce_rms_norm": to_lower_precision("a", "b", "residual"),
    "moe": to_lower_precision("x", "gate_up", "down"),
    "softmax": _to_float32_like("softmax.int"),
    "layer_norm": _to_float32_like("layer_norm"),
    "rms_norm": _to_float32_like("rms_norm"),
    "all_reduce_rms_norm": _add_then_normalise,
}


def with_autocast(operation: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a program that has imported torch. As there, a call with `out=` is not cast."""
    policy, signature = POLICIES[operation.__name__], inspect.signature(operation)

    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        torch = sys.modules["torch"]
        if torch.compiler.is_dynamo_compiling():
            # Dynamo raises when it recompiles a frame for a call with other keywords.
            torch._dynamo.eval_frame.skip_code(run.__code__)
        if not torch._C._is_any_autocast_enabled():
            return operation(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        if all(item is None for item in _items(kwargs.get("out"))):
            bound.arguments.update(policy(bound.arguments))
        return operation(*bound.args, **bound.kwargs)

    return run
