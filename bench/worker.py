"""Runs rows for the supervisor. Each event that it prints, but two, names a method of `Report`."""

import dataclasses
import gc
import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from bench import mode
from bench.groups import GROUPS
from bench.places import PLACES, Place
from bench.row import Row, Unavailable, summary_of
from bench.supervisor import MARK, Job


def outcome_of(measure: Callable[[], Row]) -> dict[str, Any]:
    """A row that raises, as one with a wrong result does, has no figures."""
    try:
        return dataclasses.asdict(measure())
    except Unavailable as reason:
        return {"skipped": str(reason)}
    except Exception as error:
        traceback.print_exc()
        return {"error": summary_of(error)}


def work(job: Job, place: Place) -> None:
    def emit(*event: object) -> None:
        if place.is_root():
            print(MARK + json.dumps(event), flush=True)

    def is_chosen(name: str) -> bool:
        matches = [text.lower() in name.lower() for text in job.patterns]
        return name not in job.done and (not matches or any(matches))

    try:
        machine = place.describe(must_run=not (mode.REHEARSAL or job.only_lists))
    except Unavailable as reason:
        for group in job.groups:
            emit("skip", group, str(reason))
        return emit("end")
    if not job.only_lists:
        emit("describe", machine)

    for group in job.groups:
        try:
            rows = importlib.import_module(f"bench.groups.{group}").ROWS
        except Exception as error:
            if (name := f"loading the group {group}") not in job.done:
                traceback.print_exc()
                emit("begin", group, name)
                emit("add", group, name, {"error": summary_of(error)})
            continue
        for name in filter(is_chosen, rows):
            if job.only_lists:
                emit("name", group, name)
                continue
            emit("begin", group, name)
            place.seed()
            outcome = outcome_of(rows[name])
            emit("add", group, name, outcome)
            gc.collect()  # A graph that was destroyed during a later capture would spoil that.
            if not place.recover(has_failed="error" in outcome):
                os._exit(1)
    return emit("end")


if __name__ == "__main__":
    given = Job(**json.loads(sys.argv[1]))
    work(given, PLACES[GROUPS[given.groups[0]].place]())
