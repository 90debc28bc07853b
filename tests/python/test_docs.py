"""The documentation's complete programs run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
COMPLETE = ["cluster", "communication", "export", "jax", "ops", "tuning"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in COMPLETE)])
def test_the_first_program_runs(page, tmp_path, monkeypatch, capsys):
    program = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    if "import jax" in program:
        pytest.importorskip("jax", reason="needs JAX")
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(program)
    runpy.run_path(str(tmp_path / "program.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed
    for promised in re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE):
        assert promised in printed


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)", (ROOT / page).read_text())
    assert [name for name in targets if not (ROOT / page).parent.joinpath(name).exists()] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in (ROOT / "README.md").read_text()] == []
