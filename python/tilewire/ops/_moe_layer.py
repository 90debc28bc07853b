"""`moe`: a whole layer of experts."""

from __future__ import annotations

import math
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._language.teams import WORLD
from tilewire.ops import _block_scales, _gates, _joint_tilings, _moe, _products, _tilings
from tilewire.ops import _moe_layer_kernels as kernels
from tilewire.ops._call import FLOAT8S
from tilewire.ops._grouped_matmul import typical_group
from tilewire.ops._joint_call import JointCall
from tilewire.ops._moe import Routing
from tilewire.ops._moe_layer_kernels import STAGES, Plan
from tilewire.ops._products import GemmConfig
from tilewire.ops._tiles import sum_dtype
from tilewire.ops._tilings import SCALE_BLOCK

# None or one of (the block scales of a matrix of weights, the columns that share one).
WeightScales = tuple[tuple[Array, int], ...]


def moe(
    x: Any,
    expert_ids: Any,
    expert_weights: Any,
    gate_up: Any,
    down: Any,
    max_tokens: int,
    *,
    max_rows: int | None = None,
    dispatch_dtype: object = None,
    gate_up_scales: Any = None,
    down_scales: Any = None,
    team: Any = WORLD,
    out: Any = None,
) -> Any:
    """A layer of SwiGLU experts: each token's weighted sum over the experts that it chose.

    `x` is (tokens, H), and the ids and weights (tokens, k); an id of -1 chooses nothing. PE p holds
    the experts from p * E on: `gate_up` is (E, H, 2 * I) with the gate first, and `down` (E, I, H).
    If those are 8-bit floats they have block scales, as in `grouped_matmul`, and the rows of both
    products are quantised in blocks of 1 x 128. The other arguments are those of `moe_dispatch`.
    """
    call = JointCall("moe", team)
    tokens, ids, weights = _moe.describe_tokens(call, x, expert_ids, expert_weights)
    first = call.input("gate_up", gate_up, [tokens.dtype, *FLOAT8S], 3)
    second = call.input("down", down, [first.dtype], 3)
    (experts, inner, _), width = second.shape, tokens.shape[1]
    call.expect_shape("down", second, (experts, inner, width))
    call.expect_shape("gate_up", first, (experts, width, 2 * inner))
    first_scales = _describe_scales(call, "gate_up_scales", gate_up_scales, first, is_gated=True)
    second_scales = _describe_scales(call, "down_scales", down_scales, second, is_gated=False)
    out, result = call.output(out, tokens.shape, tokens.dtype, may_be="x")
    wire = _moe.wire_dtype(call, dispatch_dtype, tokens)
    if first_scales and wire not in FLOAT8S:
        wire = first.dtype
    routing = _moe.new_routing(call, tokens, ids, experts, max_tokens, max_rows)
    max_tokens = routing.max_tokens
    groups = max(min(call.workers // call.n_pes, max_tokens), 1) if call.on_gpu else 1
    call.must_agree(
        max_tokens, width, tokens.dtype, ids.shape[1], experts, wire, bool(first_scales), groups
    )

    def config_for(rows: int, n: int, k: int) -> GemmConfig:
        shape = typical_group(experts, rows, n, k)
        return _products.choose_config(
            call, first.dtype, "exact", shape, block_scaled=bool(first_scales)
        )

    choices = max(max_tokens * ids.shape[1], 1)
    expected = max(min(choices, routing.capacity), 1)
    configs = config_for(expected, 2 * inner, width), config_for(expected, width, inner)
    # One table of tiles serves both products.
    tm = min(config[0] for config in configs)
    first_config, second_config = ((tm, *config[1:]) for config in configs)
    tile_rows = expected // tm + min(experts, expected)

    _moe.publish(call, routing, ids, weights)
    plan = _plan(call, routing, groups, tm, tokens.dtype)
    mine = _quantised(call, tokens, wire, in_blocks=bool(first_scales))
    hidden = call.temporary((routing.capacity, inner), tokens.dtype)
    _dispatch_and_multiply(call, plan, mine, first, first_scales, hidden, tile_rows, first_config)
    factor, *row_scales = _quantised(call, hidden, second.dtype, True, (plan.totals,))
    scales = tuple((*row_scales, *each) for each in second_scales)
    # The members may differ in `max_rows` and in I, but must have the same jobs.
    sizes = tile_rows, config_for(choices, width, width)[0], second_config
    _multiply_and_combine(call, plan, factor, second, scales, result, *sizes)
    return call.result(out)


def _describe_scales(
    call: JointCall, name: str, value: Any, weights: Array, is_gated: bool
) -> WeightScales:
    if (weights.dtype in FLOAT8S) != (value is not None):
        call.refuse(f"{name} is for weights of 8-bit floats, which cannot do without it")
    if value is None:
        return ()
    scales, (experts, k, n) = call.input(name, value, [ct.float32], 3), weights.shape
    sharing = _block_scales.columns_sharing(weights, scales.shape)
    call.expect_shape(name, scales, (experts, -(-k // SCALE_BLOCK), -(-n // sharing)))
    if is_gated and n // 2 % sharing:
        call.refuse(
            f"a block of {name} must not span the gate and the other half, as I is {n // 2}"
        )
    return ((_gates.in_halves(scales) if is_gated else scales, sharing),)


def _plan(call: JointCall, routing: Routing, groups: int, tm: int, dtype: ct.DType) -> Plan:
    route, capacity = routing.route, routing.capacity
    (pes, most, choices), (experts,) = route.experts.shape, route.starts.shape
    shapes = [
        (pes * groups, experts),
        (capacity // tm + experts, 4),
        (2,),
        (capacity,),
        (pes * groups * STAGES * -(-most // groups),),
        (pes, groups, STAGES),
        (pes, most),
        (pes, most, choices),
    ]
    tables = call.scratches(
        [(shape, ct.int32) for shape in shapes] + [(shapes[-1], sum_dtype(dtype))]
    )
    tile = choices, _tilings.power_of_two(experts)
    call.launch(
        (groups, pes), kernels.plan_kernel, route, plan := Plan(*tables), call.my_pe, tm, tile
    )
    return plan


def _quantised(
    call: JointCall, x: Array, dtype: ct.DType, in_blocks: bool, totals: tuple[Array, ...] = ()
) -> tuple[Array, ...]:
    """`x` alone, or else in 8 bits and with its scales, whose rows are whole vectors for TMA."""
    if dtype not in FLOAT8S:
        return (x,)
    rows, width = x.shape
    blocks = -(-width // SCALE_BLOCK) if in_blocks else 1
    out = call.temporary(x.shape, dtype)
    scales = call.temporary((rows, -(-blocks // 4) * 4), ct.float32)
    if in_blocks:
        grid = scales.shape[1], min(-(-rows // kernels.QUANTISED_ROWS), call.workers)
        call.launch(grid, kernels.quantise_blocks_kernel, x, out, scales, totals)
    else:
        piece = _joint_tilings.moe_tile(rows, width)[1]
        call.launch((rows,), kernels.quantise_tokens_kernel, x, out, scales, piece)
    return out, scales


def _dispatch_and_multiply(
    call: JointCall,
    plan: Plan,
    mine: tuple[Array, ...],
    gate_up: Array,
    scales: WeightScales,
    hidden: Array,
    tile_rows: int,
    config: Any,
) -> None:
    pes, most = plan.holds.shape
    inbox = tuple(call.buffers(*(((pes * most, each.shape[1]), each.dtype) for each in mine)))
    gating, _ = _gates.describe(call, gate_up, True)
    arrays = mine, inbox, call.counters(STAGES), _gates.in_halves(gate_up), scales, hidden, plan
    blocks = tile_rows * -(-gate_up.shape[2] // config[1])
    is_ragged = gate_up.shape[1] % config[2] != 0
    call.launch((blocks,), kernels.first_product_kernel, *arrays, config, gating, is_ragged)


def _multiply_and_combine(
    call: JointCall,
    plan: Plan,
    hidden: Array,
    down: Array,
    scales: Any,
    out: Array,
    tile_rows: int,
    agreed_height: int,
    config: Any,
) -> None:
    (pes, most), width = plan.holds.shape, out.shape[1]
    (tile, _), (_, job_size) = (
        _joint_tilings.combined_tile(most, width, out.dtype, pes, height if call.on_gpu else None)
        for height in (min(config[0], agreed_height), agreed_height)
    )
    panels, jobs = -(-width // tile[1]), -(-most // job_size)
    config = config[0], min(config[1], tile[1]), *config[2:]
    blocks = tile_rows * (tile[1] // config[1])
    rows = call.temporary((hidden.shape[0], width), out.dtype)
    (inbox,) = call.buffers(((pes, most, width), out.dtype))
    arrays = hidden, down, scales, rows, inbox, out, call.counters(panels * (1 + jobs)), plan
    grid = (panels * blocks + (panels + 2) * pes * jobs,)
    call.launch(
        grid,
        kernels.second_product_kernel,
        *arrays,
        blocks,
        job_size,
        tile,
        math.gcd(width, 16),
        config,
    )
