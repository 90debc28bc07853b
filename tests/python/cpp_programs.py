"""Builds a C++ program against the installed package."""

import os
import subprocess
from pathlib import Path

import pytest

PREFIX = Path(__file__).parents[2] / "build" / "prefix"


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
