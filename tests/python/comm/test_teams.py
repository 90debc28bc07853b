"""Teams and registered buffers, on the host."""

import gc
import time
import weakref

import numpy as np
import pytest
from world_checks import members, put_to_right, run, wait_for

import tilewire as ct
from tilewire.comm import CommError, DeadlockError


@ct.kernel
def put_to(source, target, pe):
    ct.comm.put(target, (0,), ct.load(source, (0,), (16,)), pe=pe)


def test_splits_count_in_their_parent():
    def main(world):
        odd = world.split(1, 2, 5)
        return members(odd), odd and members(odd.split(1, 3, 2)), members(world.split(4, 0, 1))

    for pe, teams in enumerate(ct.comm.run(main, 11, "cpu")):
        assert teams == (
            [1, 3, 5, 7, 9] if pe % 2 else None,
            [3, 9] if pe in (3, 9) else None,
            [4] if pe == 4 else None,
        )


@pytest.mark.parametrize(
    ("x", "rows", "columns"),
    [
        (2, [[0, 1], [2, 3], [4]], [[0, 2, 4], [1, 3]]),
        (1, [[0], [1], [2], [3], [4]], [[0, 1, 2, 3, 4]]),
        (9, [[0, 1, 2, 3, 4]], [[0], [1], [2], [3], [4]]),
    ],
)
def test_rows_and_columns(x, rows, columns):
    found = ct.comm.run(lambda world: list(map(members, world.split_2d(x))), 5, "cpu")
    for pe, teams in enumerate(found):
        assert teams == [team for team in rows + columns if pe in team]


def test_translate():
    def main(world):
        row, column = world.split_2d(2)
        with pytest.raises(TypeError, match="None"):
            row.translate(0, None)
        return [row.translate(pe, column) for pe in (-1, 0, 1, 2)], world.translate(3, row)

    assert ct.comm.run(main, 4, "cpu") == [
        ([-1, 0, -1, -1], -1),
        ([-1, -1, 0, -1], -1),
        ([-1, 1, -1, -1], 1),
        ([-1, -1, 1, -1], 1),
    ]


@pytest.mark.parametrize("split", [(0, 1, 4), (-1, 1, 2), (0, 0, 2), (2, -1, 2), (0, 1, 0)])
def test_a_split_must_fit(split):
    with pytest.raises(ValueError, match=r"split\("):
        ct.comm.run(lambda world: world.split(*split), 3, "cpu")


def test_threads_share_memory_and_no_multicast():
    def main(world):
        return members(world.split_shared()), members(world.split_multicast())

    assert ct.comm.run(main, 2, "cpu") == [([0, 1], [0]), ([0, 1], [1])]


def test_teams_allocate_and_meet_on_their_own(device):
    def main(world):
        row, column = world.split_2d(2)
        seen = []
        for team in (row, column):
            # The teams make different numbers of calls.
            for _ in range(1 + members(team)[0]):
                source = team.array(np.full(16, world.my_pe, np.int32))
                target = team.zeros(16, ct.int32)
                partner = team.translate(1 - team.my_pe, world)
                ct.launch(team.stream, (1,), put_to, (source, target, partner))
                team.barrier()
            seen.append(target.numpy()[0])
        return seen

    assert run(device, main, 4) == [[1, 2], [0, 3], [3, 0], [2, 1]]


def test_a_team_reclaims_what_its_members_have_dropped(device):
    def main(world):
        team = world.split(0, 1, 2)
        if team is not None:
            tail = ct._core.read_array(team.zeros(2**16, ct.int32)[-1:])  # This holds no memory.
            ct.launch(world.stream, (0,), wait_for, (tail, 0))
            team.empty(1, ct.int8)
            with pytest.raises(CommError, match="not a symmetric array"):
                ct.launch(world.stream, (0,), wait_for, (tail, 0))

    run(device, main, 3)


def test_members_that_disagree_all_hear_both_sides(device):
    def main(world):
        with pytest.raises(CommError, match=r"split\(0, 1, 2\)") as caught:
            world.split(0, 1, 2) if world.my_pe else world.split_2d(2)
        assert "split_2d(2)" in str(caught.value)
        if team := world.split(0, 2, 2):
            with pytest.raises(CommError, match="in the team of PEs 0, 2") as caught:
                team.barrier() if team.my_pe else team.zeros(3, ct.int8)
            assert "team.barrier()" in str(caught.value)
            assert "shape (3,)" in str(caught.value)
        world.barrier()

    run(device, main, 3)


def test_a_deadlock_between_teams_says_who_waits_for_whom(device):
    def main(world):
        row, column = world.split_2d(2)
        (row if world.my_pe in (0, 3) else column).barrier()

    with pytest.raises(DeadlockError) as caught:
        run(device, main, 4)
    assert "PE 0 waits for PE 1 to reach team.barrier() in the team of PEs 0, 1" in str(
        caught.value
    )
    assert "PE 1 waits for PE 3 to reach team.barrier() in the team of PEs 1, 3" in str(
        caught.value
    )


