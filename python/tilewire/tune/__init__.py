"""Finds the fastest configuration of a kernel by timing each one."""

from tilewire.tune._results import Measurement, TuningResult
from tilewire.tune._search import exhaustive_search

__all__ = ["Measurement", "TuningResult", "exhaustive_search"]
