"""Index tiles that a loop moves along, as kernels in Triton's style do."""

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import product, small_integers
from raw_cuda import aligned_copy

import tilewire as ct

DEPTH = 320


def first_columns():
    return ct.arange(64, dtype=ct.int32)


def add_step(total, a, b, rows, columns):
    x = ct.gather(a, (rows[:, None], columns[None, :]))
    return ct.mma(x, ct.gather(b, (columns[:, None], first_columns()[None, :])), total)


def counted(total, a, b, rows):
    columns = first_columns()
    for _ in range(ct.cdiv(a.shape[1], 64)):
        total = add_step(total, a, b, rows, columns)
        columns += 64
    return total


def backwards(total, a, b, rows):
    columns, left = first_columns() + DEPTH, a.shape[1]
    while left > 0:
        columns, left = columns - 64, left - 64
        total = add_step(total, a, b, rows, columns)
    return total


def nested(total, a, b, rows):
    columns = first_columns()
    for steps in range(1, a.shape[1] // 64 - 1):
        for _ in range(steps):
            total = add_step(total, a, b, rows, columns)
            columns = 64 + columns
    return total


def in_a_branch(total, a, b, rows):
    columns = first_columns()
    for k in range(ct.cdiv(a.shape[1], 64)):
        if k > 0:
            columns += 64
        total = add_step(total, a, b, rows, columns)
    return total


def flat(total, a, b, rows):
    memory = a.get_raw_memory()
    offsets = rows.astype(ct.int64)[:, None] * DEPTH + first_columns()[None, :]
    for k in range(ct.cdiv(a.shape[1], 64)):
        total = ct.mma(memory.load_offset(offsets), ct.load(b, (k, 0), (64, 64)), total)
        offsets += 64 * ct.num_blocks(1)
    return total


def standing_still(total, a, b, rows, moves=False):
    for k in range(ct.cdiv(a.shape[1], 64)):
        total = add_step(total, a, b, rows, first_columns() + k * 64)
        if moves:
            rows += 64
    return total


def by_the_sums(total, a, b, rows):
    """Only the consumers know the step, so the producer must wait to be told."""
    columns = first_columns()
    for _ in range(ct.cdiv(a.shape[1], 64)):
        total = add_step(total, a, b, rows, columns)
        columns += 64 * (ct.max(total) < 1e9).astype(ct.int32)
    return total


def by_a_tile(total, a, b, rows):
    for k in range(ct.cdiv(a.shape[1], 64)):
        total = add_step(total, a, b, rows - k * first_columns(), first_columns() + k * 64)
        rows += first_columns()
    return total


def kernel_and_arguments(form):
    @ct.kernel
    def gathered(a, b, c, rows):
        total = form(ct.zeros((64, 64), ct.float32), a, b, ct.load(rows, ct.bid(0), 64))
        ct.store(c, (ct.bid(0), 0), total)

    a = aligned_copy(small_integers((128, DEPTH), np.float16))
    b = aligned_copy(small_integers((DEPTH, 64), np.float16, 1))
    rows = np.random.default_rng(2).permutation(128).astype(np.int32)
    return gathered, (a, b, aligned_copy(np.zeros((128, 64), np.float32)), rows)


BY_SCALARS = [counted, backwards, nested, in_a_branch, flat, standing_still]


@pytest.mark.parametrize("form", [*BY_SCALARS, by_the_sums, by_a_tile])
def test_products(gpu, form):
    kernel, (a, b, c, rows) = kernel_and_arguments(form)
    gpu.run((2,), kernel, a, b, c, rows)
    np.testing.assert_array_equal(c, product(a, b)[rows])


@pytest.mark.parametrize("form", BY_SCALARS)
def test_indices_shifted_by_scalars_are_pipelined(form):
    raw_cuda.require_nvrtc()
    compiled = ct.inspect(*kernel_and_arguments(form), arch="sm_90a")
    assert "cp.async.cg" in compiled.ptx
    assert not compiled.remarks


def test_a_remark_names_any_other_carried_tile():
    raw_cuda.require_nvrtc()
    remarks = ct.inspect(*kernel_and_arguments(by_a_tile), arch="sm_90a").remarks
    assert "no pipeline: its indices come from a tile that a loop changes" in str(remarks[0])


@ct.kernel
def wander(x, moves, out):
    here = before = ct.load(x, 0, 64)
    for i in range(moves.shape[0]):
        move = ct.load(moves, i, 1)
        if move.item() == 0:
            here = here - 3
            break
        if move.item() == 1:
            here = here + 100
            continue
        before, here = here, here + move - 7
    ct.store(out, 0, here)
    ct.store(out, 1, before)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64])
@pytest.mark.parametrize("moves", [[], [0, 5], [90, 1, 120, 1], [1, 127, 2, 0, 9]], ids=str)
def test_offsets_wrap_and_leave_by_every_exit(gpu, dtype, moves):
    x = np.iinfo(dtype).max - np.arange(64, dtype=dtype)
    out = np.zeros(128, dtype)
    gpu.run((1,), wander, x, np.array(moves, dtype), out)
    here = before = x
    for move in moves:
        if move == 0:
            here = here - 3
            break
        before, here = (before, here + 100) if move == 1 else (here, here + move - 7)
    np.testing.assert_array_equal(out, np.concatenate([here, before]))
