"""`default_tile_context`, through which programs change cuTile's settings while they run."""

from __future__ import annotations

import os

from tilewire import _core, _kernel


class TileContextConfig:
    """A view of Tilewire's own settings."""

    __slots__ = ()  # A setting that would have no effect cannot be assigned.

    @property
    def compiler_timeout_sec(self) -> float | None:
        return _kernel.current_timeout()

    @compiler_timeout_sec.setter
    def compiler_timeout_sec(self, seconds: float | None) -> None:
        _kernel.set_current_timeout(seconds)

    @property
    def cache_dir(self) -> str | None:
        """The folder that holds the cache's own, or None if the cache is off."""
        folder = os.fsdecode(_core.cache_folder())
        return os.path.dirname(folder) if folder else None

    @cache_dir.setter
    def cache_dir(self, folder: str | os.PathLike[str] | None) -> None:
        os.environ["CUDA_TILE_CACHE_DIR"] = "off" if folder is None else os.path.abspath(folder)


class TileContext:
    def __init__(self) -> None:
        self.config = TileContextConfig()
        self.autotune_cache: object = None  # Copies of cuTile's autotuner keep their results here.
