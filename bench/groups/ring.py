"""`ops.ring_attention`, beside the same attention on keys and values that are already there."""

from functools import partial

import torch

import tilewire as ct
from bench import partitions, tensors
from bench.case import Case, Contender, close_to
from bench.mode import counted, sized
from bench.row import Row
from tilewire import ops

HEADS, WIDTH = 16, 128


def ring_attention(pes: int, positions: int, causal: bool) -> Row:
    length = sized(positions)
    whole = [tensors.noise(1, counted(HEADS), pes * length, WIDTH) for _ in "qkv"]

    def make_case(world: ct.comm.World) -> Case:
        q, k, v = (each.chunk(pes, 2)[world.my_pe].contiguous() for each in whole)
        seen = (world.my_pe + 1 if causal else pes) * length
        keys, values = (each[:, :, :seen].clone() for each in whole[1:])
        alone = partial(ops.attention, q, keys, values, causal, out=torch.empty_like(q))
        return Case(
            partial(ops.ring_attention, q, k, v, causal, out=torch.empty_like(q)),
            close_to(partial(tensors.attended, q, keys, values, causal)),
            Contender("ops.attention with no communication", alone, 1 / 1.1),
        )

    row = partitions.measure(pes, make_case, calls=3 if positions <= 2048 else 1, timeout_s=30)
    work = (2 if causal else 4) * whole[0].numel() * pes * length
    return row.with_rate("TFLOP/s in all", work / 1e12)


ROWS = {
    partitions.label(f"ring_attention, {positions} positions a PE{mask}", pes): partial(
        ring_attention, pes, positions, bool(mask)
    )
    for positions in (2048, 16384)
    for pes in (4, 8)
    for mask in ("", ", causal")
}
