"""Nothing is read from a cache that another user could have written."""

import json
import os
import stat

import pytest
from cache_checks import identities, inspect, start_python
from tune_checks import search

import tilewire as ct
from tilewire._environment import report

OTHER_USER = 12345


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", str(tmp_path))
    return tmp_path / "tilewire"


def is_cached():
    """No compile fits in this time."""
    try:
        with ct.compiler_timeout(1e-6):
            return bool(inspect())
    except ct.TileCompilerTimeoutError:
        return False


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("needs root, to make another user's file")
    os.lchown(path, OTHER_USER, OTHER_USER)


def replace_with_link(path):
    path.symlink_to(path.rename(path.with_name("moved")))


def replace_with_foreign_link(path):
    replace_with_link(path)
    give_away(path)


def replace_with_link_to_foreign(path):
    give_away(path)
    replace_with_link(path)


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def umask():
    """Sets it until the test ends."""
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


UNSAFE_FOLDERS = {
    "open to all": (lambda path: path.chmod(0o777), "other users can write"),
    "sticky": (lambda path: path.chmod(0o1777), "other users can write"),
    "another's": (give_away, "belongs to another user"),
    "another's link": (replace_with_foreign_link, "belongs to another user"),
    "a link to another's": (replace_with_link_to_foreign, "belongs to another user"),
}
UNSAFE_FILES = {
    "open to all": lambda path: path.chmod(0o646),
    "open to the group": lambda path: path.chmod(0o664),
    "another's": give_away,
    "a link": replace_with_link,
    "a pipe": replace_with_pipe,
}


@pytest.mark.parametrize(("spoil", "reason"), UNSAFE_FOLDERS.values(), ids=UNSAFE_FOLDERS)
def test_an_unsafe_folder_is_neither_read_nor_written(cache, spoil, reason):
    inspect()
    assert is_cached()
    spoil(cache)
    before = identities(cache), mode_of(cache)
    assert not is_cached()
    assert inspect(3.0).cubin
    assert (identities(cache), mode_of(cache)) == before
    row = report().splitlines()[-1]
    assert "unused" in row and reason in row and str(cache) in row


def test_an_unsafe_folder_is_reported_once(cache):
    cache.mkdir()
    cache.chmod(0o777)
    output = start_python("inspect(2.0); inspect(3.0)").communicate()[0]
    assert output.count(f"Tilewire: the cache is unused, since other users can write {cache}") == 1


@pytest.mark.parametrize("spoil", UNSAFE_FILES.values(), ids=UNSAFE_FILES)
def test_an_unsafe_entry_is_replaced(cache, spoil):
    inspect()
    (entry,) = cache.iterdir()
    spoil(entry)
    assert not is_cached()
    inspect()
    assert is_cached()


def test_a_link_in_place_of_a_claim_is_not_followed(cache, tmp_path):
    inspect()
    (entry,) = cache.iterdir()
    entry.unlink()
    entry.with_suffix(".claim").symlink_to(tmp_path / "outside")
    inspect()
    assert not (tmp_path / "outside").exists()


def test_what_is_made_is_private_under_any_umask(tmp_path, monkeypatch, umask):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", str(tmp_path / "new" / "folders"))
    umask(0)
    inspect()
    search([16])
    made = list(tmp_path.rglob("*"))
    assert {path.suffix for path in made} == {"", ".kernel", ".json"}
    assert [path for path in made if mode_of(path) & 0o022] == []
    assert is_cached()


def test_a_cache_made_under_umask_002_is_closed_and_filled_anew(cache):
    inspect()
    (cache / "notes.txt").touch()
    cache.chmod(0o775)
    assert not is_cached()
    assert mode_of(cache) == 0o755
    inspect()
    assert is_cached() and (cache / "notes.txt").exists()


@pytest.mark.parametrize("folder", ["tilewire", "tilewire/tuning"])
def test_closing_a_folder_to_its_group_is_reported_once(cache, folder):
    search([16])
    shared = cache.parent / folder
    shared.chmod(0o2775)
    output = start_python("inspect(2.0); ct._core.read_timings('none')").communicate()[0]
    (line,) = [line for line in output.splitlines() if line.startswith("Tilewire: ")]
    assert f"removed the group's right to write {shared}," in line
    assert ("deleted its kernels" in line) == (shared == cache)
    assert mode_of(shared) == 0o2755


def test_info_changes_nothing(cache):
    assert report().endswith(f"{cache}, not made yet")
    assert not cache.exists()
    inspect()
    cache.chmod(0o2775)
    before = identities(cache)
    assert "close it to its group" in report()
    assert (identities(cache), mode_of(cache)) == (before, 0o2775)


def test_a_private_cache_works_in_a_shared_folder_and_through_a_link(cache):
    cache.parent.chmod(0o777)
    inspect()
    assert is_cached()
    replace_with_link(cache)
    assert is_cached()


def test_info_says_why_the_cache_cannot_be_made(monkeypatch):
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", "/dev/null/cache")
    assert "unused: /dev/null/cache/tilewire: Not a directory" in report()


@pytest.mark.parametrize("pattern", ["tilewire", "tilewire/tuning", "tilewire/tuning/*.json"])
def test_timings_that_others_could_write_are_measured_again(cache, pattern):
    search([16])
    (file,) = cache.glob("tuning/*.json")
    entry = json.loads(file.read_text())
    file.write_text(json.dumps(entry | {"samples_us": [1e9] * len(entry["samples_us"])}))
    assert search([16]).best.mean_us == 1e9
    (path,) = cache.parent.glob(pattern)
    path.chmod(0o777)
    assert search([16]).best.mean_us < 1e9
