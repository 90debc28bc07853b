"""Writes a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def require_writable(path: Path) -> None:
    """For refusing a bad path before the work, and not after."""
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot write {path}: it is not a plain file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: its folder is missing or read-only")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` if the block succeeds."""
    require_writable(path)
    path = path.resolve()
    draft = path.with_name(f".tilewire-{os.urandom(6).hex()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
