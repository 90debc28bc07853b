"""Carries messages between processes through a key-value store of torch.distributed."""

from __future__ import annotations

import collections
import contextlib
import datetime
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from tilewire import _core
from tilewire._errors import CommError
from tilewire._interop import is_instance

_LONGEST_VALUE = 4 << 20  # torch's server refuses 8 MiB
_SHORTEST_REST, _LONGEST_REST = 1e-4, 5e-3  # seconds between two looks
_LINGER_SECONDS = 2.0

_launcher_stores: dict[tuple[str, int], Any] = {}


def attempt() -> str:
    """The prefix of our keys. Under torchrun a store outlives even the processes."""
    return f"tilewire/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def of_launcher(pe: int, timeout: float) -> Any:
    """The store at MASTER_ADDR, which torchrun serves, or else PE 0."""
    from torch import distributed

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if address not in _launcher_stores:
        try:
            _launcher_stores[address] = distributed.TCPStore(
                *address,
                is_master=pe == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
                timeout=datetime.timedelta(seconds=min(timeout, 1e6)),
                wait_for_workers=False,
                multi_tenant=True,
            )
        except RuntimeError as error:
            where = "{}:{}".format(*address)
            raise CommError(f"PE {pe} cannot reach the store of PE 0's machine, {where}") from error
    return _launcher_stores[address]


def of_group(group: Any) -> Any:
    if is_instance(group, "torch.distributed", "Store"):
        return group
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_process_group_store(group)


@contextlib.contextmanager
def network_over(store: Any, job: _core.Job) -> Iterator[_core.Network]:
    carrier = _Carrier(store, job)
    thread = threading.Thread(target=carrier.run, name="Tilewire's store", daemon=True)
    thread.start()
    try:
        yield carrier.relay
    finally:
        carrier.stopped = True
        thread.join(job.timeout_seconds + _LINGER_SECONDS)


class _Carrier:
    """Each PE has a counter, from which a sender draws the key for its next piece."""

    def __init__(self, store: Any, job: _core.Job) -> None:
        self.relay = _core.Relay("torch.distributed's store")
        self.stopped = False
        self._store, self._pe, self._n_pes = store, job.pe, job.n_pes
        world = store.add(f"{attempt()}/worlds of {job.pe}", 1)  # A store outlives a world.
        self._key = f"{attempt()}/{world}/{{}}/{{}}".format
        self._taken = 0
        self._pieces: dict[int, list[bytes]] = collections.defaultdict(list)

    def run(self) -> None:
        try:
            rest = _SHORTEST_REST
            while not (self.stopped or self.relay.closed):
                moved = self._send() | self._receive()
                rest = _SHORTEST_REST if moved else min(1.2 * rest, _LONGEST_REST)
                time.sleep(rest)
            self._send()
            self._linger()
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            self.relay.break_down(f"PE {self._pe} has lost torch.distributed's store: {reason}")

    def _send(self) -> bool:
        letters = self.relay.take_outgoing()
        for pe, letter in letters:
            for start in range(0, len(letter), _LONGEST_VALUE):
                end = start + _LONGEST_VALUE
                number = self._store.add(self._key(pe, "count"), 1)
                label = bytes([self._pe, end >= len(letter)])
                self._store.set(self._key(pe, number), label + letter[start:end])
        return bool(letters)

    def _receive(self) -> bool:
        numbers = range(self._taken + 1, self._store.add(self._key(self._pe, "count"), 0) + 1)
        for self._taken in numbers:
            key = self._key(self._pe, self._taken)
            value = self._store.get(key)
            sender, is_last = value[:2]
            self._pieces[sender].append(value[2:])
            if is_last:
                self.relay.deliver(sender, b"".join(self._pieces.pop(sender)))
            self._store.delete_key(key)
        return bool(numbers)

    def _linger(self) -> None:
        """The store may end with PE 0's process, and the others have yet to read its last words."""
        key = self._key("all", "left")
        left = self._store.add(key, 1)
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._pe == 0 and left < self._n_pes and time.monotonic() < deadline:
            time.sleep(_LONGEST_REST)
            left = self._store.add(key, 0)
