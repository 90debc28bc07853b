"""Where a process's trace goes, and how it joins those of other processes."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from tilewire._files import require_writable
from tilewire._timeline import trace_file
from tilewire._timeline.spans import Recorded, side_by_side, united
from tilewire.comm._launchers import find_place


class Destination:
    """A trace of the same `run` that is there already is added to, and any other is replaced."""

    def __init__(self, path: Path, run: str | None = None, may_be_a_pe: bool = True) -> None:
        require_writable(path)
        place = find_place() if may_be_a_pe else None
        self.path = self._own = path
        self._run = run
        self._parts: list[Path] = []
        if place is not None and place.n_pes > 1:
            self._parts = [path.with_suffix(f".pe{pe}{path.suffix}") for pe in range(place.n_pes)]
            self._own = self._parts[place.pe]
            self._own.unlink(missing_ok=True)  # so that no peer merges that of an earlier job

    def save(self, recorded: Recorded) -> Recorded | None:
        """Gives all that the file now holds, or None if that is left to another process."""
        if self._parts:
            trace_file.write(self._own, recorded)
        with _locked(self.path.parent):
            if self._parts:
                try:
                    if not all(part.exists() for part in self._parts):
                        return None
                    recorded = united([trace_file.read(part) for part in self._parts])
                except FileNotFoundError:
                    return None  # Another machine has merged them meanwhile.
            if self._run is not None and trace_file.is_of_run(self.path, self._run):
                recorded = side_by_side(trace_file.read(self.path), recorded)
            trace_file.write(self.path, recorded, self._run)
            for part in self._parts:
                part.unlink(missing_ok=True)
        return recorded


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder, since the file is replaced whole. Some file systems have no locks."""
    with contextlib.ExitStack() as scopes:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            scopes.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
