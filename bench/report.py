"""The table and the JSON file. Both hold every row as soon as it ends."""

import collections
import json
import platform
import statistics
from pathlib import Path
from typing import Any

from bench.groups import WIDEST_NAME

FORMAT_VERSION = 2
LINE = "  {:<36} {:>10} {:>7} {:>7}  {}"


def spell_time(seconds: float) -> str:
    for unit, size in [("s", 1), ("ms", 1e-3)]:
        if seconds >= size:
            return f"{seconds / size:.3f} {unit}"
    return f"{seconds * 1e6:.2f} us"


def say(text: str) -> None:
    print(text.rstrip(), flush=True)


def say_ratio(name: str, time: str, ratio: float, target: float | None) -> None:
    verdict = "" if target is None else "met" if ratio >= target else "MISSED"
    say(LINE.format(name, time, f"{ratio:.3f}", "" if target is None else f"{target:.3f}", verdict))


def first_line(error: str) -> str:
    return " ".join(error.split())[:200]


class Report:
    def __init__(self, path: Path | None, is_rehearsal: bool) -> None:
        self.rows: list[dict[str, Any]] = []
        self.skipped: dict[str, str] = {}
        self.listed = 0
        self._path = path
        self._is_rehearsal = is_rehearsal
        self._machine = [f"Python {platform.python_version()}"]

    @property
    def contents(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "rehearsal": self._is_rehearsal,
            "machine": self._machine,
            "skipped": self.skipped,
            "rows": self.rows,
            "means": self._means(),
        }

    @property
    def has_failures(self) -> bool:
        return bool(self._failures())

    def describe(self, machine: str) -> None:
        if machine in self._machine:
            return
        self._machine.append(machine)
        say(machine)
        if not self._is_rehearsal:
            say(LINE.format("", "time", "ratio", "target", "(the peer's time over ours)"))

    def skip(self, group: str, reason: str) -> None:
        if group not in self.skipped:
            self.skipped[group] = reason
            say(f"Skipped the group {group}: it {reason}")
            self._save()

    def name(self, group: str, name: str) -> None:
        self.listed += 1
        say(f"{group:<{WIDEST_NAME}}  {name}")

    def add(self, group: str, name: str, outcome: dict[str, Any]) -> None:
        row = {"group": group, "name": name, **outcome}
        if "error" in row:
            say(f"{name}: FAILED: {first_line(row['error'])}")
        elif "skipped" in row:
            say(f"{name}: skipped: it {row['skipped']}")
        elif self._is_rehearsal:
            failed = [peer for peer in row["comparisons"] if peer["error"]]
            row = {"group": group, "name": name, "comparisons": failed}
            say(f"{name}: right")
        else:
            notes = ", ".join(f"{key} {value}" for key, value in row["notes"].items())
            say(f"{name}\n  {'Tilewire':<36} {spell_time(row['seconds']):>10}  {notes}")
        for peer in row.get("comparisons", []):
            if peer["error"]:
                say(f"  {peer['peer']}: FAILED: {first_line(peer['error'])}")
            else:
                peer["ratio"] = peer["seconds"] / row["seconds"]
                say_ratio(peer["peer"], spell_time(peer["seconds"]), peer["ratio"], peer["target"])
        self.rows.append(row)
        self._save()

    def finish(self) -> None:
        if means := self._means():
            say("Geometric means, each row against its fastest peer")
        for mean in means:
            say_ratio(f"{mean['name']}, {mean['rows']} rows", "", mean["ratio"], mean["target"])
        if self.rows:
            failures = self._failures()
            say("\n  ".join([f"Rows: {len(self.rows)}. Failed: {len(failures)}.", *failures]))
        self._save()

    def _failures(self) -> list[str]:
        return [
            row["name"]
            for row in self.rows
            if "error" in row or any(peer["error"] for peer in row.get("comparisons", []))
        ]

    def _means(self) -> list[dict[str, Any]]:
        families = collections.defaultdict(list)
        for row in self.rows:
            ratios = [peer["ratio"] for peer in row.get("comparisons", []) if "ratio" in peer]
            if row.get("family") and ratios:
                families[tuple(row["family"])].append(min(ratios))
        mean = statistics.geometric_mean
        return [
            {"name": name, "rows": len(ratios), "ratio": mean(ratios), "target": target}
            for (name, target), ratios in families.items()
        ]

    def _save(self) -> None:
        if self._path is not None:
            self._path.write_text(json.dumps(self.contents, indent=1) + "\n")
