"""Kernels that read and write the memory of other PEs."""

import ml_dtypes
import numpy as np
import pytest
from pe_checks import PES, assert_same_bits, launch, on_each_pe, right_neighbour

import tilewire as ct
from tilewire.comm import CommError


def matrix_of(pe):
    return np.arange(7 * 11, dtype=np.int32).reshape(7, 11) + 1000 * (pe % PES)


def test_put_adds_and_then_signals(device):
    @ct.kernel
    def kernel(total, arrived, copy):
        contribution = ct.full(4, ct.nvshmem_my_pe() + 1, ct.float32)
        for pe in range(ct.nvshmem_n_pes()):
            ct.comm.put(total, 1, contribution, pe, op="add", signal=(arrived, 0))
        ct.comm.wait(arrived, 0, ct.comm.n_pes())
        ct.store(copy, 0, ct.load(total, 0, 8))

    @on_each_pe(device)
    def main(world):
        total, copy = world.zeros(6, ct.float32), world.zeros(6, ct.float32)
        launch(world, kernel, total, world.zeros(1, ct.uint64), copy)
        assert copy.numpy().tolist() == [0, 0, 0, 0, 10, 10]


def test_get_takes_the_options_of_load(device):
    @ct.kernel
    def kernel(x, y):
        padded = ct.comm.get(x, 0, 4, right_neighbour(), padding_mode=ct.PaddingMode.ZERO)
        ct.store(y, 0, padded + ct.nvshmemx_getmem_block(x, 0, (), right_neighbour()))

    @on_each_pe(device)
    def main(world):
        x, y = world.array(np.int32([10, 20, 30]) + world.my_pe), world.zeros(4, ct.int32)
        launch(world, kernel, x, y)
        right = (world.my_pe + 1) % PES
        assert y.numpy().tolist() == [20 + 2 * right, 30 + 2 * right, 40 + 2 * right, 10 + right]


def test_tiles_are_clipped_and_transposed_on_their_way(device):
    @ct.kernel
    def kernel(x, sent, fetched, relayed):
        i, j, right = ct.bid(0), ct.bid(1), right_neighbour()
        ct.nvshmemx_putmem_block(sent, ct.load(x, (i, j), (4, 8)), (i, j), right)
        ct.store(fetched, (j, i), ct.comm.get(x, (j, i), (8, 4), right, order="F"))
        far = ct.comm.peer(relayed, (right + 1) % PES)
        ct.comm.copy(far, (i, j), ct.comm.peer(x, right), (i, j), (4, 8))

    @on_each_pe(device)
    def main(world):
        me = world.my_pe
        sent, fetched = world.zeros((7, 24), ct.int32), world.zeros((11, 7), ct.int32)
        x, relayed = world.array(matrix_of(me)), world.zeros((7, 11), ct.int32)
        launch(world, kernel, x, sent[:, 1:23:2], fetched, relayed, grid=(2, 2))
        world.barrier()
        expected = np.zeros((7, 24), np.int32)
        expected[:, 1:23:2] = matrix_of(me - 1)
        assert_same_bits(sent, expected)
        assert_same_bits(fetched, matrix_of(me + 1).T)
        assert_same_bits(relayed, matrix_of(me - 1))


