"""Barriers and tile collectives, in the world and in teams."""

import functools

import ml_dtypes
import numpy as np
import pytest
from collective_checks import check_moves, move, random_bits
from pe_checks import PES, assert_same_bits, launch, on_each_pe, right_neighbour

import tilewire as ct
from tilewire.comm import CommError

TEAMS = {"all": (0, 1, 4), "three": (1, 1, 3), "odd": (1, 2, 2), "alone": (2, 1, 1)}
REDUCTIONS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def random_numbers(shape, dtype):
    if dtype is np.bool_ or np.issubdtype(dtype, np.integer):
        return random_bits(shape, dtype)
    values = np.random.default_rng(0).standard_normal(shape)
    values[..., 0] = -0.0
    return values.astype(dtype)


def combined(op, tiles):
    """In order, with 16-bit floats rounded once."""
    is_half = tiles.dtype in (np.float16, ml_dtypes.bfloat16)
    wide = tiles.astype(np.float32) if is_half else tiles
    return functools.reduce(REDUCTIONS[op], wide).astype(tiles.dtype)


@pytest.mark.parametrize(
    ("members", "dtype", "width"),
    [
        ("all", np.float32, 256),
        ("three", np.float16, 4),
        ("three", np.uint8, 1),
        ("three", np.float64, 4096),
        ("odd", np.bool_, 32),
        ("odd", ml_dtypes.float8_e4m3fn, 512),
        ("alone", np.int64, 8),
    ],
)
def test_tiles_move_bit_for_bit(device, members, dtype, width):
    @on_each_pe(device)
    def main(world):
        if (team := world.split(*TEAMS[members])) is not None:
            check_moves(move, team, dtype, width)


@pytest.mark.parametrize(
    ("members", "dtype", "width", "ops"),
    [
        ("all", np.int32, 16, tuple(REDUCTIONS)),
        ("all", np.float32, 4096, ("sum",)),
        ("three", np.float16, 64, ("sum", "prod", "min")),
        ("three", ml_dtypes.bfloat16, 1024, ("sum", "max")),
        ("three", np.bool_, 8, ("and", "or", "xor")),
        ("odd", np.float64, 2, ("sum", "prod")),
        ("odd", np.int8, 1, ("sum", "min")),
        ("odd", np.uint64, 128, ("max", "xor")),
        ("alone", np.float32, 4, ("sum",)),
    ],
)
def test_members_combine_in_order(device, members, dtype, width, ops):
    @ct.kernel
    def kernel(team, x, whole, part):
        block, rows = ct.bid(0), ct.comm.pe_rows(team=team)
        tiles = ct.load(x, (0, block), (rows, width))
        for i, op in ct.static_iter(enumerate(ops)):
            ct.store(whole, (i, block), ct.comm.all_reduce(tiles, op, team=team))
            ct.store(part, (i, block), ct.comm.reduce_scatter(tiles, op, team=team)[None, :])

    @on_each_pe(device)
    def main(world):
        if (team := world.split(*TEAMS[members])) is None:
            return
        rows = 1 << (team.n_pes - 1).bit_length()
        every = random_numbers((team.n_pes, rows, 2 * width), dtype)
        whole = team.zeros((len(ops) * rows, 2 * width), dtype)
        part = team.zeros((len(ops), 2 * width), dtype)
        launch(team, kernel, team, team.array(every[team.my_pe]), whole, part, grid=(2,))
        expected = [combined(op, every) for op in ops]
        assert_same_bits(whole, np.concatenate(expected))
        assert_same_bits(part, np.stack(expected)[:, team.my_pe])


def test_scalars_and_uniform_tiles_are_tiles_too(device):
    @ct.kernel
    def kernel(out):
        me = ct.comm.my_pe()
        ct.store(out, 0, ct.comm.all_gather(me * me))
        ct.store(out, 1, ct.comm.all_to_all(ct.full(ct.comm.pe_rows(), me, ct.int32)))
        ct.store(out, 8, ct.comm.all_reduce(me))
        ct.store(out, 9, ct.comm.broadcast(me + 40, 2))
        ct.store(out, 10, ct.comm.reduce_scatter(ct.arange(PES, dtype=ct.int32)))
        ct.store(out, 11, ct.comm.all_reduce(1))

    @on_each_pe(device)
    def main(world):
        out = world.zeros(12, ct.int32)
        launch(world, kernel, out)
        assert out.numpy().tolist() == [0, 1, 4, 9, 0, 1, 2, 3, 6, 42, 4 * world.my_pe, 4]


