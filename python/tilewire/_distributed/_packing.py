"""Packs and unpacks the tensors of `send` and `recv` on a GPU.

Loading any kernel waits for a receive that is under way, which may wait for the send behind that
load. torch has a kernel for each dtype and layout, and loads it at first use. Here one variant of
one kernel serves them all, and is loaded before the group's first receive.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import tilewire as ct
from tilewire._core import Array
from tilewire.ops._tiles import Shape

ALIGNMENT = 16  # An array that has it is another variant than one that lacks it.
AXES, TILE = 6, 256


class Layout(NamedTuple):
    address: int
    shape: Shape
    strides: Shape  # in bytes, and not negative
    width: int  # of an element, in bytes
    signs: int  # bit i says that the top bit of an element's byte i is stored inverted


@ct.kernel
def packing_kernel(
    memory: ct.IndexedWithInt64,
    packed: ct.IndexedWithInt64,
    starts: tuple[ct.ScalarInt64, ct.ScalarInt64],
    count: ct.ScalarInt64,
    shape: tuple[ct.ScalarInt64, ...],
    strides: tuple[ct.ScalarInt64, ...],
    width: int,
    signs: int,
    packs: bool,
) -> None:
    """Both arrays are bytes. The axes come innermost first."""
    numbers = ct.int64(ct.bid(0)) * TILE + ct.arange(TILE, dtype=ct.int64)
    rest, places = numbers, ct.full((TILE,), starts[0], ct.int64)
    for axis in ct.static_iter(range(AXES)):
        if shape[axis] > 1:
            rest, places = rest // shape[axis], places + rest % shape[axis] * strides[axis]
    exists, targets = numbers < count, starts[1] + numbers * width
    for i in range(width):
        flip = ct.uint8((signs >> i & 1) << 7)
        if packs:
            byte = ct.gather(memory, places + i, mask=exists)
            ct.scatter(packed, targets + i, byte ^ flip, mask=exists)
        else:
            byte = ct.gather(packed, targets + i, mask=exists)
            ct.scatter(memory, places + i, byte ^ flip, mask=exists)


def repack(stream: int, layout: Layout, packed: Array, packs: bool, start: int = 0) -> None:
    """Copies the elements in row-major order to the aligned bytes `packed`, or else from them."""
    address, shape, strides, width, signs = layout
    if (count := math.prod(shape)) == 0:
        return
    if len(shape) > AXES:
        for i in range(shape[0]):
            part = Layout(address + i * strides[0], shape[1:], strides[1:], width, signs)
            repack(stream, part, packed, packs, start + i * (count // shape[0]) * width)
        return
    lead, spare = address % ALIGNMENT, (1,) * (AXES - len(shape))
    reach = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    memory = Array(address - lead, ct.uint8, (lead + reach + width,), (1,), packed._gpu, False)
    axes = (*shape[::-1], *spare), (*strides[::-1], *spare)
    args = memory, packed, (lead, start), count, *axes, width, signs, packs
    ct.launch(stream, (-(-count // TILE),), packing_kernel, args)
