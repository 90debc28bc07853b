"""What torch attaches to a tensor, and a kernel that sees only its memory would miss."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tilewire import _core
from tilewire._interop import row_major_strides
from tilewire.comm import World
from tilewire.comm._world import current


def lost_derivative(tensor: Any) -> str | None:
    """Why a kernel cannot take `tensor`, if one of torch's operators would differentiate it."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        lost, remedy = "requires grad", "call this under torch.no_grad(), or detach the tensor"
    elif torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        lost, remedy = "has a forward-mode tangent", "detach the tensor"
    else:
        return None
    # Inside an operator's kernel, the derivative is that operator's business.
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality):
        return None
    return (
        f"{lost}, but tilewire.ops does not differentiate. For derivatives use tilewire.torch, or "
        f"a torch.autograd.Function of your own; otherwise {remedy}"
    )


def is_traced() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording. They would see only `empty`."""
    torch_c = sys.modules["torch"]._C
    if torch_c._len_torch_dispatch_stack():
        return torch_c._get_dispatch_mode(torch_c._TorchDispatchModeKey.PROXY) is not None
    return bool(torch_c._is_tracing())


def has_a_mode(torch: Any) -> bool:
    """Whether autocast, forward-mode AD, a tracer or Dynamo may have a say in a call."""
    torch_c = torch._C
    return bool(
        torch_c._is_any_autocast_enabled()
        or torch_c._len_torch_dispatch_stack()
        or torch_c._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
        or torch_c._dynamo.eval_frame.get_eval_frame_callback()
    )


def allocator(gpu: int | None, shape: tuple[int, ...], dtype: object) -> Callable[[Any, int], Any]:
    """As `first.new_empty`. On the current GPU it skips the dispatcher, as Inductor's code does."""
    torch = sys.modules["torch"]
    torch_c, shape = torch._C, tuple(map(int, shape))
    strides = tuple(row_major_strides(shape))
    may_skip = not (
        gpu is None or 0 in shape or torch.compiler.is_dynamo_compiling() or has_a_mode(torch)
    )

    def allocate(first: Any, _: int) -> Any:
        if may_skip and first.__class__ is torch.Tensor and torch_c._cuda_getDevice() == gpu:
            return torch_c._dynamo.guards._empty_strided_cuda(shape, strides, dtype)
        return first.new_empty(shape, dtype=dtype)

    return allocate


def read(tensor: Any) -> _core.Array | None:
    """As `_core.read_array`, with a remedy for a tensor that has no memory."""
    try:
        return _core.read_array(tensor)
    except ValueError as error:
        raise ValueError(_why_no_memory(tensor) or str(error)) from None


def _why_no_memory(tensor: Any) -> str | None:
    torch = sys.modules["torch"]
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "it is inside a torch.func transform; use tilewire.torch there"
    if tensor.layout is not torch.strided:
        return f"its layout is {tensor.layout}; pass a dense tensor"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return (
            f"this {type(tensor).__name__} has no memory of its own; pass the tensor that it "
            "wraps, as from to_local() or wait(), or use tilewire.torch where torch traces"
        )
    return None


def mark_written(tensor: Any) -> None:
    """So that a backward pass which saved the old values raises."""
    torch = sys.modules["torch"]
    bump = torch.autograd.graph.increment_version
    # A compiled graph would drop the call, since it computes nothing.
    (torch.compiler.disable(bump) if torch.compiler.is_dynamo_compiling() else bump)(tensor)


def keep_backward_on_this_thread(world: World) -> None:
    """Autograd's own thread for a GPU is no PE, and there one PE would block the rest.

    `backward()` reads the setting before any of our code runs, so it lasts as long as the thread.
    """
    if world._gpu is not None and world is current():
        sys.modules["torch"].autograd.set_multithreading_enabled(False)
