"""Timings kept between runs: a small JSON file each, in the cache's folder.

A file that is missing, damaged or of another version only costs a measurement.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math

from tilewire import _core

_VERSION = 1


def _name_for(identity: str) -> str:
    return hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest() + ".json"


def load_samples(identity: str) -> list[float]:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        entry = json.loads(_core.read_timings(_name_for(identity)))
        samples = [float(sample) for sample in entry["samples_us"]]
        if entry["version"] == _VERSION and all(0 <= sample < math.inf for sample in samples):
            return samples
    return []


def save_samples(identity: str, samples: list[float]) -> None:
    text = json.dumps({"version": _VERSION, "samples_us": samples})
    _core.write_timings(_name_for(identity), text)
