"""The `tilewire` command."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from tilewire import __version__
from tilewire._environment import report
from tilewire._stand_in import PATH_ENTRY, stand_in_for_cutile
from tilewire._timeline import merge, record_if_asked


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilewire", description="Tile kernels on GPUs and CPUs.")
    parser.add_argument("--version", action="version", version=f"tilewire {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show what this machine offers, and why anything is missing")
    run = commands.add_parser(
        "run",
        help="run a program with `import cuda.tile` giving Tilewire",
        usage="tilewire run [-h] [--check] [--seed N] [--trace FILE] (PROGRAM | -m MODULE) "
        "[ARGUMENT ...]",
    )
    run.add_argument("--check", action="store_true", help="look for races, on the CPU")
    run.add_argument("--seed", type=_seed, metavar="N", help="shuffle blocks and delay puts")
    run.add_argument("--trace", type=Path, metavar="FILE", help="write a timeline for Perfetto")
    run.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("words", nargs=argparse.REMAINDER, help="the program and its arguments")
    merging = commands.add_parser("merge", help="make one trace of those of several processes")
    merging.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    merging.add_argument("parts", type=Path, nargs="+", metavar="TRACE")
    return parser


def _seed(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**64):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer below 2**64")
    return int(text)


def main() -> None:
    parser = _make_parser()
    options = parser.parse_args()
    if options.command == "info":
        print(report())
    elif options.command == "merge":
        try:
            print(merge(options.output, options.parts))
        except (OSError, ValueError) as error:
            sys.exit(f"tilewire merge: {error}")
    elif not options.words:
        parser.error("run needs a PROGRAM, or -m MODULE")
    else:
        if options.check:
            os.environ["TILEWIRE_CHECK"] = "1"
        if options.seed is not None:
            os.environ["TILEWIRE_SEED"] = str(options.seed)
        if options.trace is not None:
            os.environ["TILEWIRE_TRACE"] = str(options.trace.absolute())
        _run(options.words, as_module=options.m)


def _run(words: list[str], as_module: bool) -> None:
    paths = [PATH_ENTRY, *filter(None, [os.getenv("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # Child processes inherit the stand-in.
    installed = importlib.util.find_spec("cuda")
    if installed is None or installed.origin is None:
        # Become Python itself, so that `__main__`, tracebacks and the exit status are its own.
        os.execv(sys.executable, [sys.executable, *["-m"] * as_module, *words])

    # Older releases of cuda-python make `cuda` a plain package, which no path can add to.
    stand_in_for_cutile()
    record_if_asked()
    sys.argv = words
    sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(words[0]))
    if as_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")
