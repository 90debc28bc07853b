"""`tilewire run`, `tilewire info` and `stand_in_for_cutile`, each in a fresh process."""

import os
import subprocess
import sys
import textwrap

import pytest

import tilewire

USES_CUTILE = """
    import cuda.tile as ct
    from cuda.tile._numeric_semantics import RoundingMode
    from cuda.tile.tune import exhaustive_search
    import tilewire

    assert ct is tilewire and RoundingMode is tilewire.RoundingMode
    assert exhaustive_search is tilewire.tune.exhaustive_search
"""
STANDS_IN = """
    import tilewire
    tilewire.stand_in_for_cutile()
"""


@pytest.fixture
def python(tmp_path):
    """Writes `files`, and runs Python among them with `site` as if it held installed packages."""

    def run(*words, files=(), status=0, **variables):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        inherited = filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))
        path = os.pathsep.join([*map(os.path.abspath, inherited), str(tmp_path / "site")])
        environment = {**os.environ, "PYTHONPATH": path, **variables}
        done = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(params=["namespace", "plain package"])
def installed(request):
    """The files of cuTile and of cuda-bindings."""
    files = {
        "site/cuda/tile/__init__.py": "",
        "site/cuda/tile/tune.py": "",
        "site/cuda/bindings.py": "version = 13",
    }
    return files if request.param == "namespace" else {**files, "site/cuda/__init__.py": ""}


@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "app.main"]])
def test_run_passes_arguments_and_status(python, program, installed):
    text = """
    import sys, cuda.bindings
    print(__name__, sys.argv[1:], cuda.bindings.version)
    sys.exit(3)
    """
    files = {**installed, "app/main.py": USES_CUTILE + text}
    done = python("-m", "tilewire", "run", *program, "-m", "--help", "a b", files=files, status=3)
    assert done.stdout == "__main__ ['-m', '--help', 'a b'] 13\n"


def test_run_shows_only_the_programs_traceback(python):
    done = python("-m", "tilewire", "run", "main.py", files={"main.py": "1 / 0"}, status=1)
    assert done.stderr.count('File "') == 1
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(("words", "message"), [([], "needs a PROGRAM"), (["no.py"], "no.py")])
def test_run_needs_a_program(python, words, message):
    assert message in python("-m", "tilewire", "run", *words, status=2).stderr


@pytest.mark.parametrize(
    "command", [["run"], ["export", "-o", "kernels.tw"]], ids=["run", "export"]
)
def test_a_missing_program_takes_one_line(python, command):
    # Beside a plain package `cuda`, `run` too runs the program in its own process.
    files = {"site/cuda/__init__.py": "", "app/__init__.py": "", "main.py": "import absent"}
    for program in [["absent.py"], ["app"], ["-m", "absent.main"], ["-m", "app"]]:
        done = python("-m", "tilewire", *command, *program, files=files, status=1)
        (line,) = done.stderr.splitlines()
        assert line.startswith(f"tilewire {command[0]}: ") and program[-1] in line
    assert 'main.py", line 1' in python("-m", "tilewire", *command, "main.py", status=1).stderr


def test_spawned_children_get_tilewire_too(python):
    child = """
    import multiprocessing

    def child():
        import cuda.tile
        print(cuda.tile.__name__)

    if __name__ == "__main__":
        import tilewire
        tilewire.stand_in_for_cutile()
        process = multiprocessing.get_context("spawn").Process(target=child)
        process.start()
        process.join()
    """
    assert python("main.py", files={"main.py": child}).stdout == "tilewire\n"


@pytest.mark.parametrize("first", ["pass", "import cuda.bindings", "import cuda.tile.tune"])
def test_stands_in_after_any_import(python, installed, first):
    text = f"    {first}{STANDS_IN * 2}{USES_CUTILE}    import cuda.bindings"
    done = python("main.py", files={**installed, "main.py": text})
    assert ("still use cuTile" in done.stderr) == ("tile" in first)


def test_does_not_take_the_name_unasked(python, installed):
    text = "import tilewire, cuda.tile; assert cuda.tile is not tilewire"
    python("-c", text, files=installed)


def test_private_names_without_a_counterpart_are_import_errors(python):
    text = """
    import pytest

    with pytest.raises(ImportError):
        import cuda.tile._ir.ops
    with pytest.raises(ImportError):
        from cuda.tile._compile import compile_tile
    """
    python("main.py", files={"main.py": STANDS_IN + text})


def test_info_says_why_there_is_no_gpu(python):
    report = python("-m", "tilewire", "info", TILEWIRE_LIBCUDA="/missing/libcuda.so").stdout
    assert tilewire.__version__ in report
    assert "/missing/libcuda.so" in report


def test_info_lists_the_gpu(python, gpu):
    assert "GPU 0" in python("-m", "tilewire", "info").stdout
