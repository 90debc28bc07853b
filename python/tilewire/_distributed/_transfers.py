"""`send` and `recv` of CUDA tensors. They launch no kernel of torch's; `_packing` says why."""

from __future__ import annotations

import torch
from torch import Tensor

import tilewire as ct
from tilewire import ops
from tilewire._core import Array
from tilewire._distributed._collectives import bytes_of
from tilewire._distributed._packing import ALIGNMENT, Layout, repack
from tilewire.comm import Team
from tilewire.ops._call import current_stream


def send(team: Team, tensor: Tensor, rank: int) -> None:
    ops.send(bytes_of(tensor) if _is_packed(tensor) else _packed(tensor), rank, team=team)


def recv(team: Team, tensor: Tensor, rank: int) -> None:
    if _is_packed(tensor):
        ops.recv(bytes_of(tensor), rank, team=team)
    else:
        _repack(tensor, ops.recv(_bytes_for(tensor), rank, team=team), packs=False)


def copy(source: Tensor, target: Tensor) -> None:
    _repack(target, _packed(source), packs=False)


def load_packing(device: torch.device) -> None:
    _packed(torch.empty(1, device=device))


def _is_packed(x: Tensor) -> bool:
    """And aligned, so that every transfer is one variant of its kernel too."""
    return x.is_contiguous() and not (x.is_conj() or x.is_neg() or x.data_ptr() % ALIGNMENT)


def _bytes_for(tensor: Tensor) -> Tensor:
    """`new_empty` would first resolve a conjugated tensor, with a kernel."""
    return torch.empty(tensor.nbytes, dtype=torch.uint8, device=tensor.device)


def _packed(tensor: Tensor) -> Tensor:
    _repack(tensor, packed := _bytes_for(tensor), packs=True)
    return packed


def _repack(x: Tensor, packed: Tensor, packs: bool) -> None:
    width, gpu = x.element_size(), x.device.index if x.is_cuda else None
    # A complex number has a sign at the end of each half, and conjugation turns the second.
    signs = (x.is_conj() != x.is_neg()) << width - 1
    if x.is_neg() and x.is_complex():
        signs |= 1 << width // 2 - 1
    elif x.is_neg() and not x.is_floating_point():
        raise ValueError(f"tilewire: call resolve_neg() on a lazily negated tensor of {x.dtype}")
    strides = tuple(width * stride for stride in x.stride())
    layout = Layout(x.data_ptr(), tuple(x.shape), strides, width, signs)
    array = Array(packed.data_ptr(), ct.uint8, (len(packed),), (1,), gpu, False)
    repack(0 if gpu is None else current_stream("torch", gpu, x), layout, array, packs)
