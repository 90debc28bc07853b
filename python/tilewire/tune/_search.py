"""`exhaustive_search`."""

from __future__ import annotations

import functools
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tilewire import _core
from tilewire._errors import CommError
from tilewire._kernel import kernel as Kernel
from tilewire.comm import Team, _world
from tilewire.tune._group import Group, note_absence
from tilewire.tune._results import Config, Measurement, TuningResult, describe_failures
from tilewire.tune._store import load_samples, save_samples
from tilewire.tune._trial import Timers, Trial

_T = TypeVar("_T")

_MIN_SAMPLES = 5
_MAX_SAMPLES = 100
_SAMPLES_IN_A_WORLD = 20
_PRECISION = 0.01  # of the mean
_BUDGET_US = 250_000  # for one configuration
_Z_95 = 1.96
_FAILURES_SHOWN = 5


def _margin(samples: list[float]) -> float:
    return _Z_95 * statistics.stdev(samples) / math.sqrt(len(samples))


def _needs_more(samples: list[float], best_us: float) -> bool:
    """Sampling stops once the mean is precise, or is plainly not the best, or has cost enough."""
    if len(samples) < _MIN_SAMPLES:
        return True
    mean, margin = statistics.fmean(samples), _margin(samples)
    is_settled = margin <= _PRECISION * mean or mean - 2 * margin > best_us
    return not is_settled and len(samples) < _MAX_SAMPLES and sum(samples) < _BUDGET_US


def _sample(trial: Trial, group: Group, best_us: float, timeout_sec: float | None) -> list[float]:
    def launch() -> float:
        group.slowest(trial.refresh)  # No PE may wait in the kernel for one that will not come.
        elapsed_us = group.slowest(trial.launch)
        if timeout_sec is not None and elapsed_us > timeout_sec * 1e6:
            raise TimeoutError(f"A launch took {elapsed_us / 1e6:.3g} s, over {timeout_sec:g} s")
        return elapsed_us

    launch()  # A warm-up. Where the samples are already on disk, it shows that the kernel runs.
    if _core.world_size():
        # Every PE must launch equally often, whatever its own cache says.
        return [launch() for _ in range(_SAMPLES_IN_A_WORLD)]
    identity = trial.identity()
    samples = load_samples(identity)
    if len(samples) < _MIN_SAMPLES:
        while _needs_more(samples, best_us):
            samples.append(launch())
        save_samples(identity, samples)
    return samples


def _attempt(step: Callable[..., _T], *args: Any) -> _T | Exception:
    try:
        return step(*args)
    except CommError:
        raise  # The world is dead, so no later configuration could run.
    except Exception as error:
        return error.with_traceback(None)  # That would keep the configuration's arrays.


def _none_ran(failures: Sequence[tuple[object, type[BaseException], str]]) -> str:
    reasons = "\n".join(describe_failures(failures[:_FAILURES_SHOWN]))
    return f"None of the {len(failures)} configurations ran:\n{reasons}"


def _group_for(
    configs: Sequence[object], trials: Sequence[Trial | Exception], team: Team | None
) -> Group:
    teams = set() if team is None else {team}
    if team is None and (world := _world.current()) is not None:
        teams = {each for x in trials if isinstance(x, Trial) for each in x.teams(world)}
        failures = [
            (config, type(x), str(x))
            for config, x in zip(configs, trials, strict=True)
            if isinstance(x, Exception)
        ]
        note_absence(world, _none_ran(failures) if len(failures) == len(trials) else "")
    group = Group(teams)
    group.expect_equal(len(trials))
    return group


def exhaustive_search(
    search_space: Iterable[Config],
    stream: object,
    grid_fn: Callable[[Config], tuple[int, ...]],
    kernel: Kernel | Callable[[Config], Kernel],
    args_fn: Callable[[Config], tuple[object, ...]],
    hints_fn: Callable[[Config], Mapping[str, Any]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
    team: Team | None = None,
) -> TuningResult[Config]:
    """Times `kernel` in every configuration of `search_space`, on the CPU or on a GPU.

    `grid_fn`, `args_fn` and `hints_fn` map a configuration to the grid, the arguments and the
    options of `ct.kernel`; `kernel` may be such a function too. `args_fn` is called before each
    launch, so it can return fresh copies. A configuration that raises is reported as a failure, as
    is one whose launch outlasts `single_run_timeout_sec`, though that launch is not cut short.
    A GPU's L2 cache is emptied before each launch, unless `flush_l2` is False.

    In a world, the PEs that the kernel joins search together, and all get the same times and the
    same winner. `team` names those PEs instead.
    """
    from tqdm import tqdm  # Most programs never tune, and need not wait for this import.

    configs = list(search_space)
    if not configs:
        raise ValueError("The search space is empty")
    if single_run_timeout_sec is not None and not single_run_timeout_sec > 0:
        raise ValueError(f"single_run_timeout_sec must be positive, not {single_run_timeout_sec}")
    if not isinstance(team, Team | None):
        raise TypeError(f"team must be a team of ct.comm, not {type(team).__name__}")

    timers = Timers(stream, flush_l2)
    successes: list[Measurement[Config]] = []
    failures: list[tuple[Config, type[BaseException], str]] = []
    best: Measurement[Config] | None = None

    def make_trial(config: Config) -> Trial:
        chosen = kernel if isinstance(kernel, Kernel) else kernel(config)
        if hints_fn is not None:
            chosen = chosen.replace_hints(**hints_fn(config))
        return Trial(chosen, grid_fn(config), lambda: args_fn(config), timers)

    def measure(config: Config, trial: Trial | Exception) -> Measurement[Config]:
        if isinstance(trial, Exception):
            group.fail(trial)
        samples = _sample(trial, group, best.mean_us if best else math.inf, single_run_timeout_sec)
        return Measurement(config, statistics.fmean(samples), len(samples), _margin(samples))

    # With `disable=None` the bar shows only on a terminal.
    bar = functools.partial(tqdm, configs, unit="config", leave=False, disable=quiet or None)
    # All are compiled first, so that a PE on which one fails still learns who its partners are.
    trials = [_attempt(make_trial, config) for config in bar("Compiling")]
    group = _group_for(configs, trials, team)
    with bar("Tuning") as progress:
        for config, trial in zip(progress, trials, strict=True):
            if isinstance(outcome := _attempt(measure, config, trial), Exception):
                failures.append((config, type(outcome), str(outcome)))
            else:
                successes.append(outcome)
                best = min(successes, key=lambda measurement: measurement.mean_us)
                progress.set_postfix_str(f"best {best.mean_us:.1f} us", refresh=False)

    if best is None:
        raise ValueError(_none_ran(failures))
    result = TuningResult(best, tuple(successes), tuple(failures))
    if not quiet:
        print(result, file=sys.stderr)
    return result
