"""Whether a world is checked or seeded: by its own options, or by those of `tilewire run`."""

from __future__ import annotations

import dataclasses
import os

from tilewire import _core

CHECK_VARIABLE = "TILEWIRE_CHECK"


@dataclasses.dataclass(frozen=True)
class Supervision:
    check: bool = False
    seed: int | None = None

    @staticmethod
    def of(check: bool, seed: int | None) -> Supervision:
        """The options of one world, with those of the environment where it gives none."""
        return Supervision(check or os.environ.get(CHECK_VARIABLE, "0") not in ("", "0"), seed)

    def device(self, asked: str | None, spans_processes: bool = False) -> str | None:
        """The device to use in place of the one that the program `asked` for."""
        if self.check and asked == "cuda":
            raise ValueError('The checker runs on the CPU, so device must be "cpu" or None')
        if self.check and spans_processes:
            raise ValueError(
                "The checker needs all PEs in one process: run the program without its launcher, "
                "and give comm.run an n_pes"
            )
        return "cpu" if self.check else asked

    def attach(self, world: _core.World) -> None:
        """Comes before any PE enters `world`."""
        if self.check or self.seed is not None:
            raise NotImplementedError("Tilewire has no checker yet")
