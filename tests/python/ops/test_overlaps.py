"""The results of a list of products must share no memory with each other or with an input."""

import itertools

import numpy as np
import pytest

from tilewire import _core, ops
from tilewire.ops import _views
from tilewire.ops._overlaps import find_overlap


def test_agrees_with_a_comparison_of_all_pairs():
    random, memory, outcomes = np.random.default_rng(0), np.zeros(24 * 24, np.float32), set()

    def part():
        start = random.integers(24)
        return slice(start, start + random.integers(7), 1 + (random.random() < 0.3))

    def view():
        whole = memory.reshape(random.choice([24, 24, 24, 18]), -1)
        return [lambda x: x, np.transpose, np.flip][random.integers(3)](whole[part(), part()])

    for _ in range(1000):
        arrays = [view() for _ in range(7)]
        pairs = itertools.combinations(range(7), 2)
        shared = [(j, i) for i, j in pairs if j >= 3 and np.shares_memory(arrays[i], arrays[j])]
        described = list(map(_core.read_array, arrays))
        found = find_overlap(described[:3], described[3:])
        assert found in (shared or [None])
        outcomes.add(found is None)
    assert outcomes == {True, False}


def test_finds_the_overlaps_among_slices_of_the_last_axis():
    random, outcomes = np.random.default_rng(0), set()
    whole = np.zeros((3, 5, 16), np.float32)
    for _ in range(300):
        arrays = [
            whole[random.integers(2) :, random.integers(2) :: random.integers(1, 4), at : at + 2]
            for at in random.integers(16, size=4)
        ]
        shared = any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))
        assert (find_overlap([], list(map(_core.read_array, arrays))) is not None) == shared
        outcomes.add(shared)
    assert outcomes == {True, False}


LAYOUTS = {
    "rows": lambda whole: np.split(whole[:, :4], 64),
    "columns": lambda whole: np.split(whole[:4], 64, axis=1),
    "last axis": lambda whole: list(whole[:4].reshape(4, 4, 64).transpose(2, 0, 1)),
    "odd steps": lambda whole: list(whole.reshape(-1)[:2304].reshape(4, 9, 64)[:, :8:2].T),
    "blocks": lambda whole: [
        x for row in np.split(whole[:32, :32], 8) for x in np.split(row, 8, 1)
    ],
}


@pytest.mark.parametrize("split", LAYOUTS.values(), ids=LAYOUTS)
def test_parts_of_one_matrix_are_not_compared_in_pairs(split, monkeypatch):
    compared, overlap = [], _views.overlap
    monkeypatch.setattr(_views, "overlap", lambda *pair: compared.append(pair) or overlap(*pair))
    ones, outs = [np.ones((4, 4), np.float32)] * 64, split(np.zeros((256, 256), np.float32))
    ops.grouped_matmul(ones, ones, out=outs)
    assert (np.array(outs) == 4).all() and len(compared) <= len(outs)


def test_the_error_names_both_arrays():
    a, b, out = np.ones((3, 3, 4, 4), np.float32)
    with pytest.raises(ValueError, match=r"out\[2\] overlaps out\[0\]"):
        ops.grouped_matmul([*a], [*b], out=[out[0], out[1], out[0].T])
    with pytest.raises(ValueError, match=r"out\[0\] overlaps b\[1\]"):
        ops.grouped_matmul([*a], [*b], out=[b[1], out[1], out[2]])
    with pytest.raises(ValueError, match=r"out\[1\] overlaps scale_b\[0\]"):
        ops.grouped_matmul([*a], [*b], scale_a=[*a[0, :3]], scale_b=[*out[1, :3]], out=[*out])
