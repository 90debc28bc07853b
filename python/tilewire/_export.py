"""`ct.export` and `tilewire export`: kernels in a file that C++ can launch."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilewire import _core, _kernel
from tilewire._errors import TileUnsupportedFeatureError
from tilewire._files import replacing
from tilewire._frontend.arguments import (
    Argument,
    ArrayArgument,
    ConstantArgument,
    DataclassArgument,
    ListArgument,
    TupleArgument,
)

DEFAULT_ARCHS = ("sm_90a",)


class Launch(NamedTuple):
    """All that a compiled kernel depends on, but for its target."""

    kernel: _kernel.kernel
    arguments: tuple[Argument, ...]
    n_pes: int
    aliasing: list[_core.Alias]

    @property
    def name(self) -> str:
        return self.kernel._function.__name__


def export(
    kernel: _kernel.kernel,
    args: tuple[object, ...],
    path: str | os.PathLike[str],
    archs: Sequence[str] = DEFAULT_ARCHS,
) -> None:
    """Writes the kernel, as a launch with `args` would compile it, for `tilewire::Kernel::load`.

    The file serves the CPU, and holds a cubin for each of `archs`. The arrays may be on the host.
    Inside `comm.run` it is for worlds of that size.
    """
    arguments, n_pes = _core.describe(kernel, args), _core.world_size()
    aliasing = _core.find_aliasing(kernel, args, kernel._build_ir(arguments, n_pes=n_pes))
    launch = Launch(kernel, arguments, n_pes, aliasing)
    write(Path(path), [launch], [archs] if isinstance(archs, str) else archs)


@contextlib.contextmanager
def noting_launches() -> Iterator[list[Launch]]:
    """Gives a list that gains each kind of launch that is made for the first time."""
    launches: list[Launch] = []

    def note(*fields: Any) -> None:
        if (launch := Launch(*fields)) not in launches:
            launches.append(launch)

    _kernel.compile_listeners.append(note)
    try:
        yield launches
    finally:
        _kernel.compile_listeners.remove(note)


def write(path: Path, launches: Sequence[Launch], archs: Sequence[str]) -> None:
    _refuse_twins(launches)
    contents = _core.encode_kernel_file([_variant(launch, archs) for launch in launches])
    with replacing(path) as draft:
        draft.write_bytes(contents)


def _variant(launch: Launch, archs: Sequence[str]) -> Any:
    kernel, arguments, n_pes, aliasing = launch

    def code(target: _core.Target | None) -> _core.Kernel:
        built = kernel._build_ir(arguments, target, n_pes)
        if vars(built)["implicit_arguments"] is not None:
            raise TileUnsupportedFeatureError(
                f"{launch.name}() uses NVSHMEM's teams or barriers, which only a launch from "
                "Python can look up; use those of ct.comm"
            )
        return built.with_aliasing(aliasing)

    # Partitions of one GPU take the first scope, and separate GPUs the second.
    scopes = [False, True] if n_pes else [False]
    targets = [_core.Target(arch, n_pes, scope) for arch in archs for scope in scopes]
    compiled = [(target, _kernel.compile_ir(code(target), target)) for target in targets]
    return code(None), list(_static_axes(arguments)), compiled


def _leaves(arguments: Iterable[Argument]) -> Iterator[Argument]:
    for argument in arguments:
        if isinstance(argument, TupleArgument):
            yield from _leaves(argument.items)
        elif isinstance(argument, DataclassArgument):
            yield from _leaves(argument.fields)
        else:
            yield argument


def _parameters(arguments: Iterable[Argument]) -> list[Argument]:
    """What C++ passes. A list stands as one of its arrays."""
    passed = (leaf for leaf in _leaves(arguments) if not isinstance(leaf, ConstantArgument))
    return [leaf.element if isinstance(leaf, ListArgument) else leaf for leaf in passed]


def _static_axes(arguments: Iterable[Argument]) -> Iterator[tuple[int, int, bool, int]]:
    for position, array in enumerate(_parameters(arguments)):
        if isinstance(array, ArrayArgument):
            for is_stride, values in ((False, array.static_shape), (True, array.static_strides)):
                for axis, value in enumerate(values):
                    if value is not None:
                        yield position, axis, is_stride, value


def _refuse_twins(launches: Sequence[Launch]) -> None:
    """C++ chooses among the variants of a name by their arrays and teams alone."""

    def visible(argument: Argument) -> object:
        if isinstance(argument, ArrayArgument):
            return argument.dtype, argument.rank, argument.static_shape, argument.static_strides
        return type(argument) if hasattr(argument, "dtype") else dataclasses.astuple(argument)

    seen: dict[object, object] = {}
    for launch in launches:
        constants = [x for x in _leaves(launch.arguments) if isinstance(x, ConstantArgument)]
        hidden = launch.kernel._function, constants, launch.kernel._hints["cooperative"]
        key = launch.name, launch.n_pes, *map(visible, _parameters(launch.arguments))
        if seen.setdefault(key, hidden) != hidden:
            raise ValueError(
                f"{launch.name}() was launched with different constants, or is the name of two "
                "kernels, and C++ could not tell which is meant; export one at a time"
            )
