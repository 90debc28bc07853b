"""Checks Tilewire's results, times it in turns with a peer, and prints the ratios."""

import argparse
import dataclasses
import importlib.util
import json
import os
import platform
import sys
import tempfile
import traceback

FORMAT_VERSION = 1
LINE = "{:<34} {:>11} {:>11}  {:<16} {:>6}  {}"


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("also", nargs="?", choices=["cpu"], help="add the CPU rows")
    parser.add_argument(
        "-k", action="append", metavar="TEXT", help="only rows whose name holds TEXT; may repeat"
    )
    parser.add_argument("--json", metavar="FILE", help="write the JSON here, not after the table")
    return parser.parse_args()


def has_gpu():
    return (
        importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()
    )


def spell_time(seconds):
    for unit, size in [("s", 1), ("ms", 1e-3)]:
        if seconds >= size:
            return f"{seconds / size:.3f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def run_row(name, measure):
    """A row that fails, or gives a wrong result, has no figures. The others still run."""
    try:
        row = measure()
    except Exception as error:
        traceback.print_exc()
        print(f"{name:<34} FAILED: {type(error).__name__}", flush=True)
        return {"name": name, "error": f"{type(error).__name__}: {error}"}
    ratio = row.peer_s / row.ours_s
    notes = ", ".join(f"{key} {value}" for key, value in row.notes.items())
    times = map(spell_time, (row.ours_s, row.peer_s))
    print(LINE.format(name, *times, row.peer, f"{ratio:.3f}", notes), flush=True)
    return {"name": name, "ratio": ratio, **dataclasses.asdict(row)}


def main(options):
    suites = []
    if has_gpu():
        suites.append(importlib.import_module("bench.gpu"))
    else:
        print("No GPU rows: they need a GPU, and PyTorch built for CUDA.")
    if options.also:
        suites.append(importlib.import_module("bench.cpu"))
    rows = {
        name: measure
        for suite in suites
        for name, measure in suite.ROWS.items()
        if not options.k or any(text.lower() in name.lower() for text in options.k)
    }
    if not rows:
        sys.exit("No row to run. `python -m bench cpu` adds those that need no GPU.")

    machine = [f"Python {platform.python_version()}", *(suite.describe() for suite in suites)]
    print("; ".join(machine), "\nA ratio is the peer's time over ours: above 1, we are faster.\n")
    print(LINE.format("", "Tilewire", "peer", "", "ratio", ""))
    results = [run_row(name, measure) for name, measure in rows.items()]

    report = json.dumps({"version": FORMAT_VERSION, "machine": machine, "rows": results})
    if options.json:
        with open(options.json, "w") as file:
            print(report, file=file)
    else:
        print(f"\n{report}")
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as caches:  # Compile times are from cold.
        os.environ["CUDA_TILE_CACHE_DIR"] = os.path.join(caches, "tilewire")
        os.environ["TRITON_CACHE_DIR"] = os.path.join(caches, "triton")
        os.environ["CUDA_CACHE_DISABLE"] = "1"
        # The rows with several PEs are defined on partitions of one GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        sys.exit(main(parse_options()))
