"""NVSHMEM's teams, barriers and collectives on arrays."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pe_checks import PES, checked_on_each_pe, launch, right_neighbour, values_of

import tilewire as ct
from tilewire import nvshmem
from tilewire.nvshmem import Teams


@ct.kernel
def relay(inbox, mine):
    if ct.bid(0) == nvshmem.my_pe():
        nvshmem.put_block(inbox, mine, right_neighbour())
        nvshmem.barrier_all_block()
        nvshmem.get_block(mine, inbox, nvshmem.my_pe())
        nvshmem.sync_all()


def test_any_one_block_of_any_grid_may_come_to_a_barrier(device):
    @checked_on_each_pe(device)
    def main(world):
        inbox, mine = world.empty(9, ct.int32), world.array(values_of(world.my_pe, 9))
        for _ in range(3):
            launch(world, relay, inbox, mine, grid=(world.my_pe + 1,))
        assert_array_equal(mine.numpy(), values_of((world.my_pe - 3) % PES, 9))


@ct.kernel
def moves(team, src, broadcast, gathered, exchanged, from_tile, ranks):
    status = nvshmem.broadcast_block(team, broadcast, src, 1)
    status |= nvshmem.fcollect_block(team, gathered, src)
    status |= nvshmem.alltoall_block(team, exchanged, src)
    status |= nvshmem.alltoall_block(team, from_tile, ct.load(src, 0, 16))
    ct.store(ranks, 0, nvshmem.team_my_pe(team) + status)
    ct.store(ranks, 1, nvshmem.team_n_pes(team))
    ct.store(ranks, 2, nvshmem.team_translate_pe(team, 1, Teams.TEAM_WORLD))
    ct.store(ranks, 3, nvshmem.team_translate_pe(Teams.TEAM_WORLD, 1, team))


@pytest.mark.parametrize("kind", ["handle", "column"])
def test_collectives_that_move_data(device, kind):
    @checked_on_each_pe(device)
    def main(world):
        team = Teams.TEAM_SHARED if kind == "handle" else world.split_2d(2)[1]
        pes = list(range(PES) if kind == "handle" else range(world.my_pe % 2, PES, 2))
        me, size, sources = pes.index(world.my_pe), len(pes), [values_of(pe, 20) for pe in pes]
        results = [world.zeros(length, ct.int32) for length in (20, 20 * size, 20, 16, 4)]
        launch(world, moves, team, world.array(sources[me]), *results)
        expected = [
            sources[1],
            np.concatenate(sources),
            np.concatenate([np.split(each, size)[me] for each in sources]),
            np.concatenate([np.split(each[:16], size)[me] for each in sources]),
            [me, size, pes[1], pes.index(1) if 1 in pes else -1],
        ]
        for result, values in zip(results, expected, strict=True):
            assert_array_equal(result.numpy(), values)


@pytest.mark.parametrize(
    ("name", "combine", "dtype"),
    [
        ("sum", np.add, np.float16),
        ("xor", np.bitwise_xor, np.uint8),
        *(
            pytest.param(name, combine, np.int32, marks=pytest.mark.broad)
            for name, combine in [
                ("prod", np.multiply),
                ("min", np.minimum),
                ("max", np.maximum),
                ("and", np.bitwise_and),
                ("or", np.bitwise_or),
            ]
        ),
    ],
)
def test_reductions_of_any_length_also_in_place(device, name, combine, dtype):
    reduce = getattr(nvshmem, f"{name}_reduce_block")
    reducescatter = getattr(nvshmem, f"{name}_reducescatter_block")

    @ct.kernel
    def kernel(x, part):
        reducescatter(Teams.TEAM_WORLD, part, x)
        reduce(Teams.TEAM_WORLD, x, x)

    @checked_on_each_pe(device, 3)
    def main(world):
        for share in 1, 2101:
            sources = [values_of(pe, 3 * share, dtype) for pe in range(3)]
            x, part = world.array(sources[world.my_pe]), world.empty(share, dtype)
            launch(world, kernel, x, part)
            total = functools.reduce(combine, sources)
            assert_array_equal(x.numpy(), total)
            assert_array_equal(part.numpy(), np.split(total, 3)[world.my_pe])


@ct.kernel
def place_in(team, out):
    ct.store(out, 0, nvshmem.team_my_pe(team))
    ct.store(out, 1, nvshmem.team_n_pes(team))


def test_a_handle_is_looked_up_at_each_launch():
    def main(world):
        out = world.zeros(2, ct.int32)
        for team, expected in [(0, [world.my_pe, 2]), (-1, [-1, -1])]:
            launch(world, place_in, team, out)
            assert out.numpy().tolist() == expected
        with pytest.raises(ct.comm.CommError, match="No team has the handle 5"):
            launch(world, place_in, 5, out)
        with pytest.raises(ct.TileUnsupportedFeatureError, match="only a launch from Python"):
            ct.export(place_in, (0, out), "unwritten.tw", archs=())

    ct.comm.run(main, 2, "cpu")


@ct.kernel
def differs(x, in_count: ct.Constant[bool]):
    if nvshmem.my_pe() == 0:
        nvshmem.sum_reduce(Teams.TEAM_WORLD, x, x)
    elif in_count:
        nvshmem.sum_reduce(Teams.TEAM_WORLD, x, x.slice(0, 0, 3))
    else:
        nvshmem.max_reduce(Teams.TEAM_WORLD, x, x)


@pytest.mark.parametrize("in_count", [False, True])
def test_pes_that_differ_in_a_collective_fail(device, in_count):
    def main(world):
        launch(world, differs, world.zeros(4, ct.int32), in_count)
        world.synchronize()

    with pytest.raises(RuntimeError, match="the PEs differ in this collective"):
        ct.comm.run(main, 2, device.comm)


@ct.kernel
def reads_too_early(x):
    nvshmem.barrier_all()
    if nvshmem.my_pe() == 0:
        nvshmem.put(x, ct.ones(1, ct.int32), 1)
    else:
        ct.store(x, 1, ct.load(x, 0, ()))
    nvshmem.barrier_all()


@pytest.mark.parametrize("seed", [None, *range(1, 6)])
def test_a_pe_that_is_a_barrier_ahead_hides_no_race(seed):
    def main(world):
        launch(world, reads_too_early, world.zeros(2, ct.int32))

    with pytest.raises(ct.comm.RaceError, match=r"x\[0"):
        ct.comm.run(main, 2, "cpu", check=True, seed=seed)
