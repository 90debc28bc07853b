"""A kernel to compile, and ways to see what the disk cache does with it."""

import os
import subprocess
import sys

import numpy as np
from folders import SUPPORT

import tilewire as ct

X = np.zeros(1024, np.float32)


@ct.kernel
def scale(x, factor: ct.Constant[float]):
    at = (ct.bid(0),)
    ct.store(x, at, ct.load(x, at, (256,)) * factor)


def inspect(factor=2.0, **options):
    return ct.inspect(scale, (X, factor), **options)


def identities(cache):
    """An entry that is compiled again is a new file."""
    return {path.name: path.stat().st_ino for path in cache.iterdir()}


def start_python(statement, **environment):
    program = f"import sys; sys.path.append({str(SUPPORT)!r}); from cache_checks import *\n"
    return subprocess.Popen(
        [sys.executable, "-c", program + statement],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
