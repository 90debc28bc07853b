"""PEs that search together get one result, and those that do not are left alone."""

import pytest

import tilewire as ct
from tilewire import ops
from tilewire.comm import _world
from tilewire.tune import _group, _search, _trial, exhaustive_search

TILES = [8, 16, 32, 64]


@ct.kernel
def add_up(x, teams, tile: ct.Constant[int]):
    values = ct.load(x, (ct.bid(0),), (tile,))
    for team in ct.static_iter(teams):
        values = ct.comm.all_reduce(values, team=team)
    ct.store(x, (ct.bid(0),), values)


@ct.kernel
def add_up_in_the_world(x, teams, tile: ct.Constant[int]):
    ct.store(x, (ct.bid(0),), ct.comm.all_reduce(ct.load(x, (ct.bid(0),), (tile,))))


@ct.kernel
def pass_right(flags, teams, tile: ct.Constant[int]):
    if ct.bid(0) == 0:
        ct.comm.signal(flags, (0,), (ct.comm.my_pe() + 1) % ct.comm.n_pes())
        ct.comm.wait(flags, (0,), ct.comm.epoch(flags))


@ct.kernel
def fetch(x, teams, tile: ct.Constant[int]):
    ct.store(x, (ct.bid(0),), ct.comm.get(x, (ct.bid(0),), (tile,), 1))


@ct.kernel
def send_right(x, teams, tile: ct.Constant[int]):
    right = (ct.comm.my_pe() + 1) % ct.comm.n_pes()
    ct.comm.put(x, (1,), ct.zeros((4,), x.dtype), right, signal=(x, 0))


@ct.kernel
def poll(flags, teams, tile: ct.Constant[int]):
    while ct.atomic_add(flags, 0, 0) < 0:
        pass


@ct.kernel
def write_my_number(x, teams, tile: ct.Constant[int]):
    ct.store(x, (ct.bid(0),), ct.full((tile,), ct.comm.my_pe(), x.dtype))


@pytest.fixture(autouse=True)
def clocks(monkeypatch):
    """PE p is fastest with `TILES[p]`, and slower the further a tile is from that."""

    def launch(trial, real=_trial.Trial.launch):
        tile = trial._args[2]
        real(trial)
        return 100 + abs(TILES.index(tile) - _world.current().my_pe) + 0.1 * TILES.index(tile)

    monkeypatch.setattr(_trial.Trial, "launch", launch)
    monkeypatch.setattr(_search, "_SAMPLES_IN_A_WORLD", 3)


def search(world, kernel, x, teams=(), tiles=TILES, before=lambda tile: None, **options):
    args_fn = lambda tile: before(tile) or (x, teams, tile)
    grid_fn = lambda tile: (64 // tile,)
    return exhaustive_search(tiles, world.stream, grid_fn, kernel, args_fn, quiet=True, **options)


def on_pes(count, function, device="cpu"):
    return ct.comm.run(lambda world: function(world, world.zeros(64, ct.int32)), count, device)


def test_all_get_the_times_of_the_slowest(device):
    first, *others = on_pes(
        3, lambda world, x: search(world, add_up_in_the_world, x, tiles=[8, 16]), device.comm
    )
    assert others == [first, first] and first.best.config == 16
    assert [each.mean_us for each in first.successes] == pytest.approx([102, 101.1])


@pytest.mark.parametrize("kernel", [pass_right, send_right, fetch, poll])
def test_pes_that_reach_or_wait_for_each_other_agree(kernel):
    assert on_pes(3, lambda world, x: search(world, kernel, x).best.config) == [16] * 3


def test_each_team_has_its_own_winner():
    def main(world, x):
        row, _ = world.split_2d(2)
        return search(world, add_up, x, (row,)).best.config

    assert on_pes(4, main) == [8, 8, 32, 32]


def test_teams_that_cross_have_one_winner():
    def main(world, x):
        return search(world, add_up, x, world.split_2d(3)).best.config

    assert on_pes(4, main) == [16] * 4


@pytest.mark.parametrize("kernel", [add_up, write_my_number])
def test_a_pe_can_tune_alone(kernel):
    def main(world, x):
        if world.my_pe == 0:
            return search(
                world, kernel, x, (world,) if kernel is write_my_number else ()
            ).best.config

    assert on_pes(2, main) == [8, None]


def test_a_team_can_agree_on_a_kernel_that_does_not_communicate():
    assert on_pes(3, lambda world, x: search(world, add_up, x, team=world).best.config) == [16] * 3


@pytest.mark.parametrize("good_calls", [0, 1, 3])
def test_a_configuration_that_fails_on_one_pe_fails_on_all(good_calls):
    def main(world, x):
        calls = []

        def before(tile):
            calls.append(tile)
            if world.my_pe == 1 and tile in (8, 16) and calls.count(tile) > good_calls:
                raise MemoryError("no room")

        result = search(world, add_up_in_the_world, x, before=before)
        return result.best.config, [(config, text) for config, _, text in result.failures]

    texts = ["The configuration failed on PE 1", "no room"]
    assert on_pes(2, main) == [(32, [(8, text), (16, text)]) for text in texts]


def test_a_launch_that_is_too_slow_on_one_pe_fails_on_all():
    def main(world, x):
        result = search(world, add_up_in_the_world, x, single_run_timeout_sec=102e-6)
        return [failure[:2] for failure in result.failures]

    assert on_pes(2, main) == [[(32, TimeoutError), (64, TimeoutError)]] * 2


def test_search_spaces_must_have_one_length():
    with pytest.raises(ValueError, match="theirs have from 3 to 4 configurations"):
        on_pes(2, lambda w, x: search(w, add_up_in_the_world, x, tiles=TILES[w.my_pe :]))


@pytest.mark.parametrize("catches", [False, True])
def test_the_error_of_a_pe_on_which_nothing_compiles_is_shown(catches):
    def main(world, x):
        def before(_):
            if world.my_pe == 1:
                raise MemoryError("no room")

        try:
            search(world, add_up_in_the_world, x, before=before)
        except ValueError:
            if not catches:
                raise

    with pytest.raises(ct.comm.CommError if catches else ValueError, match="MemoryError: no room"):
        on_pes(2, main)


def test_a_pe_that_tunes_a_joint_kernel_alone_is_told_of_the_others():
    with pytest.raises(ct.comm.CommError, match="Pass team= if only some take part"):
        on_pes(2, lambda world, x: world.my_pe or search(world, fetch, x))


def test_a_single_team_agrees_in_one_round(monkeypatch):
    rounds, all_reduce = [], ops.all_reduce
    monkeypatch.setattr(
        ops, "all_reduce", lambda x, *a, **k: rounds.append(x._pe) or all_reduce(x, *a, **k)
    )

    def main(world, _):
        group = _group.Group([world])
        before = rounds.count(world.my_pe)
        return group.slowest(lambda: world.my_pe), rounds.count(world.my_pe) - before

    assert on_pes(3, main) == [(2, 1)] * 3
