"""Timings kept between runs: a small JSON file each, in the cache's folder.

A file that is missing, damaged or of another version only costs a measurement.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
from pathlib import Path

from tilewire import _core
from tilewire._files import replacing

_VERSION = 1


def _path_for(identity: str) -> Path | None:
    folder = os.fsdecode(_core.cache_folder())
    digest = hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()
    return Path(folder, "tuning", f"{digest}.json") if folder else None


def load_samples(identity: str) -> list[float]:
    if path := _path_for(identity):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            entry = json.loads(path.read_bytes())
            samples = [float(sample) for sample in entry["samples_us"]]
            if entry["version"] == _VERSION and all(0 <= sample < math.inf for sample in samples):
                return samples
    return []


def save_samples(identity: str, samples: list[float]) -> None:
    if path := _path_for(identity):
        with contextlib.suppress(OSError, ValueError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_text(json.dumps({"version": _VERSION, "samples_us": samples}))