@pytest.mark.parametrize(
    ("shape", "tile", "view", "dtype"),
    [
        ((40, 1024), (32, 1024), np.s_[:], np.float32),  # whole rows, past a staging slot's size
        ((3, 5, 24), (2, 4, 16), np.s_[:, 1:], np.float16),
        *(
            pytest.param(*case, marks=pytest.mark.broad)
            for case in [
                ((70000,), (65536,), np.s_[3:], np.float16),
                ((300, 200), (256, 128), "transposed", np.float64),
                ((6, 4, 8), (4, 4, 8), np.s_[:], np.float32),
                ((9, 40), (1, 64), np.s_[::2, ::3], np.float32),
                ((5, 1), (4, 1), np.s_[:], np.float16),
            ]
        ),
    ],
)
def test_tiles_of_any_size_and_order_reach_a_peer(device, shape, tile, view, dtype):
    @ct.kernel
    def kernel(x, sent, fetched):
        at, right = (ct.bid(0), ct.bid(1), ct.bid(2))[: len(tile)], right_neighbour()
        ct.comm.put(sent, at, ct.load(x, at, tile), right)
        ct.store(fetched, at, ct.comm.get(x, at, tile, right, padding_mode=ct.PaddingMode.NEG_INF))

    def viewed(array):
        return array.T if view == "transposed" else array[view]

    def values_of(pe):
        return np.random.default_rng(pe % PES).standard_normal(shape).astype(dtype)

    @on_each_pe(device)
    def main(world):
        extents = viewed(values_of(0)).shape
        grid = tuple(map(ct.cdiv, extents, tile))
        x, sent = world.array(values_of(world.my_pe)), world.zeros(shape, dtype)
        fetched = world.zeros(tuple(np.multiply(grid, tile).tolist()), dtype)
        launch(world, kernel, viewed(x), viewed(sent), fetched, grid=grid)
        world.barrier()
        put, got = np.zeros(shape, dtype), np.full(fetched.shape, -np.inf, dtype)
        viewed(put)[...] = viewed(values_of(world.my_pe - 1))
        got[tuple(map(slice, extents))] = viewed(values_of(world.my_pe + 1))
        assert_same_bits(sent, put)
        assert_same_bits(fetched, got)


@pytest.mark.parametrize("dtype", [np.int8, pytest.param(np.float64, marks=pytest.mark.broad)])
def test_rows_are_gathered_from_a_peer_and_scattered_to_one(device, dtype):
    @ct.kernel
    def kernel(x, y):
        rows, columns = ct.arange(8, dtype=ct.int32)[:, None], ct.arange(64, dtype=ct.int32)
        tile = ct.gather(ct.comm.peer(x, right_neighbour()), (7 - rows, columns))
        ct.scatter(ct.comm.peer(y, right_neighbour()), (3 * rows % 8, columns), tile)

    @on_each_pe(device)
    def main(world):
        mine = np.random.default_rng(world.my_pe).integers(-99, 99, (8, 64)).astype(dtype)
        x, y = world.array(mine), world.zeros((8, 64), dtype)
        launch(world, kernel, x, y)
        world.barrier()
        assert_same_bits(y, mine[::-1][3 * np.arange(8) % 8])


def test_a_peers_copy_is_an_array(device):
    @ct.kernel
    def kernel(x, scattered, gathered):
        lanes = ct.arange(8, dtype=ct.int32)
        theirs = ct.comm.peer(x, right_neighbour()).slice(0, 2, 5)
        ct.store(gathered, 0, ct.gather(theirs, (1, 2 * lanes), padding_value=-1))
        ct.scatter(
            ct.comm.peer(scattered, right_neighbour()), 9 - 2 * lanes, lanes + theirs.shape[0]
        )

    @on_each_pe(device)
    def main(world):
        scattered, gathered = world.zeros(8, ct.int32), world.zeros(8, ct.int32)
        launch(world, kernel, world.array(matrix_of(world.my_pe)), scattered, gathered)
        world.barrier()
        assert gathered.numpy().tolist() == [*matrix_of(world.my_pe + 1)[3, ::2], -1, -1]
        assert scattered.numpy().tolist() == [0, 7, 0, 6, 0, 5, 0, 4]


def test_a_block_reads_back_what_it_has_put(device):
    @ct.kernel
    def kernel(x, seen):
        for turn in range(1, 5):
            ct.comm.put(x, 0, ct.full(256, turn, ct.int32), right_neighbour())
            ct.comm.flush()
            ct.comm.quiet()
            ct.store(seen, turn - 1, ct.sum(ct.comm.get(x, 0, 256, right_neighbour())))

    @on_each_pe(device)
    def main(world):
        seen = world.zeros(4, ct.int32)
        launch(world, kernel, world.zeros(256, ct.int32), seen)
        assert seen.numpy().tolist() == [256, 512, 768, 1024]


