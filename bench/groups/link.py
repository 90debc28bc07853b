"""The fused operations under an emulated NVLink, beside the longer of their compute and transfer.

The transfer alone is not timed: it is the least bytes that a PE must send, at the link's speed.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import cache, partial

import torch

import tilewire as ct
from bench import partitions, tensors
from bench.case import Case, Contender, close_to
from bench.mode import REHEARSAL, counted, sized
from bench.row import Comparison, Row
from bench.tensors import empty, noise, product
from tilewire import ops

TOKENS, MODEL, HEADS, WIDTH = 8192, 8192, 32, 128
TARGET = 0.85
# The operations that a PE does in the time in which the link takes a byte.
GEMM_PER_BYTE, ATTENTION_PER_BYTE = 2000, 1700

Action = Callable[[], torch.Tensor]


@dataclasses.dataclass
class Forms:
    """One PE's work."""

    fused: Action
    unfused: Action
    compute: Action
    expected: Action
    sent_bytes: int


MakeForms = Callable[[int], Forms]


def size_for(ratio: float, pes: int, per_byte: int, unit: int) -> int:
    """The extent at which the transfer takes about `ratio` times as long as the compute."""
    return sized(max(round((pes - 1) / pes * per_byte / ratio / unit), 1) * unit)


def all_gather_matmul(pes: int, ratio: float) -> MakeForms:
    m, n, k = sized(TOKENS), size_for(ratio, pes, GEMM_PER_BYTE, 256), sized(MODEL)
    a, weights = noise(m, k), noise(pes, k, n)

    def make(me: int) -> Forms:
        shard, b, whole, c = a.chunk(pes)[me], weights[me], empty(m, k), empty(m, n)
        return Forms(
            partial(ops.all_gather_matmul, shard, b, out=empty(m, n)),
            lambda: ops.matmul(ops.all_gather(shard, out=whole), b, out=c),
            partial(ops.matmul, a.clone(), b, out=empty(m, n)),
            partial(product, a, b),
            (pes - 1) * shard.nbytes,
        )

    return make


def matmul_and_reduce(pes: int, ratio: float, scatters: bool) -> MakeForms:
    trips = 1 if scatters else 2
    m, n, k = sized(TOKENS), sized(MODEL), size_for(ratio / trips, pes, GEMM_PER_BYTE, 128)
    a, b = noise(pes, m, k), noise(pes, k, n)
    total = cache(lambda: sum(map(product, a, b)))
    fused = ops.matmul_reduce_scatter if scatters else ops.matmul_all_reduce
    reduce, rows = (ops.reduce_scatter, m // pes) if scatters else (ops.all_reduce, m)

    def make(me: int) -> Forms:
        compute, out = partial(ops.matmul, a[me], b[me], out=empty(m, n)), empty(rows, n)
        return Forms(
            partial(fused, a[me], b[me], out=empty(rows, n)),
            lambda: reduce(compute(), out=out),
            compute,
            lambda: total().chunk(pes)[me] if scatters else total(),
            trips * (pes - 1) * m // pes * n * out.itemsize,
        )

    return make


def ring_attention(pes: int, ratio: float) -> MakeForms:
    length = size_for(ratio, pes, ATTENTION_PER_BYTE, 128)
    # Positions first, so that the unfused form can gather along that axis.
    whole = [noise(pes * length, 1, counted(HEADS), WIDTH) for _ in "qkv"]

    def by_head(x: torch.Tensor) -> torch.Tensor:
        return x.permute(1, 2, 0, 3)

    def make(me: int) -> Forms:
        q, k, v = (each.chunk(pes)[me] for each in whole)
        keys, values = (each.clone() for each in whole[1:])
        compute = partial(ops.attention, *map(by_head, (q, keys, values)))
        out = torch.empty_like(by_head(q))

        def unfused() -> torch.Tensor:
            ops.all_gather(k, out=keys)
            ops.all_gather(v, out=values)
            return compute(out=out)

        return Forms(
            partial(ops.ring_attention, *map(by_head, (q, k, v)), out=torch.empty_like(out)),
            unfused,
            partial(compute, out=torch.empty_like(out)),
            partial(tensors.attended, *map(by_head, (q, *whole[1:])), False),
            (pes - 1) * (k.nbytes + v.nbytes),
        )

    return make


def measure(prepare: Callable[[int, float], MakeForms], pes: int, ratio: float) -> Row:
    make, transfer_seconds = prepare(pes, ratio), [0.0]

    def make_case(world: ct.comm.World) -> Case:
        forms = make(world.my_pe)

        def over_link(action: Action) -> torch.Tensor:
            with contextlib.nullcontext() if REHEARSAL else world.emulate_link() as link:
                if link is not None:
                    transfer_seconds[0] = link.latency + forms.sent_bytes / link.bandwidth
                return action()

        return Case(
            partial(over_link, forms.fused),
            close_to(forms.expected),
            Contender("the compute alone", forms.compute, scale=1),
            Contender("the unfused pair", partial(over_link, forms.unfused)),
        )

    row = partitions.measure(pes, make_case, calls=2)
    compute, (transfer,) = row.comparisons[0].seconds, transfer_seconds
    longer = Comparison("the longer of compute and transfer", max(compute, transfer), TARGET)
    row.comparisons.insert(0, longer)
    row.notes["transfer over compute"] = round(transfer / compute, 2)
    return row


ROWS = {
    partitions.label(f"{name}, emulated link, transfer about {ratio} of compute", pes): partial(
        measure, prepare, pes, ratio
    )
    for pes in (4, 8)
    for name, prepare in [
        ("all_gather_matmul", all_gather_matmul),
        ("matmul_reduce_scatter", partial(matmul_and_reduce, scatters=True)),
        ("matmul_all_reduce", partial(matmul_and_reduce, scatters=False)),
        ("ring_attention", ring_attention),
    ]
    for ratio in (0.3, 0.7, 1.5)
}
