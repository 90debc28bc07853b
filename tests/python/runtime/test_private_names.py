"""The private names of cuTile that libraries use, and `cuda.tile_experimental`."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import tilewire as ct
from tilewire._stand_in import experimental
from tilewire._stand_in.experimental import autotune_launch, clear_autotune_cache
from tilewire._stand_in.private_modules import private_module
from tilewire.tune import _search, _trial

CONFIG = private_module("cuda.tile._cext").default_tile_context.config


@ct.kernel(opt_level=2)
def increment(x, tile: ct.Constant[int]):
    ct.store(x, (ct.bid(0),), ct.load(x, (ct.bid(0),), (tile,)) + 1)


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", str(tmp_path))
    clear_autotune_cache()


@pytest.fixture
def timed_tiles(monkeypatch):
    """The tile of each timed launch. The nearer to 16, the faster it seems."""
    tiles = []

    def launch(trial):
        tiles.append(trial._args[1])
        return 1000 + abs(tiles[-1] - 16)

    monkeypatch.setattr(_trial.Trial, "launch", launch)
    return tiles


def run_as_cutile(tmp_path, text, **variables):
    (tmp_path / "main.py").write_text(text)
    command = [sys.executable, "-m", "tilewire", "run", tmp_path / "main.py"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def inspect(kernel=increment):
    return ct.inspect(kernel, (np.zeros(64, np.float32), 64))


def tune(x, space=(8, 16, 32), kernel=increment, **options):
    def grid(tile):
        return (ct.cdiv(len(x), tile),)

    return autotune_launch(None, grid, kernel, lambda t: (x, t), search_space=space, **options)


def test_a_kernel_is_remade_from_its_function(device):
    remade = ct.kernel(increment._pyfunc, occupancy=2)
    x = device.zeros(64)
    ct.launch(device.stream, (2,), remade, (x, 32))
    np.testing.assert_array_equal(device.numpy(x), np.ones(64))
    assert remade._pyfunc.__name__ == "increment"


def test_a_program_imports_the_private_names(tmp_path):
    text = """
from cuda.tile_experimental import autotune_launch, clear_autotune_cache
import cuda.tile as ct
from cuda.tile import _compile
from cuda.tile._execution import TileDispatcher

assert isinstance(ct.kernel(lambda: None), TileDispatcher)
assert ct._cext.default_tile_context is _compile.default_tile_context
assert ct._cext.default_tile_context.autotune_cache is None
assert not hasattr(ct, "_ir")
print(_compile._find_compiler_bin().path)
"""
    assert run_as_cutile(tmp_path, text) == os.path.dirname(ct.__file__) + "\n"


# What Liger and FlashInfer ask before they use their cuTile kernels. Each may come first.
PROBES = {
    "the package's version": """
assert importlib.metadata.version("cuda-tile") == "1.9.0"
""",
    "the tuner": """
assert importlib.util.find_spec("cuda.tile.tune") is not None
""",
    "the compiler's package, and no program that could deny an architecture": """
importlib.metadata.version("nvidia-cuda-tileiras")
from cuda.tile import _compile
assert os.path.isdir(_compile._find_compiler_bin().path)
""",
    "the bytecode": """
from cuda.tile._bytecode.version import BytecodeVersion
from cuda.tile._compile import _get_max_supported_bytecode_version as newest
assert newest("/tmp") >= BytecodeVersion.V_13_3 and newest("/tmp").as_string() == "13.5"
""",
}


@pytest.mark.parametrize("probe", PROBES)
def test_a_library_finds_cutile(tmp_path, probe):
    run_as_cutile(tmp_path, "import importlib.metadata, importlib.util, os" + PROBES[probe])


def test_a_library_finds_cutile_only_after_the_call():
    text = """
import importlib.metadata, importlib.util, os, tilewire

def ours():
    found = importlib.metadata.distributions()
    return [x for x in found if "Tilewire stands in" in x.metadata.get("Summary", "")]

assert not ours()
tilewire.stand_in_for_cutile()
assert len(ours()) == 2
"""
    subprocess.run([sys.executable, "-c", text + "".join(PROBES.values())], check=True)


def test_no_compiler_is_found_without_nvrtc(tmp_path):
    text = """
from cuda.tile._compile import _find_compiler_bin

try:
    _find_compiler_bin()
except FileNotFoundError as error:
    print(error)
"""
    assert "/missing/nvrtc" in run_as_cutile(tmp_path, text, TILEWIRE_LIBNVRTC="/missing/nvrtc.so")


def test_the_installed_autotuner_is_replaced(tmp_path):
    package = tmp_path / "cuda"  # a plain package, which hides any other portion of the namespace
    package.mkdir()
    for name in "__init__.py", "tile.py", "tile_experimental.py":
        (package / name).touch()
    text = """
import cuda.tile, cuda.tile_experimental, tilewire

