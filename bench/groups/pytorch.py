"""What a PyTorch job sees: a block with sequence parallelism, and the host's time for a call."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import _symmetric_memory
from torch.nn import functional

import tilewire as ct
import tilewire.torch as tt
from bench import mode, processes, tensors
from bench.case import Case, Contender
from bench.collectives import HIDDEN, MODEL, TOKENS
from bench.groups.backward import Gradients, both_passes
from bench.mode import DEVICE, sized
from bench.row import Comparison, Row
from bench.tensors import noise
from bench.timing import interleaved, seconds_of

# Each group has 4 heads of queries, and one each of keys and values.
GROUPS, HEADS_IN_A_GROUP, HEAD_WIDTH = 8, 6, 16 if mode.REHEARSAL else 128
BLOCK_TARGET = 1 / 1.12
LONGEST_CALL_S = 25e-6

# Takes rows, and a weight as `torch.nn.Linear` holds it.
Linear = Callable[[Tensor, Tensor], Tensor]


def block(column: Linear, row: Linear, x: Tensor, *weights: Tensor) -> Tensor:
    """Llama's, without the rotary embedding and the norms' weights."""
    qkv, out, gate_up, down = weights
    heads = column(functional.rms_norm(x, x.shape[1:]), qkv)
    heads = heads.unflatten(1, (-1, HEADS_IN_A_GROUP, HEAD_WIDTH)).split([4, 1, 1], 2)
    q, k, v = (each.flatten(1, 2).transpose(0, 1)[None] for each in heads)
    if q.dtype == torch.float32:  # With shared heads, torch would hold all the scores.
        k, v = (each.repeat_interleave(4, 1) for each in (k, v))
    seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + row(seen[0].transpose(0, 1).flatten(1), out)
    hidden = column(functional.rms_norm(x, x.shape[1:]), gate_up)
    gate, up = hidden.unflatten(1, (-1, 2, sized(HIDDEN) // processes.COUNT)).unbind(2)
    return x + row((functional.silu(gate) * up).flatten(1), down)


def fused(kind: Any) -> Linear:
    """The layer is only a frame for the weight that it is given."""

    @cache
    def layer(outputs: int, inputs: int) -> torch.nn.Module:
        is_column = kind is tt.ColumnParallelLinear
        whole = (
            (inputs, outputs * processes.COUNT)
            if is_column
            else (inputs * processes.COUNT, outputs)
        )
        return kind(*whole, bias=False, sequence_parallel=True, device="meta")

    return lambda x, weight: torch.func.functional_call(layer(*weight.shape), {"weight": weight}, x)


class Resized(torch.autograd.Function):
    """Stands for a gather or a scatter of rows, and moves nothing. `whole` has all the rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, whole: Tensor) -> Tensor:
        ctx.whole = whole
        return Resized.other(x, whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Resized.other(grad, ctx.whole), None

    @staticmethod
    def other(x: Tensor, whole: Tensor) -> Tensor:
        return (x.chunk(processes.COUNT)[0] if len(x) == len(whole) else whole).detach()


def alone(matmul: Callable[[Tensor, Tensor], Tensor], whole: Tensor) -> tuple[Linear, Linear]:
    return (
        lambda x, weight: matmul(Resized.apply(x, whole), weight.T),
        lambda x, weight: Resized.apply(matmul(x, weight.T), whole),
    )


def _symmetric(name: str, *args: Any) -> Any:
    """In a rehearsal, torch's own reference for that operator."""
    if mode.REHEARSAL:
        function = getattr(_symmetric_memory, f"_{name}_fallback")
    else:
        function = getattr(torch.ops.symm_mem, name)
    return function(*args, distributed.group.WORLD.group_name)


class AsyncColumn(torch.autograd.Function):
    """This and the next are what Inductor makes of torch's styles with async TP."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        gathered, (y,) = _symmetric("fused_all_gather_matmul", x, [weight.T], 0)
        ctx.save_for_backward(gathered, weight)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gathered, weight = ctx.saved_tensors
        return _symmetric("fused_matmul_reduce_scatter", grad, weight, "sum", 0), grad.T @ gathered


class AsyncRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _symmetric("fused_matmul_reduce_scatter", x, weight.T, "sum", 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        gathered, (of_x,) = _symmetric("fused_all_gather_matmul", grad.contiguous(), [weight], 0)
        return of_x, gathered.T @ x


def llama_block() -> Row:
    def make_case(world: ct.comm.World) -> Case:
        width, hidden, group = sized(MODEL), sized(HIDDEN), GROUPS * HEAD_WIDTH
        shapes = (
            (HEADS_IN_A_GROUP * group, width),
            (width, 4 * group),
            (2 * hidden, width),
            (width, hidden),
        )
        whole = [noise(sized(TOKENS), width) for _ in ("gradient", "x")]
        whole += [noise(*shape) / shape[1] ** 0.5 for shape in shapes]

        def my_parts(arrays: Gradients) -> list[Tensor]:
            pairs = zip(arrays, (0, 0, 0, 1, 0, 1), strict=True)
            return [x.chunk(world.n_pes, axis)[world.my_pe].contiguous() for x, axis in pairs]

        @cache
        def expected() -> list[Tensor]:
            plain = partial(block, functional.linear, functional.linear)
            return my_parts(both_passes(plain, *(x.float() for x in whole)))

        def check(results: Gradients) -> None:
            for found, wanted in zip(results, expected(), strict=True):
                tensors.assert_close(found, wanted, 0.1)

        def step(column: Linear, row: Linear) -> Callable[[], Gradients]:
            return partial(both_passes, partial(block, column, row), *mine)

        mine = my_parts(whole)
        return Case(
            step(fused(tt.ColumnParallelLinear), fused(tt.RowParallelLinear)),
            check,
            Contender(
                "the same with no communication",
                step(*alone(tt.matmul, whole[1])),
                BLOCK_TARGET,
                scale=1,
            ),
            Contender("cuBLAS with no communication", step(*alone(torch.mm, whole[1])), scale=1),
            Contender("PyTorch's async TP", step(AsyncColumn.apply, AsyncRow.apply)),
        )

    return processes.measure(make_case, calls=1, in_graph=False)


def all_reduce_time(async_op: bool, calls: int = 200) -> Row:
    """So few calls that the GPU's queue takes them all, and none waits for it."""
    group, calls = distributed.new_group(backend="tilewire"), mode.counted(calls)
    x, square = torch.zeros(1024, device=DEVICE), noise(16, 16)

    def ours() -> None:
        for _ in range(calls):
            distributed.all_reduce(x, group=group, async_op=async_op)

    def products() -> None:
        for _ in range(calls):
            torch.mm(square, square)

    def measure(contender: Callable[[], None]) -> float:
        distributed.barrier(group)
        return max(processes.gathered(seconds_of(contender) / calls))

    mine, theirs = interleaved(measure, [ours, products], rounds=7)
    distributed.barrier(group)
    distributed.all_reduce(x.fill_(1), group=group)
    tensors.assert_close(x, torch.full_like(x, processes.COUNT), 0)
    distributed.destroy_process_group(group)
    limit = [] if async_op else [Comparison("the limit", LONGEST_CALL_S, 1.0)]
    return Row(mine.median, [*limit, Comparison("torch.mm", theirs.median)], mine.note())


ROWS = {
    processes.label(name): measure
    for name, measure in {
        f"a Llama-8B block, forward and backward, {TOKENS} tokens": llama_block,
        "host time of dist.all_reduce": partial(all_reduce_time, False),
        "host time of dist.all_reduce with async_op": partial(all_reduce_time, True),
    }.items()
}
