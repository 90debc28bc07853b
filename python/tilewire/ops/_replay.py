"""The plan cache: a call with arguments like an earlier one's repeats its launches, unplanned.

Arguments are alike if only their arrays' addresses differ, and those keep their alignment and any
overlap. Every check and every choice of an operation then has the same outcome. An operation that
looks at anything more, such as an array's values, says so with `Call.forbid_replay`. One that
asks for `Call.place_of` has a plan for each place in symmetric memory, and one for plain arrays.

Each thread has its own plans, so a replay can point a plan's arrays at the new memory in place.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import tilewire as ct
from tilewire import _core
from tilewire._core import Array
from tilewire._interop import fields_of, is_instance
from tilewire._language.teams import WORLD
from tilewire.comm import Team, _groups, _world
from tilewire.ops import _torch_tensors, _views
from tilewire.ops._autocast import POLICIES, with_autocast
from tilewire.ops._call import Call, current_stream, library_of, recording, tensor_behind

_P = ParamSpec("_P")
_T = TypeVar("_T")

MOST_PLANS = 1024  # of a thread
MOST_ARRAYS = 256  # of a call that has a plan, which bounds the size of its key


class _Plans(threading.local):
    def __init__(self) -> None:
        # None marks a key that was seen once. Recording waits for the second time, so that
        # arguments which never repeat pay little.
        self.by_key: dict[Hashable, Plan | _ByPlace | None] = {}


_plans = _Plans()


class _ArrayTypes(dict[type, bool]):
    """Whether a type's arrays can be read, and its results made, with no code of the type's own."""

    def __missing__(self, kind: type) -> bool:
        if library_of(kind) == "torch":
            torch = sys.modules["torch"]
            return self.setdefault(kind, kind in (torch.Tensor, torch.nn.Parameter))
        return self.setdefault(kind, bool(library_of(kind)) or issubclass(kind, Array))


_array_types = _ArrayTypes()


class _NotReplayable(Exception):
    pass


class _WeakTeam:
    """Stands for a team among a kernel's arguments, and does not keep its workspace alive."""

    def __init__(self, team: Team) -> None:
        self._team = weakref.proxy(team)

    def _as_kernel_team(self) -> _core.Team:
        team: _core.Team = self._team._as_kernel_team()
        return team


class _ByPlace(_WeakTeam):
    """Stands for the plans that differ in where their arrays lie in symmetric memory."""

    def extended(self, key: Hashable, arrays: list[Any]) -> Hashable:
        # An address will not do, since another allocation may come to have it.
        return key, *map(self._as_kernel_team().locate, map(_core.read_array, arrays))  # type: ignore[arg-type]


def _token(value: Any) -> Hashable:
    """What stands in a key for an argument that is no array and no number, if anything can."""
    if value.__class__ is str or value is WORLD or isinstance(value, ct.DType | type):
        return value
    if isinstance(value, Team):
        return value._revision
    if value.__class__ is FunctionType:
        return FunctionType  # Each replay passes the caller's, and its launch reads the captures.
    if is_instance(value, "torch", "dtype") or is_instance(value, "numpy", "dtype"):
        return value.__class__, value
    return None


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a tree of tuples, lists and dataclasses, with `change` applied to its leaves."""
    if value.__class__ in (tuple, list):
        return value.__class__([_mapped(item, change) for item in value])
    if hasattr(value.__class__, "__dataclass_fields__"):
        return value.__class__(*_mapped(fields_of(value), change))
    return change(value)


def _with_function(args: Any, function: Any) -> Any:
    return _mapped(args, lambda leaf: function if leaf is FunctionType else leaf)


class Plan:
    """What a call allocated, launched and returned. It keeps none of the call's arrays alive."""

    def __init__(self, call: Call, arrays: list[Any], result: Any) -> None:
        # An array that is no operand was read as a number.
        if not call.is_replayable or len(arrays) != call.array_arguments:
            raise _NotReplayable
        owners = [*arrays, *(owner for owner, _ in call.allocations)]
        # An array that was given twice counts at its last place, which is why `out` goes last.
        numbers = {id(owner): number for number, owner in enumerate(owners)}

        def number_of(owner: Any) -> int:
            if id(owner) not in numbers:
                raise _NotReplayable
            return numbers[id(owner)]

        self._library, self._gpu, self._stream = call.library, call.gpu, call.stream
        self._sm_count = 0 if call.gpu is None else _core.sm_count_of(call.gpu, call.stream)
        self._first = number_of(call.first)
        self._written = list(map(number_of, call.written))
        self._allocators = [allocator for _, allocator in call.allocations]
        self._result = _mapped(result, lambda owner: None if owner is None else number_of(owner))
        self._views: list[tuple[Array, int, int]] = []
        self._has_function = False
        bases = [
            (number, base._address, *_views.byte_range(base))
            for number, base in enumerate(map(_core.read_array, owners))
            if base is not None and 0 not in base.shape
        ]
        detach = functools.partial(self._detached, bases)
        self._launches = [each._replace(args=_mapped(each.args, detach)) for each in call.launches]

    def _detached(self, bases: list[tuple[int, int, int, int]], value: Any) -> Any:
        if isinstance(value, Team):
            return _WeakTeam(value)
        if isinstance(value, FunctionType):
            self._has_function = True
            return FunctionType
        if not isinstance(value, Array):
            return value
        view = _core.unowned(value)
        # One that has no base is empty, or lies in a team's workspace.
        for number, address, low, high in bases:
            if low <= view._address < high:
                self._views.append((view, number, view._address - address))
                break
        return view

    def stream(self, arrays: list[Any]) -> int | None:
        """The current stream, or None if it has other SMs than those that the plan is for."""
        if self._gpu is None:
            return 0
        stream = current_stream(self._library, self._gpu, arrays[self._first])
        fits = stream == self._stream or _core.sm_count_of(self._gpu, stream) == self._sm_count
        return stream if fits else None

    def replay(self, stream: int, arrays: list[Any], addresses: list[int], function: Any) -> Any:
        for number in self._written:
            _torch_tensors.mark_written(tensor_behind(arrays[number]))
        allocated = []
        for allocate in self._allocators:  # A comprehension would cost a frame.
            allocated.append(allocate(arrays[self._first], stream))
        _core.rebase(self._views, addresses, allocated)
        for grid, kernel, args in self._launches:
            if self._has_function:
                args = _with_function(args, function)
            ct.launch(stream, grid, kernel, args, programmatic_dependent_launch=True)
        arrays += allocated
        if self._result.__class__ is int:
            return arrays[self._result]
        return _mapped(self._result, lambda number: None if number is None else arrays[number])


