import json

import numpy as np
import pytest
from tune_checks import search

import tilewire as ct
from tilewire.tune import Measurement, TuningResult, _search, _trial, exhaustive_search


@pytest.fixture(autouse=True)
def timings(tmp_path, monkeypatch):
    """The folder of stored timings, empty for each test."""
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", str(tmp_path))
    return tmp_path / "tilewire" / "tuning"


@pytest.fixture
def clock(monkeypatch):
    """Makes the CPU's launches take the microseconds in `clock.times`, and counts them."""

    class Clock:
        launches = 0
        times = staticmethod(lambda tile, launch: 100 + abs(tile - 16))

    def launch(trial, real=_trial.Trial.launch):
        real(trial)
        Clock.launches += 1
        return Clock.times(trial._make_args()[2], Clock.launches)

    monkeypatch.setattr(_trial.Trial, "launch", launch)
    return Clock


def test_times_each_configuration_and_reports_failures(device, monkeypatch):
    monkeypatch.setattr(_search, "_MAX_SAMPLES", 6)
    x, out = device.array(np.arange(64, dtype=np.float32)), device.zeros(64)
    result = search([32, 24, 64], x, out, device.stream, hints_fn=lambda _: {"occupancy": 2})

    np.testing.assert_array_equal(device.numpy(out), 2 * np.arange(64))
    assert [each.config for each in result.successes] == [32, 64]
    assert result.best == min(result.successes, key=lambda each: each.mean_us)
    assert all(each.mean_us > 0 and each.num_samples >= 5 for each in result.successes)
    [(config, kind, message)] = result.failures
    assert (config, kind) == (24, ct.TileTypeError)
    assert "24" in message


def test_samples_a_noisy_contender_more_than_a_plain_loser(clock):
    clock.times = lambda tile, launch: {8: 100, 16: 90, 32: 500}[tile] + launch % 2 * 10
    first, best, loser = search([8, 16, 32]).successes
    assert best.mean_us == pytest.approx(95, abs=1)
    assert best.num_samples > 20 > loser.num_samples
    assert 0 < first.error_margin_us < 1.1


def test_a_second_search_reads_the_disk(clock):
    first = search([8, 16, 32])
    clock.launches = 0
    assert search([8, 16, 32]) == first
    assert (first.best.config, clock.launches) == (16, 3)


def test_new_sizes_hints_or_code_are_measured_again(timings):
    @ct.kernel
    def triple(x, out, tile: ct.Constant[int]):
        ct.store(out, (ct.bid(0),), 3 * ct.load(x, (ct.bid(0),), (tile,)))

    search([16])
    search([16], x=np.ones(64, np.float32))
    assert len(list(timings.iterdir())) == 1
    search([16], x=np.zeros(60, np.float32))
    search([16], hints_fn=lambda _: {"occupancy": 2})
    search([16], kernel=lambda _: triple)
    assert len(list(timings.iterdir())) == 4


def test_a_function_among_the_arguments_counts_by_its_code(timings):
    @ct.kernel
    def apply(x, function: ct.Constant):
        ct.store(x, 0, function(ct.load(x, 0, ())))

    def times(factor):
        return lambda value: factor * value

    x = np.zeros(1, np.float32)
    functions = [times(2), times(2), times(3)]
    exhaustive_search(functions, None, lambda _: (1,), apply, lambda f: (x, f), quiet=True)
    assert len(list(timings.iterdir())) == 2


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"version": 1}', json.dumps({"version": 2, "samples_us": [1] * 9})]
    + [json.dumps({"version": 1, "samples_us": x}) for x in ([], [None], [float("nan")] * 9)],
)
def test_a_damaged_file_is_measured_again(clock, timings, text):
    search([16])
    [file] = timings.iterdir()
    file.write_text(text)
    assert search([16]).best.mean_us == 100
    assert json.loads(file.read_text())["samples_us"][0] == 100


@pytest.mark.parametrize("folder", ["off", "/dev/null/cache"])
def test_works_without_a_cache(clock, monkeypatch, folder):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", folder)
    assert search([8, 16]).best.config == 16


def test_a_slow_launch_fails_its_configuration(clock):
    clock.times = lambda tile, _: 3e6 if tile == 8 else 1
    result = search([8, 16], single_run_timeout_sec=2)
    assert [failure[:2] for failure in result.failures] == [(8, TimeoutError)]


def test_needs_a_configuration_that_runs():
    with pytest.raises(ValueError, match="empty"):
        search([])
    with pytest.raises(ValueError, match="failed 3: TypeCheckingError"):
        search([3])


def test_pes_tune_a_collective_in_step():
    @ct.kernel
    def total(x, out, tile: ct.Constant[int]):
        ct.store(out, (ct.bid(0),), ct.comm.all_reduce(ct.load(x, (ct.bid(0),), (tile,))))

    def main(world):
        out = np.zeros(64, np.float32)
        result = search([16, 64], np.ones(64, np.float32), out, world.stream, total)
        return len(result.successes), set(out)

    assert ct.comm.run(main, n_pes=3, device="cpu") == [(2, {3})] * 3


def test_shows_a_bar_on_a_terminal_and_nothing_when_quiet(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    search([16])
    assert capsys.readouterr().err == ""
    search([16], quiet=False)
    shown = capsys.readouterr().err
    assert "Tuning" in shown and "1 succeeded, 0 failed" in shown


def test_summary_keeps_the_fastest_and_the_slowest():
    successes = [Measurement(f"config {i}", 10.0 - i, 5, 0.1) for i in range(6)]
    lines = TuningResult(successes[-1], successes, ()).summary(top_k=2, bottom_k=1).splitlines()
    assert [line.split()[-2:] for line in lines[1:]] == [
        ["config", "5"],
        ["config", "4"],
        ["3", "more"],
        ["config", "0"],
    ]


def test_times_with_a_warm_cache_are_stored_apart(gpu, timings, monkeypatch):
    monkeypatch.setattr(_search, "_MAX_SAMPLES", 5)
    x, out = gpu.array(np.arange(64, dtype=np.float32)), gpu.zeros(64)
    for flush_l2 in False, True:
        assert search([32], x, out, gpu.stream, flush_l2=flush_l2).best.mean_us > 0
    np.testing.assert_array_equal(gpu.numpy(out), 2 * np.arange(64))
    assert len(list(timings.iterdir())) == 2