tilewire.stand_in_for_cutile()
from cuda import tile_experimental
print(tile_experimental.__name__)
"""
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}){text}"],
        capture_output=True,
        text=True,
    )
    assert done.stdout == experimental.__name__ + "\n", done.stderr


def test_the_context_limits_compiles(monkeypatch):
    monkeypatch.setattr(CONFIG, "compiler_timeout_sec", 1e-6)
    with pytest.raises(ct.TileCompilerTimeoutError):
        inspect()
    with ct.compiler_timeout(600):
        assert CONFIG.compiler_timeout_sec == 600
    assert CONFIG.compiler_timeout_sec == 1e-6
    with pytest.raises(ValueError, match="positive"):
        CONFIG.compiler_timeout_sec = 0


def test_timeouts_that_overlap_leave_no_limit_behind():
    first, second = ct.compiler_timeout(1), ct.compiler_timeout(2)  # as two threads would hold
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert CONFIG.compiler_timeout_sec == 2
    second.__exit__(None, None, None)
    assert CONFIG.compiler_timeout_sec is None


def test_the_context_moves_the_cache(tmp_path):
    CONFIG.cache_dir = None
    assert CONFIG.cache_dir is None
    CONFIG.cache_dir = tmp_path / "elsewhere"
    assert CONFIG.cache_dir == str(tmp_path / "elsewhere")
    inspect()
    assert [path.name for path in tmp_path.iterdir()] == ["elsewhere"]


def test_the_context_refuses_a_setting_that_would_do_nothing():
    with pytest.raises(AttributeError, match="log_tileir"):
        CONFIG.log_tileir = True


def test_only_the_last_launch_takes_the_real_arguments(device, monkeypatch):
    monkeypatch.setattr(_search, "_MAX_SAMPLES", 5)
    x, scratch = device.zeros(64), device.zeros(64)
    result = autotune_launch(
        device.stream,
        lambda tile: (64 // tile,),
        increment,
        lambda tile: (scratch, tile),
        lambda tile: (x, tile),
        search_space=[24, 32],
        compiler_time_limit_sec=None,
    )
    np.testing.assert_array_equal(device.numpy(x), np.ones(64))
    assert (result.tuned_config, result.grid) == (32, (2,))


def test_the_winner_is_launched_with_its_hints(timed_tiles):
    result = tune(np.zeros(64), lambda: [8, 16, 32], hints_fn=lambda tile: {"occupancy": tile // 8})
    assert (result.tuned_config, result.cache_hit) == (16, False)
    assert result.tuning_record == [(8, 1.008), (16, 1.0), (32, 1.016)]
    assert result.kernel._hints == increment.replace_hints(occupancy=2)._hints


def test_each_layout_is_tuned_once(timed_tiles):
    layouts = np.zeros(64), np.zeros(32), np.zeros(128)[::2], np.zeros(64, np.float32)
    assert not any(tune(x).cache_hit for x in layouts)
    timed_tiles.clear()
    assert all(tune(x).cache_hit for x in layouts)
    assert not timed_tiles
    assert not tune(layouts[0], force_retune=True).cache_hit


def test_calls_that_share_a_key_get_their_own_grid(timed_tiles):
    tune(np.zeros(16), key="all sizes")
    longer = np.zeros(64)
    assert tune(longer, key="all sizes").cache_hit
    np.testing.assert_array_equal(longer, np.ones(64))


@pytest.mark.parametrize(
    ("what", "kept"),
    [
        ({"kernel": increment, "key": "a"}, [False, True, True]),
        ({"kernel": increment}, [False, False, True]),
        ({}, [False, False, False]),
    ],
)
def test_winners_are_forgotten(timed_tiles, what, kept):
    @ct.kernel
    def other(x, tile: ct.Constant[int]):
        pass

    def hits():
        calls = (increment, "a"), (increment, "b"), (other, "a")
        return [tune(np.zeros(8), [8], kernel, key=key).cache_hit for kernel, key in calls]

    hits()
    clear_autotune_cache(**what)
    assert hits() == kept


def test_a_long_search_space_is_sampled(timed_tiles):
    def sample(**options):
        endless = itertools.cycle([1, 2, 4, 8, 16, 32, 64])
        result = tune(np.zeros(64), endless, max_iter=4, force_retune=True, **options)
        return [tile for tile, _ in result.tuning_record]

    assert len(sample()) == 4
    assert sample() == sample() != sample(seed=1)


def test_the_search_has_a_time_limit_for_compiles(timed_tiles):
    limits = []
    tune(np.zeros(8), [8], hints_fn=lambda _: limits.append(CONFIG.compiler_timeout_sec) or {})
    assert limits == [10, None]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"space": []}, ValueError, "empty"),
        ({"space": [24]}, ValueError, "failed 24: .*powers of two"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"kernel": increment._pyfunc}, TypeError, "ct.kernel, not function"),
    ],
)
def test_a_search_that_cannot_succeed_says_why(options, error, message):
    with pytest.raises(error, match=message):
        tune(np.zeros(64), **options)


def test_a_key_is_cleared_only_with_its_kernel():
    with pytest.raises(ValueError, match="kernel="):
        clear_autotune_cache(key="a")
