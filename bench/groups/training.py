"""`ring_attention` and `moe` of `tilewire.torch`, forward and backward, beside their compute."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

import tilewire as ct
import tilewire.torch as tt
from bench import partitions, tensors
from bench.case import Case, Contender
from bench.groups.backward import (
    Gradients,
    attention_gradients,
    both_passes,
    check_attention_gradients,
)
from bench.mode import DEVICE, counted, sized
from bench.row import Row
from bench.tensors import noise
from tilewire import ops
from tilewire.ops import _moe_backward as row_ops
from tilewire.ops._grouped_matmul import grouped_outer_products

PES, TOKENS, TARGET = 4, 4096, 0.85
HEADS, HEAD_WIDTH = 16, 128
WIDTH, EXPERT_WIDTH, EXPERTS, CHOICES = 4096, 1536, 64, 8
TIMEOUT_S = 30
ALONE = "the same with no communication"


def ring_attention(causal: bool) -> Row:
    length = sized(TOKENS)
    whole = [noise(1, counted(HEADS), PES * length, HEAD_WIDTH) for _ in range(4)]
    expected = cache(
        lambda: [tensors.attended(*whole[1:], causal), *attention_gradients(causal, *whole)]
    )

    def make_case(world: ct.comm.World) -> Case:
        me = world.my_pe
        grad, q, k, v = (each.chunk(PES, 2)[me].contiguous() for each in whole)
        keys, values = (
            each[:, :, : (me + 1 if causal else PES) * length].clone() for each in whole[2:]
        )
        alone = partial(both_passes, partial(tt.attention, causal=causal), grad, q, keys, values)
        return Case(
            partial(both_passes, partial(tt.ring_attention, causal=causal), grad, q, k, v),
            lambda found: check_attention_gradients(
                found, [x.chunk(PES, 2)[me] for x in expected()]
            ),
            Contender(ALONE, alone, TARGET, scale=1),
        )

    row = partitions.measure(PES, make_case, calls=1, timeout_s=TIMEOUT_S)
    return row.with_rate(
        "TFLOP/s in all", (7 if causal else 14) * whole[0].numel() * PES * length / 1e12
    )


def plain_layer(ids: Tensor, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, choices = torch.nonzero(ids == expert, as_tuple=True)
        gate, up = (x[tokens] @ first).chunk(2, 1)
        results = functional.silu(gate) * up @ second
        total = total.index_add(0, tokens, results * weights[tokens, choices, None])
    return total


def experts_alone(
    rows: Tensor, weights: Tensor, places: Tensor, offsets: Tensor, gate_up: Tensor, down: Tensor
) -> Gradients:
    """What `moe` does between dispatch and combine, both ways. Its results stand for a gradient."""
    projected = ops.grouped_matmul(rows, gate_up, offsets)
    grad = ops.grouped_matmul(row_ops.swiglu(projected, offsets), down, offsets)
    hidden = ops.grouped_matmul(grad, down.mT, offsets)
    of_projected, _ = row_ops.swiglu_backward(projected, weights, places, offsets, out=hidden)
    return (
        grouped_outer_products(rows, of_projected, offsets),
        grouped_outer_products(hidden, grad, offsets),
        ops.grouped_matmul(of_projected, gate_up.mT, offsets, out=grad),
    )


def moe() -> Row:
    tokens, width, inner = sized(TOKENS), sized(WIDTH), sized(EXPERT_WIDTH)
    ids = torch.rand((PES * tokens, EXPERTS), device=DEVICE).topk(CHOICES).indices
    whole = (
        *(noise(PES * tokens, width) for _ in ("gradient", "x")),
        0.5 + torch.rand(ids.shape, device=DEVICE),
        noise(EXPERTS, width, 2 * inner) / width**0.5,
        noise(EXPERTS, inner, width) / inner**0.5,
    )
    room = {"max_rows": int((ids.flatten() // (EXPERTS // PES)).bincount().max())}
    expected = cache(lambda: both_passes(partial(plain_layer, ids), *(x.float() for x in whole)))

    def make_case(world: ct.comm.World) -> Case:
        me = world.my_pe
        mine, (grad, x, weights, *experts) = ids.chunk(PES)[me], (x.chunk(PES)[me] for x in whole)
        partitions.settle(world)
        sent = ops.moe_dispatch(x, mine, weights, EXPERTS // PES, tokens, **room)
        route = whole[2].flatten(), sent.places.flatten(), sent.offsets

        def layer(x: Tensor, *rest: Tensor) -> Tensor:
            return tt.moe(x, mine, *rest, tokens, **room)

        def check(results: Gradients) -> None:
            for found, wanted in zip(results, expected(), strict=True):
                tensors.assert_close(found, wanted.chunk(PES)[me], 0.06)

        return Case(
            partial(both_passes, layer, grad, x, weights, *experts),
            check,
            Contender(ALONE, partial(experts_alone, sent.rows, *route, *experts), TARGET, scale=1),
        )

    row = partitions.measure(PES, make_case, calls=1, timeout_s=TIMEOUT_S)
    return row.with_rate("TFLOP/s in all", 18 * ids.numel() * width * inner / 1e12)


ROWS = {
    partitions.label(name, PES): measure
    for name, measure in {
        **{
            f"ring_attention, forward and backward, {TOKENS} positions a PE{mask}": partial(
                ring_attention, bool(mask)
            )
            for mask in ("", ", causal")
        },
        f"moe, forward and backward, {TOKENS} tokens a PE": moe,
    }.items()
}
