"""NVSHMEM's device calls, a row for each, from which their many names follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilewire._dtypes import int32
from tilewire._language import comm, expect, shapes
from tilewire._language.values import Array, Tile
from tilewire.nvshmem import _atomics, _collectives, _signals, _teams, _transfers


@dataclass(frozen=True)
class Call:
    stem: str
    # In the order of C. One with a star may be a tile. A short name leaves `count` out.
    parameters: str
    lower: Callable[..., Any]
    # Whether there are forms that end in `_warp` and `_block`.
    is_scoped: bool = False
    # Whether the name in C holds the operands' type.
    is_typed: bool = False
    # The bits of what `count` counts, where that is not elements.
    unit: int | None = None
    # The name in C of the form without a scope starts so. The others start with "nvshmemx".
    prefix: str = "nvshmem"


def _n_pes() -> Tile:
    return shapes.astype(comm.n_pes(), int32)


def _peer_array(local: Array, pe: Tile) -> Array:
    expect.array(local, "local")
    return comm.peer(local, pe)


def _unchanged(tile: Tile) -> Tile:
    """For shared memory that NVSHMEM would stage its copies in. The compiler places ours."""
    return tile


def _queries_and_ordering() -> Iterator[Call]:
    yield Call("my_pe", "", comm.my_pe)
    yield Call("n_pes", "", _n_pes)
    yield Call("team_my_pe", "team", _teams.team_my_pe)
    yield Call("team_n_pes", "team", _teams.team_n_pes)
    yield Call("team_translate_pe", "src_team pe dst_team", _teams.team_translate_pe)
    yield Call("ptr", "local pe", _peer_array)
    yield Call("mc_ptr", "team local", _teams.multicast_array, prefix="nvshmemx")
    yield Call("give_smem", "*tile", _unchanged, prefix="nvshmemx")
    yield Call("release_smem", "*tile", _unchanged, prefix="nvshmemx")
    yield Call("fence", "", comm.fence, is_scoped=True)
    yield Call("quiet", "", comm.quiet, is_scoped=True)
    yield Call("flush", "", comm.flush, is_scoped=True, prefix="nvshmemx")
    for stem in "barrier_all", "sync_all":
        yield Call(stem, "", _teams.barrier, is_scoped=True)
    yield Call("barrier_warpgroup", "team", _teams.barrier, prefix="nvshmemx")
    for stem in "barrier", "team_sync", "sync":
        yield Call(stem, "team", _teams.barrier, is_scoped=True)


def _transfer_calls() -> Iterator[Call]:
    with_signal = "dst *src count flag value op pe"
    for verb, ending, parameters, lower in [
        ("put", "", "dst *src count pe", _transfers.put),
        ("get", "", "*dst src count pe", _transfers.get),
        ("put", "_signal", with_signal, _transfers.put_signal),
        ("iput", "", "dst *src dst_stride src_stride count pe", _transfers.iput),
        ("iget", "", "*dst src dst_stride src_stride count pe", _transfers.iget),
    ]:
        for nbi in [""] if verb.startswith("i") else ["", "_nbi"]:
            call = Call(verb + ending + nbi, parameters, lower, is_scoped=True)  # type: ignore[arg-type]
            yield replace(call, is_typed=True)
            for size, unit in [("mem", 8), *((bits, bits) for bits in (8, 16, 32, 64, 128))]:
                yield replace(call, stem=f"{verb}{size}{ending}{nbi}", unit=unit)


def _element_calls() -> Iterator[Call]:
    typed = partial(Call, is_typed=True)
    yield typed("g", "src pe", _atomics.g)
    yield typed("p", "dst value pe", _atomics.p)
    yield typed("atomic_fetch", "dst pe", _atomics.fetch)
    yield typed("atomic_set", "dst value pe", _atomics.p)
    yield typed("atomic_swap", "dst value pe", partial(_atomics.update, "set", True))
    yield typed("atomic_compare_swap", "dst cond value pe", _atomics.compare_swap)
    for start, fetches in ("atomic", False), ("atomic_fetch", True):
        yield typed(f"{start}_inc", "dst pe", partial(_atomics.update, "add", fetches))
        add = partial(_atomics.update, "add", fetches)
        yield typed(f"{start}_add", "dst value pe", add, prefix="nvshmemx")  # as for floats
        for how in "add", "and", "or", "xor":
            yield typed(f"{start}_{how}", "dst value pe", partial(_atomics.update, how, fetches))


def _flag_calls() -> Iterator[Call]:
    yield Call("signal_op", "flag value op pe", _signals.signal_op, prefix="nvshmemx")
    yield Call("signal_fetch", "flag", _signals.signal_fetch)
    yield Call("signal_wait_until", "flag cmp value", _signals.signal_wait_until)
    yield Call("wait_until", "flag cmp value", _signals.wait_until, is_typed=True)
    yield Call("test", "flag cmp value", _signals.test, is_typed=True)
    for stem, verb in ("wait_until", "wait"), ("test", "test"):
        for which, indices in ("all", ""), ("any", ""), ("some", "indices"):
            parameters = f"flags count {indices} status cmp value"
            lower = partial(_signals.ask_set, f"{verb}_{which}")
            for ending in "", "_vector":
                yield Call(f"{stem}_{which}{ending}", parameters, lower, is_typed=True)


def _collective_calls() -> Iterator[Call]:
    scoped = partial(Call, is_scoped=True)
    for stem, ending in ("broadcast", "root"), ("fcollect", ""), ("alltoall", ""):
        parameters, lower = f"team dst *src count {ending}", getattr(_collectives, stem)
        yield scoped(stem, parameters, lower, is_typed=True)
        yield scoped(f"{stem}mem", parameters, lower, unit=8)
    for how in _collectives.REDUCTIONS:
        for stem in "reduce", "reducescatter":
            lower = partial(getattr(_collectives, stem), how)
            yield scoped(f"{how}_{stem}", "team dst src count", lower, is_typed=True)


CALLS = (
    *_queries_and_ordering(),
    *_transfer_calls(),
    *_element_calls(),
    *_flag_calls(),
    *_collective_calls(),
)
