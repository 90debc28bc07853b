"""Draws a trace of `ct.timeline` as a picture, with a row for each worker's consumers."""

import argparse
import json
from pathlib import Path
from typing import Any

COLOURS = {"compute": "#2a7ab9", "put": "#d9822b", "signal": "#000000", "stall": "#c23b3b"}
LABELS = {"stall": "exposed wait"}
MOST_ARROWS = 12


def draw(events: list[dict[str, Any]], pes: list[int], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import ConnectionPatch, Patch

    def row_of(event: dict[str, Any]) -> int:
        return (event["tid"] - 1) // 2

    events = [event for event in events if event["pid"] in pes]
    figure = Figure((11, 0.8 + 2.6 * len(pes)), layout="constrained")
    panels = dict(
        zip(pes, figure.subplots(len(pes), sharex=True, squeeze=False)[:, 0], strict=True)
    )
    for kind, colour in COLOURS.items():
        for pe, axes in panels.items():
            spans = [
                e for e in events if (e["pid"], e.get("cat"), e.get("tid", 0) % 2) == (pe, kind, 1)
            ]
            rows, starts, lengths = (
                [f(e) for e in spans] for f in (row_of, lambda e: e["ts"], lambda e: e["dur"])
            )
            edge = 0.4 if kind == "compute" else 0
            axes.barh(rows, lengths, left=starts, color=colour, edgecolor="white", linewidth=edge)
            axes.set(ylabel=f"PE {pe}'s workers")
            axes.yaxis.set_inverted(True)

    starts = {e["id"]: e for e in events if e["ph"] == "s"}
    arrows = {
        starts[e["id"]]["ts"]: (starts[e["id"]], e)
        for e in events
        if e["ph"] == "f" and e["id"] in starts and starts[e["id"]]["pid"] != e["pid"]
    }
    for ends in [*arrows.values()][:MOST_ARROWS]:
        points = [(e["ts"], row_of(e)) for e in ends]
        frames = [panels[e["pid"]].transData for e in ends]
        figure.add_artist(ConnectionPatch(*points, *frames, arrowstyle="->", linewidth=0.7))
    panels[pes[-1]].set_xlabel("microseconds")
    keys = [Patch(color=colour, label=LABELS.get(kind, kind)) for kind, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.plot_timeline", description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--pes", type=int, nargs="+", default=[0, 1], help="0 and 1 by default")
    options = parser.parse_args()
    draw(json.loads(options.trace.read_text())["traceEvents"], options.pes, options.picture)
