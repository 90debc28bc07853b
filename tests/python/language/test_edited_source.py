"""A kernel is compiled as it was imported, whatever has become of its files."""

import __future__

import ast
import importlib
import importlib.machinery
import sys

import numpy as np
import pytest

import tilewire as ct
from tilewire import ops

HELPERS = """\
def scale(x):
    return x * 2
negate = lambda x: x * -1
"""
KERNELS = """\
import tilewire as ct
import edited_helpers

def make():
    @ct.kernel
    def kernel(x):
        ct.store(x, 0, later(edited_helpers.scale(ct.load(x, 0, ()))) * 3)
    return kernel

kernel = make()

def later(x):
    return x * 5
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "edited_helpers.py").write_text(HELPERS)
    (tmp_path / "edited_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in "edited_helpers", "edited_kernels":
        sys.modules.pop(name, None)


def result_of(kernel):
    x = np.ones(1, np.float32)
    ct.launch(None, (1,), kernel, (x,))
    return x[0]


def as_epilogue(function):
    one = np.ones((1, 1), np.float32)
    return ops.matmul(one, one, epilogue=function).item()


EDITS = {
    "changed": lambda path: path.write_text(path.read_text().replace("* ", "* 10")),
    "moved": lambda path: path.write_text("# A new line.\n" + path.read_text()),
    "broken": lambda path: path.write_text("<<<<<<< HEAD\n"),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_kernel_and_its_helpers_compile_as_imported(folder, edit):
    module = importlib.import_module("edited_kernels")
    for path in folder.glob("*.py"):
        edit(path)
    assert result_of(module.kernel) == result_of(module.make()) == 30


def test_a_reload_takes_the_new_text_and_leaves_the_old_kernel(folder):
    module = importlib.import_module("edited_kernels")
    old = module.kernel
    (folder / "edited_kernels.py").write_text(KERNELS.replace("* 3", "* 300"))
    assert (result_of(importlib.reload(module).kernel), result_of(old)) == (3000, 30)


@pytest.mark.parametrize("name", ["scale", "negate"])
def test_a_function_whose_text_was_never_seen_is_refused(folder, name):
    module = importlib.import_module("edited_helpers")
    (folder / "edited_helpers.py").write_text(HELPERS.replace("* ", "* 7 * "))
    with pytest.raises(ct.TileSyntaxError, match=r"edited_helpers\.py has changed since it was"):
        as_epilogue(getattr(module, name))


def test_a_function_that_has_only_moved_is_found(folder):
    module = importlib.import_module("edited_helpers")
    (folder / "edited_helpers.py").write_text("\n\nother = lambda x: x * 9\n" + HELPERS)
    assert (as_epilogue(module.scale), as_epilogue(module.negate)) == (2, -1)


def test_an_import_hook_that_adds_code_is_no_edit(folder):
    class Instrumenting(importlib.machinery.SourceFileLoader):
        def source_to_code(self, data, path, *_, **__):
            tree = ast.parse(importlib.util.decode_source(data))
            tree.body[0].body.insert(0, ast.parse("id(x)").body[0])
            return compile(tree, path, "exec")

    loader = Instrumenting("edited_helpers", str(folder / "edited_helpers.py"))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
    loader.exec_module(module)
    assert as_epilogue(module.scale) == 2


def test_a_file_that_inherits_postponed_annotations_is_no_edit(tmp_path):
    path, names = tmp_path / "executed.py", {}
    path.write_text("def scale(x):\n def twice(y: int):\n  return 2 * y\n return twice(x)\n")
    exec(compile(path.read_text(), path, "exec", __future__.annotations.compiler_flag), names)
    assert as_epilogue(names["scale"]) == 2


def test_what_pytest_rewrote_is_refused_for_its_assert():
    def checked(x):
        assert x
        return x

    with pytest.raises(ct.TileSyntaxError, match="use ct.assert_"):
        as_epilogue(checked)
