"""Random tile programs give NumPy's results on every device.

TILEWIRE_RANDOM_COUNT sets how many run, and TILEWIRE_RANDOM_SEED the first seed. A seed gives the
same program everywhere.
"""

import os
import runpy

import numpy as np
import numpy_tiles
import pytest
from random_programs import generate

import tilewire as ct

# A program takes milliseconds on the CPU, and far longer to compile for a GPU.
DEFAULT_COUNTS = {"cpu": 300, "cuda": 40, "host_gpu": 60}
GROUPS = 4


def seeds_of(group, device):
    first = int(os.environ.get("TILEWIRE_RANDOM_SEED", "0"))
    count = int(os.environ.get("TILEWIRE_RANDOM_COUNT", DEFAULT_COUNTS[device.name]))
    return range(first + group, first + count, GROUPS)


def check(program, device, path):
    expected = [np.copy(x) if isinstance(x, np.ndarray) else x for x in program.arguments.values()]
    numpy_tiles.run(program.source, program.blocks, expected)

    path.write_text(program.source)
    kernel = ct.kernel(runpy.run_path(str(path), {"ct": ct})["program"])
    device.run((program.blocks,), kernel, *program.arguments.values())

    for (name, actual), wanted in zip(program.arguments.items(), expected, strict=True):
        if name in program.rounded:
            np.testing.assert_allclose(actual, wanted, rtol=2e-6, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, wanted, err_msg=name)


def describe(seed, program, error):
    lines = [f"seed {seed}, {program.blocks} blocks: {type(error).__name__}: {error}"]
    for name, x in program.arguments.items():
        if isinstance(x, np.ndarray):
            x = f"{x.dtype}{list(x.shape)}, strides {x.strides}, offset {x.ctypes.data % 16}"
        lines.append(f"# {name}: {x}")
    return "\n".join([*lines, program.source])


@pytest.mark.parametrize("group", range(GROUPS))
def test_random_programs_agree_with_numpy(device, group, tmp_path):
    seeds = seeds_of(group, device)
    if not seeds:
        pytest.skip("there are fewer programs than groups")
    failures = {}
    for seed in seeds:
        program = generate(seed, reversible=not device.is_gpu)
        try:
            check(program, device, tmp_path / f"seed_{seed}.py")
        except Exception as error:
            failures[seed] = describe(seed, program, error)
        device.release_memory()
    if failures:
        shortest = min(failures.values(), key=len)
        pytest.fail(f"seeds {list(failures)} fail; the shortest:\n{shortest}", pytrace=False)
