"""Draws a bar for each row's ratio."""

import argparse
import json
from pathlib import Path
from typing import Any

MET, MISSED, NO_TARGET = "#2a7ab9", "#d9822b", "#999999"


def hardest(row: dict[str, Any]) -> dict[str, Any] | None:
    """The comparison that is furthest from its target, or else the fastest peer's."""
    timed = [peer for peer in row.get("comparisons", []) if "ratio" in peer]
    aimed = [peer for peer in timed if peer["target"]]
    return min(aimed or timed, key=lambda peer: peer["ratio"] / (peer["target"] or 1), default=None)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = [(row["name"], peer) for row in results["rows"] if (peer := hardest(row))]
    figure = Figure((13, 1.5 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    widest = min(max([1, *(peer["ratio"] for _, peer in bars)]), 3)
    for place, (_, peer) in enumerate(bars):
        ratio, target = peer["ratio"], peer["target"]
        colour = NO_TARGET if target is None else MET if ratio >= target else MISSED
        axes.barh(place, min(ratio, widest), color=colour)
        if target is not None:
            axes.plot([target] * 2, [place - 0.4, place + 0.4], color="black")
        axes.text(1.1 * widest, place, f"{ratio:.2f}  {peer['peer']}", va="center", size=8)
    axes.set_yticks(range(len(bars)), [name for name, _ in bars], size=8)
    axes.set(xlim=(0, 1.7 * widest), ylim=(max(len(bars), 1) - 0.4, -0.6))
    axes.set_xlabel("the peer's time over Tilewire's; a black mark is the target")
    axes.axvline(1, color="grey", linewidth=0.5)
    figure.suptitle("; ".join(results["machine"]), size=9, wrap=True)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    options = parser.parse_args()
    draw(json.loads(options.results.read_text()), options.plot)
