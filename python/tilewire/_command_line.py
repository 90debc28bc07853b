"""The `tilewire` command."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys

from tilewire import __version__
from tilewire._environment import report
from tilewire._stand_in import PATH_ENTRY, stand_in_for_cutile


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilewire", description="Tile kernels on GPUs and CPUs.")
    parser.add_argument("--version", action="version", version=f"tilewire {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show what this machine offers, and why anything is missing")
    run = commands.add_parser(
        "run",
        help="run a program with `import cuda.tile` giving Tilewire",
        usage="tilewire run [-h] (PROGRAM | -m MODULE) [ARGUMENT ...]",
    )
    run.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("words", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def main() -> None:
    parser = _make_parser()
    options = parser.parse_args()
    if options.command == "info":
        print(report())
    elif not options.words:
        parser.error("run needs a PROGRAM, or -m MODULE")
    else:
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
    sys.argv = words
    sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(words[0]))
    if as_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")
