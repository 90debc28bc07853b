"""`cuda.tile_experimental`: a launch that remembers the winner of an `exhaustive_search`."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Generic

from tilewire import _core
from tilewire._interop import leaves_of
from tilewire._kernel import compiler_timeout
from tilewire._kernel import kernel as Kernel
from tilewire.tune import TuningResult, exhaustive_search
from tilewire.tune._results import Config

__all__ = ["autotune_launch", "clear_autotune_cache"]

_MAX_CONFIGS_READ = 10_000  # A search space may be an endless generator.

# By function and then by key: the search, and the kernel with its winner's hints.
_winners: dict[FunctionType, dict[Hashable, tuple[TuningResult[Any], Kernel]]] = {}


@dataclass(frozen=True)
class TunedResult(Generic[Config]):
    """What was launched. `tuning_record` has each configuration that ran, and its milliseconds."""

    tuned_config: Config
    grid: tuple[int, ...]
    kernel: Kernel
    tuning_record: Sequence[tuple[Config, float]]
    cache_hit: bool


def _default_key(args: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(
        (x.shape, x.strides, x.dtype, x._gpu) if isinstance(x, _core.Array) else type(x)
        for x in leaves_of(args)
    )


def _sample(configs: Iterable[Config], count: int, seed: int | None) -> list[Config]:
    read = list(itertools.islice(configs, _MAX_CONFIGS_READ))
    # Never seeded by chance, since PEs that search together need the same sample.
    return read if len(read) <= count else random.Random(seed or 0).sample(read, count)


def autotune_launch(
    stream: object,
    grid_fn: Callable[[Config], tuple[int, ...]],
    kernel: Kernel,
    args_fn: Callable[[Config], tuple[object, ...]],
    launch_args_fn: Callable[[Config], tuple[object, ...]] | None = None,
    hints_fn: Callable[[Config], Mapping[str, Any]] | None = None,
    *,
    search_space: Iterable[Config] | Callable[[], Iterable[Config]],
    key: Hashable | None = None,
    max_iter: int = 60,
    compiler_time_limit_sec: float | None = 10,
    seed: int | None = None,
    force_retune: bool = False,
) -> TunedResult[Config]:
    """Launches `kernel` in the fastest of at most `max_iter` configurations of `search_space`.

    It searches once for each kernel function and `key`, which by default is the layout of the
    arrays and the types of the other arguments. The timed launches take `args_fn`'s arguments; the
    last takes those of `launch_args_fn`, if that is given.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"autotune_launch needs a ct.kernel, not {type(kernel).__name__}")
    if max_iter < 1:
        raise ValueError(f"max_iter must be at least 1, not {max_iter}")
    configs = iter(search_space() if callable(search_space) else search_space)
    try:
        first = next(configs)
    except StopIteration:
        raise ValueError("The search space is empty") from None
    if key is None:
        key = _default_key(args_fn(first))

    winners = _winners.setdefault(kernel._function, {})
    known = None if force_retune else winners.get(key)
    if known is None:
        sample = _sample(itertools.chain([first], configs), max_iter, seed)
        with compiler_timeout(compiler_time_limit_sec):
            search = exhaustive_search(
                sample, stream, grid_fn, kernel, args_fn, hints_fn, quiet=True
            )
        tuned = kernel.replace_hints(**hints_fn(search.best.config)) if hints_fn else kernel
        winners[key] = search, tuned
    else:
        search, tuned = known

    config = search.best.config
    grid = grid_fn(config)  # Not remembered: calls that share a key may differ in size.
    _core.launch(stream, grid, tuned, (launch_args_fn or args_fn)(config))
    record = [(each.config, each.mean_us / 1000) for each in search.successes]
    return TunedResult(config, grid, tuned, record, cache_hit=known is not None)


def clear_autotune_cache(*, kernel: Kernel | None = None, key: Hashable | None = None) -> None:
    """Forgets every winner, or those of `kernel`, or only the one that it has for `key`."""
    if kernel is None:
        if key is not None:
            raise ValueError("A key belongs to a kernel; pass kernel= too")
        _winners.clear()
    elif key is None:
        _winners.pop(kernel._function, None)
    else:
        _winners.get(kernel._function, {}).pop(key, None)