def _keep(key: Hashable, plan: Plan | _ByPlace | None) -> None:
    plans = _plans.by_key
    if key not in plans and len(plans) >= MOST_PLANS:
        del plans[next(iter(plans))]
    plans[key] = plan


def _record(key: Hashable, is_by_place: bool, arrays: list[Any], action: Callable[[], _T]) -> _T:
    with recording() as calls:
        result = action()
    with contextlib.suppress(_NotReplayable):
        plan = Plan(calls[0], arrays, result) if len(calls) == 1 else None
        if plan is not None and calls[0].located_by is not None and not is_by_place:
            _keep(key, by_place := _ByPlace(calls[0].located_by))
            key = by_place.extended(key, arrays)
        _keep(key, plan)
    return result


def _with_team_for_group(name: str, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """If `team=` is torch's: the keywords, with its world on the first array's device instead."""
    if (group := _groups.group_of(name, kwargs.get("team"))) is None:
        return None
    arrays = map(_core.read_array, (*args, *kwargs.values()))
    if (first := next((x for x in arrays if x is not None), None)) is None:
        raise TypeError(
            f"{name}: a process group is a team only beside an array, which gives the device"
        )
    return {**kwargs, "team": _groups.team_of(group, first._gpu)}


def with_plan_cache(operation: Callable[_P, _T]) -> Callable[_P, _T]:
    """Also names the call for torch's profiler, and applies autocast, which plans it anew."""
    name = operation.__name__
    label = f"tilewire.ops.{name}"
    uncached = with_autocast(operation) if name in POLICIES else operation

    def unplanned(args: Any, kwargs: Any) -> _T:
        with_team = _with_team_for_group(name, args, kwargs)
        return operation(*args, **kwargs) if with_team is None else cached(args, with_team)

    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        torch: Any = sys.modules.get("torch")
        if not hasattr(torch, "compiler"):  # Another thread may still be importing it.
            return cached(args, kwargs)
        if is_traced := torch.compiler.is_dynamo_compiling():
            # Dynamo raises when it recompiles a frame for a call with other keywords.
            torch._dynamo.eval_frame.skip_code(run.__code__)
        has_a_mode = is_traced or _torch_tensors.has_a_mode(torch)
        if has_a_mode and "team" in kwargs and _groups.group_of(name, kwargs["team"]) is not None:
            # It also raises where it meets the inside of a process group.
            kwargs = torch.compiler.disable(_with_team_for_group)(name, args, kwargs)
        if is_traced or not torch.autograd.profiler._is_profiler_enabled:
            return uncached(*args, **kwargs) if has_a_mode else cached(args, kwargs)
        with torch._C._profiler._RecordFunctionFast(label):
            return uncached(*args, **kwargs) if has_a_mode else cached(args, kwargs)

    def cached(args: Any, kwargs: Any) -> _T:
        if "out" in kwargs:
            kwargs["out"] = kwargs.pop("out")
        if (described := _core.call_key(args, kwargs, _array_types)) is None:
            return unplanned(args, kwargs)
        words, objects, arrays, addresses, requires_grad = described
        tokens = tuple(map(_token, objects)) if objects else ()
        if (
            None in tokens
            or len(arrays) > MOST_ARRAYS
            or (requires_grad and sys.modules["torch"].is_grad_enabled())
        ):
            return unplanned(args, kwargs)
        world = _world.implied()
        key: Any = operation, world and world._revision, words, tokens, *kwargs
        plans = _plans.by_key
        plan: Any = plans.get(key)
        if is_by_place := plan.__class__ is _ByPlace:
            plan = plans.get(key := plan.extended(key, arrays))
        if plan is not None and (stream := plan.stream(arrays)) is not None:
            result: _T = plan.replay(stream, arrays, addresses, kwargs.get("epilogue"))
            return result
        if key in plans:
            return _record(key, is_by_place, arrays, functools.partial(operation, *args, **kwargs))
        result = operation(*args, **kwargs)
        _keep(key, None)
        return result

    functools.update_wrapper(run, operation)
    run.__module__ = "tilewire.ops"  # where pickle finds it
    return run
