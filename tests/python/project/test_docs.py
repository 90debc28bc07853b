"""The documentation's complete programs run, and its links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import cpp_programs
import pytest
from folders import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
COMPLETE = [
    "cluster",
    "communication",
    "export",
    "fast-kernels",
    "jax",
    "nvshmem",
    "ops",
    "pytorch",
    "scheduler",
    "torch-distributed",
    "tuning",
]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


FIRST = {page: blocks(page)[0] for page in ["README.md", *(f"docs/{name}.md" for name in COMPLETE)]}
TUTORIAL = {f"step {i}": program for i, program in enumerate(blocks("docs/tutorial.md"), 1)}
CHANNELS = {f"channel {i}": program for i, program in enumerate(blocks("docs/channels.md"), 1)}
PROGRAMS = FIRST | TUTORIAL | CHANNELS | {"a torch operator": blocks("docs/pytorch.md")[2]}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_complete_program_runs(name, tmp_path, monkeypatch, capsys):
    program = PROGRAMS[name]
    if "import jax" in program:
        pytest.importorskip("jax", reason="needs JAX")
    if "import torch" in program:
        pytest.importorskip("torch", reason="needs PyTorch")
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(program)
    runpy.run_path(str(tmp_path / "program.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed
    for promised in re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE):
        assert promised in printed


@pytest.mark.parametrize(
    ("right", "wrong", "error"),
    [
        ("queue.receive(block)", "block", "RaceError"),
        ("queue.send(block, total)", "", "DeadlockError"),
    ],
)
def test_the_tutorials_bugs_are_found(right, wrong, error, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(TUTORIAL["step 2"].replace(right, wrong))
    command = [sys.executable, "-m", "tilewire", "run", "--check", program]
    assert error in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_cpp_program_runs(tmp_path):
    source = tmp_path / "program.cpp"
    source.write_text(blocks("docs/cpp.md", "cpp")[0])
    program = cpp_programs.build(source, tmp_path / "program")
    assert subprocess.check_output(program, text=True) == "6\n" * 4


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)", (ROOT / page).read_text())
    assert [name for name in targets if not (ROOT / page).parent.joinpath(name).exists()] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in (ROOT / "README.md").read_text()] == []
