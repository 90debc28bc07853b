"""Includes and imports point one way, as the table in docs/architecture.md has it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
from folders import ROOT

PACKAGE = ROOT / "python" / "tilewire"

BACK_ENDS = {"cpu", "cuda", "device"}

# What each part may include. Every part of the host also has `shared`.
USES = {
    "device": set(),
    "shared": set(),
    "support": set(),
    "ir": {"support"},
    "passes": {"support", "ir"},
    "trace": {"support", "ir"},
    "driver": {"support"},
    "sync": {"support", "ir", "trace"},
    "cpu": {"support", "ir", "passes", "trace", "sync"},
    "cuda": {"support", "ir", "passes", "trace", "device"},
    "comm": {"support", "ir", "driver", "sync", "device"},
    "runtime": {"support", "ir", "passes", "trace", "driver", "sync", "comm", *BACK_ENDS},
    "public": set(),
    "api": {"support", "ir", "passes", "driver", "comm", "runtime", "public"},
    "bindings": {"support", "ir", "passes", "driver", "cpu", "comm", "runtime"},
}


def part_of(file):
    top, folder, *rest = file.relative_to(ROOT).parts
    if top != "include":
        return folder
    if rest[0] == "device":
        return "device"
    return "shared" if rest[0] in ("dtype.h", "error.h", "place.h") else "public"


def included_by(file):
    for name in re.findall(r'^#include "(.*)"', file.read_text(), re.MULTILINE):
        places = (folder / name for folder in (file.parent, ROOT / "src", ROOT / "include"))
        yield from filter(Path.exists, places)


@pytest.mark.parametrize("folder", ["include", "src", "python/bindings"])
def test_a_part_includes_only_those_below_it(folder):
    files = [f for f in (ROOT / folder).rglob("*") if f.suffix in (".h", ".cpp", ".cuh")]
    pairs = [(file, header) for file in files for header in included_by(file)]
    assert pairs

    def allowed(part):
        return USES[part] | {part} | (set() if part == "device" else {"shared"})

    assert [pair for pair in pairs if part_of(pair[1]) not in allowed(part_of(pair[0]))] == []


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("sync/*", r"\b(cpu|cuda|comm)(::| \{)"),
        ("comm/**/*.*", r"\b(cpu|cuda)(::| \{)"),
        ("cpu/**/*.*", r"\b(cuda|comm)(::| \{)"),
        ("comm/*.*", r'"(comm/gpu|comm/processes|driver)/'),
        ("comm/heap/*", r'"(comm/gpu/|comm/processes/|driver/|comm/world\.h)|[.>]world\b'),
        ("comm/gpu/*", r'"comm/processes/'),
        ("comm/processes/*", r'"comm/(gpu/|world\.h)'),
    ],
)
def test_a_folder_does_not_name_its_siblings_or_its_users(files, forbidden):
    """A forward declaration would get past the includes, and so would a folder within comm/."""
    texts = {file: file.read_text() for file in (ROOT / "src").glob(files)}
    assert texts
    assert [file for file, text in texts.items() if re.search(forbidden, text)] == []


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield from re.findall(r"^tilewire\.(\w+)", stem + alias.name)


def test_the_python_modules_form_no_circle():
    uses = {}
    for file in PACKAGE.rglob("*.py"):
        module = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        uses.setdefault(module, set()).update(set(imported_by(file)) - {module})
    order = list(graphlib.TopologicalSorter(uses).static_order())
    assert order.index("_language") < order.index("_frontend") < order.index("ops")