def test_calls_match_in_order_for_each_team_and_block(device):
    blocks, turns = (35, 2), 3

    @ct.kernel
    def kernel(row, column, x):
        index = ct.bid(0), ct.bid(1), 0
        tile = ct.load(x, index, (1, 1, 8))
        for turn in range(turns):
            tile = ct.comm.all_reduce(tile + row.my_pe, team=row)
            if (ct.bid(0) + turn) % 2 == 0:
                tile = ct.comm.all_reduce(tile - ct.comm.my_pe(), "min")
            tile = tile + ct.comm.broadcast(tile, turn % 2, team=column)
        ct.store(x, index, tile)

    @on_each_pe(device)
    def main(world):
        every = random_bits((2, 2, *blocks, 8), np.int32)
        x = world.array(every[divmod(world.my_pe, 2)])
        launch(world, kernel, *world.split_2d(2), x, grid=blocks)
        pes = np.arange(PES, dtype=np.int32).reshape(2, 2, 1, 1, 1)
        for turn in range(turns):
            every[:] = every[:, :1] + every[:, 1:] + 1
            even = every[:, :, turn % 2 :: 2]
            even[:] = (even - pes).min((0, 1))
            every += every[turn % 2].copy()
        assert_same_bits(x, every[divmod(world.my_pe, 2)])


def test_a_barrier_releases_and_acquires(device):
    @ct.kernel
    def kernel(x, seen):
        block, total = ct.bid(0), ct.zeros(256, ct.int32)
        for turn in range(6):
            ct.comm.put(x, block, total + turn + ct.comm.my_pe(), right_neighbour())
            ct.comm.barrier()
            total = ct.load(x, block, 256)
            ct.comm.arrive()
            total = total * 2
            ct.comm.await_arrivals()
        ct.store(seen, block, total)

    @on_each_pe(device)
    def main(world):
        seen = world.zeros(3 * 256, ct.int32)
        launch(world, kernel, world.zeros(3 * 256, ct.int32), seen, grid=(3,))
        totals = np.zeros(PES, int)
        for turn in range(6):
            totals = 2 * np.roll(totals + turn + np.arange(PES), 1)
        assert (seen.numpy() == totals[world.my_pe]).all()


def test_a_collective_or_the_blocks_end_completes_an_open_barrier(device):
    @ct.kernel
    def kernel(x, seen, value):
        ct.comm.arrive()
        total = ct.comm.all_reduce(value)
        ct.comm.await_arrivals()
        ct.store(seen, 0, total)
        ct.comm.put(x, 0, value, right_neighbour())
        ct.comm.arrive()

    @on_each_pe(device)
    def main(world):
        x, seen = world.zeros(1, ct.int32), world.zeros(1, ct.int32)
        for value in (3, 5):
            launch(world, kernel, x, seen, value)
            assert (x.numpy().item(), seen.numpy().item()) == (value, PES * value)


@ct.kernel
def misuse_barrier(arrivals):
    for _ in range(arrivals):
        ct.comm.arrive()
    ct.comm.await_arrivals()


@pytest.mark.parametrize("arrivals", [0, 2])
def test_arrivals_and_awaits_must_alternate(device, arrivals):
    with pytest.raises(CommError, match=r"test_collectives.py:\d+.*arrive\(\)"):

        @on_each_pe(device)
        def main(world):
            launch(world, misuse_barrier, arrivals)
            world.synchronize()


@ct.kernel
def chosen_call(choice, root):
    tile = ct.zeros(4, ct.float32)
    if choice == 0:
        ct.comm.all_reduce(tile)
    elif choice == 1:
        ct.comm.all_reduce(tile, "max")
    elif choice == 2:
        ct.comm.all_reduce(tile.astype(ct.int32))
    elif choice == 3:
        ct.comm.all_reduce(tile.reshape((2, 2)))
    elif choice == 4:
        ct.comm.all_gather(tile)
    elif choice == 5:
        ct.comm.barrier()
    else:
        ct.comm.broadcast(tile, root)


@pytest.mark.parametrize(
    ("usual", "odd", "both_sides"),
    [
        ((0, 0, 1), (1, 0, 1), ["sum", "max"]),
        ((0, 0, 1), (2, 0, 1), ["float32", "int32"]),
        ((0, 0, 1), (3, 0, 1), ["[4]", "[2, 2]"]),
        ((0, 0, 1), (4, 0, 1), ["all_reduce", "all_gather"]),
        ((0, 0, 1), (5, 0, 1), ["all_reduce", "barrier"]),
        ((6, 0, 1), (6, 3, 1), ["root=0", "root=3"]),
        ((0, 0, 1), (0, 0, 2), ["equal grids", "PE 1 is"]),
        ((0, 0, 3, 2), (0, 0, 2, 3), ["equal grids", "PE 1 "]),
        ((0, 0, 1, 1, 2), (0, 0, 2), ["equal grids", "PE 1 "]),
    ],
)
def test_pes_that_disagree_all_hear_both_sides(device, usual, odd, both_sides):
    @on_each_pe(device, timeout=1000)
    def main(world):
        choice, root, *grid = odd if world.my_pe == 1 else usual
        with pytest.raises(CommError, match="disagree") as caught:
            launch(world, chosen_call, choice, root, grid=tuple(grid))
            world.synchronize()
        for text in [*both_sides, "test_collectives.py"]:
            assert text in caught.value.message


def test_a_root_out_of_range_is_refused(device):
    with pytest.raises(CommError, match=rf"test_collectives.py:\d+.* {PES} is out of range"):

        @on_each_pe(device)
        def main(world):
            launch(world, chosen_call, 6, PES)
            world.synchronize()
