"""C++ programs built against the installed package: the examples, and those of a test."""

import os
import re
import subprocess

import pytest
from folders import ROOT

PREFIX = ROOT / "build" / "prefix"
BUILT = ROOT / "build" / "examples"


def build(source, program):
    libraries = list(PREFIX.glob("lib*/libtilewire.a"))
    if not libraries:
        pytest.skip("needs the C++ package in build/prefix, where scripts/test installs it")
    compiler = os.getenv("CXX", "c++")
    subprocess.run(
        [compiler, "-std=c++20", f"-I{PREFIX}/include", source, *libraries, "-o", program],
        check=True,
    )
    return program


def example(name):
    if not (BUILT / name).exists():
        pytest.skip("needs examples/cpp in build/examples, where scripts/test builds it")
    return BUILT / name


def assert_right_on_four_pes(ending, device="cpu"):
    assert ending.status == 0, ending.output
    assert sorted(re.findall(rf"PE (\d) on {device}\S* is right", ending.output)) == list("0123")