def test_atomics_of_all_pes_meet_in_one_copy(device):
    @ct.kernel
    def kernel(words, tickets):
        me, first = ct.comm.my_pe(), ct.comm.peer(words, 0)
        ticket = ct.atomic_add(first, 0, 1)
        ct.atomic_add(ct.comm.peer(tickets, PES - 1), ticket, 1)
        ct.atomic_min(first, 1, -me)
        ct.atomic_max(first, 2, me)
        ct.atomic_or(first, 3, 1 << me)
        ct.atomic_and(first, 4, ~(1 << me))
        ct.atomic_xor(first, 5, 16 << me)
        ct.atomic_add(first, 7, (ct.atomic_cas(first, 6, 0, 9) == 0).astype(ct.int32))
        ct.atomic_add(first, 9, ct.atomic_xchg(first, 8, 5))

    @on_each_pe(device)
    def main(world):
        words = world.array(np.int32([0, 0, -9, 0, 255, 0, 0, 0, 0, 0]))
        tickets = world.zeros(3 * PES, ct.int32)
        launch(world, kernel, words, tickets, grid=(3,))
        world.barrier()
        if world.my_pe == 0:
            assert words.numpy().tolist() == [12, -3, 3, 15, 240, 240, 9, 1, 5, 55]
        assert (tickets.numpy() == (world.my_pe == PES - 1)).all()


def test_floats_of_every_width_add_into_a_peer(device):
    dtypes = np.float16, ml_dtypes.bfloat16, np.float32, np.float64

    @ct.kernel
    def kernel(half, brain, single, double):
        for total in ct.static_iter((half, brain, single, double)):
            part = (ct.arange(8, dtype=ct.float32) / 2 + ct.comm.my_pe()).astype(total.dtype)
            ct.comm.put(total, 0, part, 1, op="add")

    @on_each_pe(device)
    def main(world):
        totals = [world.zeros(7, dtype) for dtype in dtypes]
        launch(world, kernel, *totals, grid=(2,))
        world.barrier()
        for total, dtype in zip(totals, dtypes):
            assert_same_bits(total, ((4 * np.arange(7) + 12) * (world.my_pe == 1)).astype(dtype))


def test_multicast_writes_to_all_and_reads_their_sum(device):
    @ct.kernel
    def kernel(team, x, rows, arrived, total):
        mine = ct.load(x, (0, 0), (1, 8))
        ct.store(ct.comm.multicast(rows, team=team), (team.my_pe, 0), mine)
        ct.comm.signal(ct.comm.multicast(arrived, team=team), 0)
        ct.comm.wait(arrived, 0, team.n_pes)
        summed = ct.load(ct.comm.multicast(x, team=team), (0, 0), (1, 8))
        ct.store(total, (0, 0), summed + ct.load(rows, (team.n_pes - 1, 0), (1, 8)))

    @on_each_pe(device)
    def main(world):
        for team, members in [(world, range(PES)), (world.split(1, 1, 3), range(1, PES))]:
            if team is None:
                continue
            every = np.float32([np.arange(8) * (pe + 1) for pe in members])
            x, rows = team.array(every[team.my_pe][None]), team.zeros(every.shape, ct.float32)
            total = team.zeros((1, 8), ct.float32)
            launch(team, kernel, team, x, rows, team.zeros(1, ct.int32), total)
            team.barrier()
            assert_same_bits(rows, every)
            assert_same_bits(total, every.sum(0, keepdims=True) + every[-1])


@ct.kernel
def put_to(team, x, pe):
    ct.comm.put(x, 0, 10 * ct.comm.my_pe(team=team) + ct.comm.my_pe(), pe, team=team)


def test_pes_count_within_their_team(device):
    @on_each_pe(device)
    def main(world):
        x = world.zeros(1, ct.int32)
        _, column = world.split_2d(2)
        launch(world, put_to, column, x, 1 - column.my_pe)
        world.barrier()
        assert x.numpy().item() == [12, 13, 0, 1][world.my_pe]


@pytest.mark.parametrize("pe", [-1, 2])
def test_a_pe_outside_the_team_is_refused(device, pe):
    with pytest.raises(CommError, match=rf"test_access.py:\d+.* {pe} is out of range"):

        @on_each_pe(device)
        def main(world):
            x = world.zeros(1, ct.int32)
            launch(world, put_to, world.split_2d(2)[0], x, pe)
            world.synchronize()


def test_a_pe_outside_an_allocation_has_no_copy(device):
    with pytest.raises(CommError, match="has no copy of"):

        @on_each_pe(device)
        def main(world):
            row, column = world.split_2d(2)
            launch(world, put_to, column, row.zeros(1, ct.int32), 1 - column.my_pe)
            world.synchronize()
