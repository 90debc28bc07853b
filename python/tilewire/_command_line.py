"""The `tilewire` command."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
import traceback
from pathlib import Path

from tilewire import __version__, _core, _export
from tilewire._environment import report
from tilewire._files import require_writable
from tilewire._stand_in import PATH_ENTRY, stand_in_for_cutile
from tilewire._timeline import merge, name_run, record_if_asked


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
    export = commands.add_parser(
        "export",
        help="run a program, and write the kernels that it launches into a file for C++",
        usage="tilewire export [-h] -o FILE [--arch ARCH] [--kernel NAME] (PROGRAM | -m MODULE) "
        "[ARGUMENT ...]",
    )
    export.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    export.add_argument("--arch", action="append", help='"sm_90a" unless given; "cpu" for no cubin')
    export.add_argument("--kernel", action="append", metavar="NAME", help="all unless given")
    for command in (run, export):
        command.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
        command.add_argument(
            "words", nargs=argparse.REMAINDER, help="the program and its arguments"
        )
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
        parser.error(f"{options.command} needs a PROGRAM, or -m MODULE")
    elif options.command == "export":
        _export_program(options)
    else:
        if options.check:
            os.environ["TILEWIRE_CHECK"] = "1"
        if options.seed is not None:
            os.environ["TILEWIRE_SEED"] = str(options.seed)
        if options.trace is not None:
            _ask_for_trace(options.trace.absolute())
        _run(options.words, as_module=options.m)


def _ask_for_trace(path: Path) -> None:
    try:
        require_writable(path)
    except ValueError as error:
        sys.exit(f"tilewire run: {error}")
    os.environ["TILEWIRE_TRACE"] = str(path)
    name_run()  # Here, since the program may leave it to its children to import Tilewire.


def _run(words: list[str], as_module: bool) -> None:
    paths = [PATH_ENTRY, *filter(None, [os.getenv("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # Child processes inherit the stand-in.
    installed = importlib.util.find_spec("cuda")
    if installed is None or installed.origin is None:
        # Become Python itself, so that `__main__`, tracebacks and the exit status are its own.
        os.execv(sys.executable, [sys.executable, *["-m"] * as_module, *words])

    # Older releases of cuda-python make `cuda` a plain package, which no path can add to.
    record_if_asked()
    _run_here("run", words, as_module)


def _export_program(options: argparse.Namespace) -> None:
    path = options.output.absolute()
    archs = [arch for arch in options.arch or _export.DEFAULT_ARCHS if arch != "cpu"]
    try:
        require_writable(path)
        for arch in archs:
            _core.Target(arch)
    except ValueError as error:
        sys.exit(f"tilewire export: {error}")
    with _export.noting_launches() as launches:
        try:
            _run_here("export", options.words, options.m)
        except SystemExit as ending:
            if ending.code:
                raise
    names = {launch.name for launch in launches}
    if not names:
        sys.exit("tilewire export: the program launched no kernel")
    if missing := set(options.kernel or ()) - names:
        sys.exit(f"tilewire export: it launched {', '.join(sorted(names))}, but not {min(missing)}")
    chosen = [launch for launch in launches if launch.name in (options.kernel or names)]
    try:
        _export.write(path, chosen, archs)
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"tilewire export: {error}")
    print(f"Wrote {', '.join(sorted(options.kernel or names))} to {path}", file=sys.stderr)


def _run_here(command: str, words: list[str], as_module: bool) -> None:
    stand_in_for_cutile()
    sys.argv = words
    sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(words[0]))
    try:
        if as_module:
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except (ImportError, OSError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_globals.get("__name__") not in (__name__, "runpy") for frame, _ in frames):
            raise  # The program has started, so the error is its own.
        sys.exit(f"tilewire {command}: {error}")