def test_a_team_belongs_to_its_pe():
    teams = {}

    def main(world):
        teams[world.my_pe] = world.split(0, 1, 2)
        world.barrier()
        with pytest.raises(CommError, match="cannot use the world or a team of PE"):
            teams[1 - world.my_pe].barrier()

    ct.comm.run(main, 2, "cpu")
    with pytest.raises(CommError, match="inside comm.run"):
        teams[0].zeros(1, ct.int8)


def test_a_pe_that_compiles_for_longer_than_the_timeout_raises_no_alarm(device):
    @ct.kernel
    def slow_to_compile(flags):
        ct.static_eval(time.sleep(3))
        ct.comm.signal(flags, (0,), pe=0)

    def main(world):
        flags = world.zeros(1, ct.int32)
        if world.my_pe == 0:
            ct.launch(world.stream, (1,), wait_for, (flags, 1))
        elif world.my_pe == 1:
            ct.launch(world.stream, (1,), slow_to_compile, (flags,))
        world.barrier()
        return flags.numpy()[0]

    assert run(device, main, 3, timeout=1) == [1, 0, 0]


def test_a_registered_buffer_is_symmetric_without_a_copy(device):
    if device.is_gpu and ct._core.gpu_count() > 1:
        pytest.skip("the test's buffers are all on the first GPU")
    buffers = [device.zeros((3, 16), np.int32) for _ in range(3)]

    @ct.kernel
    def store_epoch(target):
        ct.store(target, (0,), ct.full((16,), ct.comm.epoch(target), ct.int32))

    def main(world):
        mine = buffers[world.my_pe]
        source = world.array(np.full(16, world.my_pe + 1, np.int32))
        world.register(mine)
        again = world.register(mine[1:])
        world.empty(1, ct.int8)
        for target in (mine[0], again[0]):
            ct.launch(world.stream, (1,), put_to_right, (source, target))
        for _ in range(2):
            ct.launch(world.stream, (1,), store_epoch, (mine[2],))

    run(device, main, 3)
    found = [device.numpy(buffer)[:, 0].tolist() for buffer in buffers]
    assert found == [[3, 3, 2], [1, 1, 2], [2, 2, 2]]


def test_a_registered_buffer_lives_as_long_as_its_world():
    def main(world):
        buffer = np.zeros(16, np.int32)
        world.register(buffer)
        watched = weakref.ref(buffer)
        del buffer
        world.empty(1, ct.int8)
        assert watched() is not None
        return watched

    watched = ct.comm.run(main, 2, "cpu")
    gc.collect()
    assert [buffer() for buffer in watched] == [None, None]


def test_only_the_registered_part_of_a_buffer_is_symmetric():
    def main(world):
        buffer = np.zeros(48, np.int32)
        world.register(buffer[16:32])
        for view in (buffer[16:], buffer[32:], buffer[:17]):
            with pytest.raises(CommError, match="not a symmetric array"):
                ct.launch(None, (1,), wait_for, (view, 0))
        with pytest.raises(CommError, match="a part of the buffer is already symmetric"):
            world.register(buffer)

    ct.comm.run(main, 2, "cpu")


SHARED = np.zeros(16, np.int32)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda world: SHARED, "overlaps that of PE 1"),
        (lambda world: np.zeros(32, np.int32)[world.my_pe :][:16], "different places within 16"),
        (lambda world: np.zeros(16 + world.my_pe), r"disagree.*\(17,\)"),
        (lambda world: np.zeros(0), "empty"),
        (lambda world: np.frombuffer(bytes(8)) if world.my_pe else np.zeros(1), "PE 1.*read-only"),
        (lambda world: world.zeros(8, ct.int8)[world.my_pe :][:4], "not the same part"),
        (lambda world: world.split_2d(1)[0].zeros(8, ct.int8), "already symmetric among PE 0"),
    ],
)
def test_a_buffer_that_cannot_be_shared_is_refused_on_every_pe(make, reason):
    def main(world):
        with pytest.raises(CommError, match=reason):
            world.register(make(world))
        world.barrier()

    ct.comm.run(main, 2, "cpu")


def test_no_two_pes_register_one_buffer_at_different_calls():
    buffers = np.zeros((3, 16), np.int32)

    def main(world):
        world.register(buffers[world.my_pe])
        with pytest.raises(CommError, match="overlaps one that PE 0 has registered"):
            world.register(buffers[0 if world.my_pe else 2])
        world.register(buffers[2] if world.my_pe else np.zeros(16, np.int32))

    ct.comm.run(main, 2, "cpu")


def test_a_buffer_must_be_on_the_device_of_its_pe(gpu):
    with pytest.raises(CommError, match="the buffer is on cpu, but the PE is on cuda:0"):
        run(gpu, lambda world: world.register(np.zeros(4)))
