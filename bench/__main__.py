"""Checks Tilewire's results, times it interleaved with its peers, and prints the ratios."""

import argparse
import importlib.util
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import plot, supervisor
from bench.groups import GROUPS, WIDEST_NAME
from bench.report import Report


def parse_options(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="groups:\n"
        + "\n".join(f"  {name:<{WIDEST_NAME}}  {g.subject}" for name, g in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help="by default, all that this machine can run")
    add("-k", action="append", metavar="TEXT", help="only rows whose name holds TEXT; may repeat")
    add("--list", action="store_true", help="name the rows, and run none")
    add("--json", type=Path, metavar="FILE", help="keep the results here, as they come")
    add("--plot", type=Path, metavar="FILE", help="draw the ratios; needs matplotlib")
    add("--rehearse", action="store_true", help="check tiny shapes on the CPU, with no figures")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for a row; 120 by default")
    add("--mpirun", default="mpirun --bind-to core", metavar="COMMAND", help="for the mpi group")
    options = parser.parse_args(words)
    if unknown := [name for name in options.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}; choose among {', '.join(GROUPS)}")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib")
    for path in filter(None, [options.json, options.plot]):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return options


def main(words: Sequence[str] | None = None) -> int:
    options = parse_options(words)
    report = Report(options.json, options.rehearse)
    groups = list(dict.fromkeys(options.groups or GROUPS))
    job = supervisor.Job(groups, options.k or [], options.rehearse, options.list)
    supervisor.run(job, report, shlex.split(options.mpirun), options.timeout)
    report.finish()
    if options.plot and not (options.list or options.rehearse):
        plot.draw(report.contents, options.plot)
    if not report.rows and not report.listed:
        print("No row was run.", file=sys.stderr)
        return 1
    return int(report.has_failures or bool(options.groups and report.skipped))


if __name__ == "__main__":
    sys.exit(main())
