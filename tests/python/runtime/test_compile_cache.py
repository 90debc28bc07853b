"""What surrounds NVRTC: `ct.inspect`, the disk cache, the timeout, logs and missing libraries."""

import os
import re

import numpy as np
import pytest
from cache_checks import X, identities, inspect, scale, start_python

import tilewire as ct


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", str(tmp_path))
    return tmp_path / "tilewire"


def test_inspect_shows_every_stage():
    found = inspect()
    assert "scale" in found.ir and "scale" in found.lowered_ir
    assert found.entry in found.source
    assert ".target sm_90a" in found.ptx
    assert found.cubin.startswith(b"\x7fELF")
    assert found.registers > 0 and found.spilled_bytes == 0
    assert re.search(r"\.target sm_90\b", inspect(arch="sm_90").ptx)
    assert ".target sm_80" in inspect(arch="sm_80").ptx
    for arch in ("hopper", "sm_70"):
        with pytest.raises(ValueError, match="sm_80"):
            inspect(arch=arch)


def test_a_hint_is_chosen_by_target():
    kernel = scale.replace_hints(occupancy=ct.ByTarget(sm_80=7, default=5))
    for arch, occupancy in [("sm_80", 7), ("sm_90a", 5)]:
        assert re.search(rf"occupancy\W+{occupancy}", ct.inspect(kernel, (X, 2.0), arch).ir)


def test_an_entry_is_reused(cache):
    first = inspect()
    before = identities(cache)
    with ct.compiler_timeout(1e-6):
        assert inspect() == first
    assert identities(cache) == before
    inspect(3.0)
    assert len(identities(cache)) == len(before) + 1


DAMAGE = {
    "emptied": lambda entry: b"",
    "cut short": lambda entry: entry[: len(entry) // 2],
    "one bit": lambda entry: entry[:-999] + bytes([entry[-999] ^ 1]) + entry[-998:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_replaced(cache, damage):
    first = inspect()
    (entry,) = cache.iterdir()
    damaged = damage(entry.read_bytes())
    entry.write_bytes(damaged)
    assert inspect().cubin == first.cubin
    assert entry.read_bytes() != damaged


def test_an_entry_under_the_wrong_name_is_not_trusted(cache):
    first = inspect(2.0)
    (entry,) = cache.iterdir()
    inspect(3.0)
    (other,) = set(cache.iterdir()) - {entry}
    other.replace(entry)
    assert inspect(2.0).cubin == first.cubin


def test_what_a_killed_writer_left_is_ignored_and_then_removed(cache):
    first = inspect()
    (entry,) = cache.iterdir()
    partial = entry.with_suffix(".1234.partial")
    entry.rename(partial)
    os.utime(partial, (0, 0))
    entry.with_suffix(".claim").touch()
    assert inspect().cubin == first.cubin
    assert list(cache.iterdir()) == [entry]


def test_eight_processes_at_once(cache):
    statement = "import zlib; print(zlib.crc32(inspect().cubin))"
    processes = [start_python(statement) for _ in range(8)]
    outputs = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0] * 8, outputs
    assert len(outputs) == 1
    assert len(identities(cache)) == 1


def test_the_entries_used_longest_ago_go_first(cache, monkeypatch):
    inspect(2.0)
    (kept,) = cache.iterdir()
    os.utime(kept, (1, 1))
    inspect(3.0)
    (dropped,) = set(cache.iterdir()) - {kept}
    os.utime(dropped, (2, 2))
    inspect(2.0)
    monkeypatch.setenv("CUDA_TILE_CACHE_SIZE", str(kept.stat().st_size * 5 // 2))
    inspect(5.0)
    assert kept.exists() and not dropped.exists()
    assert len(identities(cache)) == 2


@pytest.mark.parametrize("setting", [None, "off"])
def test_without_a_cache(tmp_path, monkeypatch, setting):
    # Nobody, not even root, can make a folder inside a file.
    home = tmp_path / "home"
    home.touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("CUDA_TILE_CACHE_DIR")
    if setting:
        monkeypatch.setenv("CUDA_TILE_CACHE_DIR", setting)
    assert inspect().cubin
    assert list(tmp_path.iterdir()) == [home]


def test_a_timeout_leaves_a_crash_dump(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_TILE_ENABLE_CRASH_DUMP", "on")
    monkeypatch.setenv("CUDA_TILE_TEMP_DIR", str(tmp_path / "scratch"))
    with pytest.raises(ct.TileCompilerTimeoutError) as caught, ct.compiler_timeout(1e-6):
        inspect()
    (dump,) = (tmp_path / "scratch").iterdir()
    assert str(dump) in str(caught.value)
    assert dump.stat().st_mode & 0o077 == 0
    assert inspect().entry in (dump / "kernel.cu").read_text()
    assert (dump / "tilewire" / "device" / "abi.h").read_text()


def test_a_process_ends_cleanly_after_a_timeout(cache):
    process = start_python("inspect()", CUDA_TILE_COMPILER_TIMEOUT_SEC="0.002")
    assert "CompilerTimeoutError" in process.communicate()[0]
    assert process.returncode == 1


def test_logs(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_TILE_LOGS", "CuTileIR, tileir")
    found = inspect()
    printed = capfd.readouterr().err
    assert found.ir in printed and found.lowered_ir in printed


@pytest.mark.parametrize(
    "variable", ["CUDA_TILE_LOGS", "CUDA_TILE_CACHE_SIZE", "CUDA_TILE_COMPILER_TIMEOUT_SEC"]
)
def test_a_setting_that_makes_no_sense(monkeypatch, variable):
    monkeypatch.setenv(variable, "-1")
    with pytest.raises(RuntimeError, match=f'{variable} must be .*, not "-1"'):
        inspect()


@pytest.mark.parametrize(
    ("statement", "environment", "remedy"),
    [
        ("inspect()", {"TILEWIRE_LIBNVRTC": "/no/such.so"}, "correct it or unset it"),
        ("ct.comm.run(print, 1, 'cuda')", {"TILEWIRE_LIBCUDA": "/no/such.so"}, "unset it"),
        ("ct.comm.run(print, 1, 'cuda')", {"CUDA_VISIBLE_DEVICES": ""}, "to run on the CPU"),
    ],
)
def test_what_is_missing_is_one_sentence(statement, environment, remedy):
    last_line = start_python(statement, **environment).communicate()[0].splitlines()[-1]
    assert last_line.startswith("RuntimeError: ") and last_line.endswith(remedy)


def test_the_portable_path_is_a_variant_of_its_own(gpu, monkeypatch):
    kernel, x = scale.replace_hints(), np.ones(256, np.float32)
    for portable in ("0", "1", "0"):
        monkeypatch.setenv("TILEWIRE_PORTABLE", portable)
        gpu.run((1,), kernel, x, 2.0)
    assert (x == 8).all()
    assert len(kernel._variants) == 2
