"""`ops.matmul` and `ops.grouped_matmul`. The inputs are small integers, so results are exact."""

import os
import subprocess
import sys

import numpy as np
import pytest
import raw_cuda
from ops_checks import (
    BF16,
    E4M3,
    E5M2,
    assert_close,
    assert_exact,
    cases,
    compiled,
    integers,
    noise,
    wide,
)

import tilewire as ct
from tilewire import ops
from tilewire.ops import _matmul, _matmul_plans, _replay, _reshaping, _tilings
from tilewire.ops._call import Call
from tilewire.ops._grouped_matmul import grouped_outer_products, short_groups_kernel


def in_major(matrix, major):
    return np.asarray(matrix, order=major)


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "result", "precision", "majors"),
    cases(
        [(BF16, BF16, BF16, "exact", "CC"), (E4M3, E5M2, BF16, "exact", "CF")],
        [
            (*kind, majors)
            for majors in ["CC", "CF", "FC", "FF"]
            for kind in [
                (np.float16, np.float16, np.float16, "exact"),
                (np.float32, np.float32, np.float32, "exact"),
                (np.float32, np.float32, np.float32, "tf32"),
                (np.float64, np.float64, np.float64, "exact"),
                (E5M2, E4M3, BF16, "fast"),
                (np.int8, np.uint8, np.int32, "exact"),
            ]
        ],
    ),
)
def test_dtypes_and_majors(device, a_dtype, b_dtype, result, precision, majors):
    a, b = integers(1, 144, 208, dtype=a_dtype), integers(2, 208, 272, dtype=b_dtype)
    x, w = device.array(in_major(a, majors[0])), device.array(in_major(b, majors[1]))
    assert_exact(ops.matmul(x, w, precision=precision), wide(a) @ wide(b), result)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    cases(
        [((3, 2048), (2048, 72))],
        [
            ((1, 1), (1, 1)),
            ((1300, 67), (67, 531)),
            ((70, 4099), (4099, 130)),
            ((5, 0), (0, 7)),
            ((0, 8), (8, 7)),
            ((40,), (40, 24)),
            ((24, 40), (40,)),
            ((40,), (40,)),
            ((40,), (3, 40, 24)),
            ((2, 3, 20, 40), (40, 24)),
            ((2, 1, 20, 40), (3, 40, 24)),
            ((20, 40), (2, 3, 40, 24)),
            ((0, 20, 40), (40, 24)),
        ],
    ),
)
def test_shapes(device, a_shape, b_shape):
    a, b = integers(1, *a_shape, dtype=BF16), integers(2, *b_shape, dtype=BF16)
    for _ in range(3):  # The last is a replay.
        c = ops.matmul(device.array(a), device.array(b), out_dtype=np.float32)
        assert_exact(c, wide(a) @ wide(b), np.float32)


@pytest.mark.parametrize("majors", cases(["CF"], ["FC"]))
def test_misaligned_operands_are_copied_while_the_scratch_lasts(gpu, majors, monkeypatch):
    a, b = integers(1, 257, 131, dtype=BF16), integers(2, 131, 259, dtype=BF16)
    x, w = gpu.array(in_major(a, majors[0])), gpu.array(in_major(b, majors[1]))
    copied, copy = [], _reshaping._copy
    monkeypatch.setattr(_reshaping, "_copy", lambda *args: copied.append(copy(*args)))
    # The result's size leaves room for one operand.
    for spare_bytes, copies in [(1 << 20, 2), (0, 1)]:
        monkeypatch.setattr(_tilings, "SPARE_SCRATCH_BYTES", spare_bytes)
        copied.clear()
        _replay._plans.by_key.clear()
        assert_exact(ops.matmul(x, w), wide(a) @ wide(b), BF16)
        assert len(copied) == copies


def test_split_k_does_not_take_the_scratch_of_a_copy(gpu, monkeypatch):
    copied = []
    monkeypatch.setattr(_reshaping, "_copy", lambda *args: copied.append(args))
    monkeypatch.setattr(Call, "launch", lambda *_, **__: None)
    monkeypatch.setattr(Call, "workers", 132)
    ops.matmul(*(gpu.zeros((3001, 3001), BF16) for _ in range(2)))
    _replay._plans.by_key.clear()
    assert len(copied) == 2


def test_copies_and_the_parts_of_a_split_share_the_scratch(gpu, monkeypatch):
    held = []
    for name in "scratch", "temporary":
        allocate = getattr(Call, name)

        def counting(call, shape, dtype, allocate=allocate, **options):
            held.append(np.prod(shape) * dtype.bitwidth // 8)
            return allocate(call, shape, dtype, **options)

        monkeypatch.setattr(Call, name, counting)
    monkeypatch.setattr(Call, "launch", lambda *_, **__: None)
    monkeypatch.setattr(Call, "workers", 132)
    a = gpu.zeros((512, 16383), np.float16)
    ops.matmul(a, a.T)
    assert len(held) == 2 and sum(held) <= 512 * 512 * 2 + (32 << 20)


def test_a_split_of_k_with_an_epilogue(monkeypatch):
    schedule = ct.scheduler.Schedule((130, 300, 900), (128, 256, 128)).split_k(3)
    monkeypatch.setattr(_matmul, "_plan", lambda *_: _matmul_plans.Plan(schedule))
    a, b, bias = integers(1, 130, 900), integers(2, 900, 300), integers(3, 300)
    c = ops.matmul(a, b, epilogue=lambda tile, bias: tile + bias, epilogue_args=[bias])
    assert_exact(c, a @ b + bias, np.float32)


STRIPS = [tile for tile in _matmul_plans.HALF_TILES if any(tile.strip)]


@pytest.mark.parametrize(
    ("tile", "major"),
    cases([(STRIPS[1], "C"), (STRIPS[-1], "F")], [(t, major) for t in STRIPS for major in "CF"]),
    ids=str,
)
def test_a_tile_with_a_strip(gpu, monkeypatch, tile, major):
    m, n, k = 2 * tile.rows + 8, 2 * tile.columns + 8, 136
    schedule = ct.scheduler.Schedule((m, n, k), tile.shape(ct.bfloat16), 2, 4, strip=tile.strip)
    monkeypatch.setattr(_matmul, "_plan", lambda *_: _matmul_plans.Plan(schedule, occupancy=1))
    a, b, bias = integers(1, m, k, dtype=BF16), integers(2, k, n, dtype=BF16), integers(3, m, n)
    operands = gpu.array(a), gpu.array(in_major(b, major))
    c = ops.matmul(*operands, epilogue=lambda x, y: x + y, epilogue_args=[gpu.array(bias)])
    assert_exact(c, wide(a) @ wide(b) + bias, BF16)


def planned(*shape, row_alignment=128):
    problem = _matmul_plans.Problem(1, shape, ct.bfloat16, False, row_alignment, False, 132)
    return _matmul_plans.choose(problem).schedule


def test_a_plan_splits_k_where_a_wave_would_be_mostly_empty():
    assert planned(256, 256, 16384).shares and not planned(4096, 4096, 4096).shares


def test_a_plan_takes_a_strip_for_a_few_rows_past_a_tile():
    assert planned(132, 14848, 8192).strip == (32, 0)
    assert planned(128, 14848, 8192).strip[0] == 0


def test_straddling_rows_take_a_strip_only_on_the_largest_tile():
    assert planned(4097, 4104, 4104, row_alignment=16).strip == (64, 0)
    assert planned(5000, 3000, 1000, row_alignment=16).strip == (0, 0)


def test_the_widest_tile_is_never_split():
    problem = _matmul_plans.Problem(1, (256, 640, 16384), ct.bfloat16, False, 128, False, 132)
    schedules = [plan.schedule for plan in _matmul_plans.candidates(problem, 1 << 30)]
    assert [each.shares for each in schedules if each.tile[1] + each.strip[1] == 320] == [0]


def test_tf32_rounds_and_exact_does_not():
    a = np.full((1, 1), 1 + 2.0**-14, np.float32)
    assert ops.matmul(a, a, precision="tf32") == 1
    assert ops.matmul(a, a) == a * a


@pytest.mark.parametrize(
    ("shape_a", "shape_b"), cases([((80, 1), (1, 48))], [((80,), (48,)), ((), (1,)), (None, (48,))])
)
def test_scales(device, shape_a, shape_b):
    a, b = integers(1, 80, 256, dtype=E4M3), integers(2, 48, 256, dtype=E4M3).T
    of_a, of_b = 0.5 if shape_a is None else noise(3, *shape_a), noise(4, *shape_b)
    c = ops.matmul(
        device.array(a),
        device.array(b),
        scale_a=of_a if shape_a is None else device.array(of_a),
        scale_b=device.array(of_b),
        precision="fast",
        out_dtype=ct.float32,
    )
    assert_close(c, wide(a) @ wide(b) * np.reshape(of_a, (-1, 1)) * of_b, np.float32)


@pytest.mark.broad
@pytest.mark.parametrize("select", [np.s_[:], np.s_[:, :70]], ids=["stacked", "batched"])
def test_an_epilogue_gets_its_tile_of_each_operand(device, select):
    a, b = integers(1, 2, 75, 40)[select], integers(2, 40, 300)
    bias, residual = integers(3, 300), integers(4, *a.shape[:2], 300)
    c = ops.matmul(
        device.array(a),
        device.array(b),
        epilogue=lambda tile, bias, residual, gain: ct.maximum(tile + bias, 0) * gain + residual,
        epilogue_args=(device.array(bias), device.array(residual), 2.0),
    )
    assert_exact(c, np.maximum(a @ b + bias, 0) * 2 + residual, np.float32)


def test_a_lambda_in_a_loop_is_compiled_once():
    a, compiled = integers(1, 8, 8), []
    for _ in range(3):
        ops.matmul(a, a, epilogue=lambda tile: -tile)
        compiled.append(len(_matmul.matmul_kernel._variants))
    assert len(set(compiled)) == 1


@pytest.mark.parametrize(
    ("counts", "dtype", "major"),
    cases(
        [([0, 131, 0, 1, 60, 0], BF16, "C")],
        [([0, 0], BF16, "C"), ([300], np.float32, "C"), ([7] * 40, np.float16, "F")],
    ),
)
def test_groups_split_by_offsets(device, counts, dtype, major):
    a = integers(1, sum(counts) + 5, 72, dtype=dtype)
    b = integers(2, len(counts), 72, 264, dtype=dtype)
    b = b if major == "C" else np.ascontiguousarray(b.swapaxes(1, 2)).swapaxes(1, 2)
    ends = np.cumsum(counts, dtype=np.int32 if major == "C" else np.int64)
    out = device.array(np.full((len(a), 264), 99, dtype))
    assert ops.grouped_matmul(*map(device.array, (a, b, ends)), out=out) is out
    *groups, unused = np.split(wide(a), ends)
    expected = [*(rows @ w for rows, w in zip(groups, wide(b))), np.full((5, 264), 99)]
    assert_exact(device.numpy(out), np.concatenate(expected), dtype)


BAD_OFFSETS = [np.int32([5, 3]), np.int32([-1, 8]), np.int32([4, 9]), np.int64([4, 2**32 + 8])]
BAD_OFFSETS.append(np.int32([2] * 256 + [1]))


@pytest.mark.parametrize("ends", BAD_OFFSETS, ids=["falls", "negative", "past", "wraps", "late"])
@pytest.mark.parametrize("is_gradient", cases([False], [True]))
def test_bad_offsets_are_an_error(device, ends, is_gradient):
    a, b = integers(1, 8, 16, dtype=BF16), integers(2, len(ends), 16, 16, dtype=BF16)
    product = grouped_outer_products if is_gradient else ops.grouped_matmul
    arrays = [device.array(x) for x in (a, a if is_gradient else b, ends)]
    with pytest.raises(RuntimeError if device.is_gpu else ValueError, match="offsets"):
        ct.comm.run(lambda _: product(*arrays).numpy(), 1, device.comm)


def test_a_short_tail_tile_costs_no_stage():
    a, b = np.zeros((64, 64), BF16), np.zeros((2, 64, 64), BF16)
    args = a, b, a.copy(), np.int32([1, 2]), np.int32([1, 2]), (), (128, 256, 64, False)
    code = ct.inspect(short_groups_kernel, args)
    assert "m64n256k16" in code.ptx and "m64n128k16" in code.ptx
    assert "stages=4" in code.lowered_ir and not code.remarks
    assert "dynamic_persistent" in code.lowered_ir


@pytest.mark.parametrize(("k", "schedule"), [(4096, "dynamic"), (4104, "static")])
def test_ctas_draw_their_tiles_unless_clusters_may_pay(k, schedule):
    a, b = (raw_cuda.aligned_copy(np.zeros(shape, BF16)) for shape in [(4096, k), (k, 4096)])
    (code,) = compiled(ops.matmul, a, b).values()
    assert f"schedule={schedule}_persistent" in code.lowered_ir
    assert ("cluster_peer" in code.lowered_ir) == (schedule == "static")


def test_many_short_and_empty_groups(device):
    heights = [0] * 300
    heights[1], heights[255], heights[256], heights[298] = 70, 1, 130, 9
    a, b = integers(1, 216, 16, dtype=BF16), integers(2, 300, 16, 16, dtype=BF16)
    c = device.zeros((216, 16))
    ends = device.array(np.cumsum(heights))
    ops.grouped_matmul(device.array(a), device.array(b), ends, out=c)
    expected = np.einsum("mk,mkn->mn", wide(a[:210]), wide(b).repeat(heights, 0))
    np.testing.assert_array_equal(device.numpy(c), np.pad(expected, [(0, 6), (0, 0)]))


def test_bad_offsets_fail_the_stream_outside_a_world(gpu):
    """In a process of its own, since that ends the CUDA context."""
    program = (
        "import devices, numpy as np; from tilewire import ops\n"
        f"gpu = devices.Gpu({gpu.name!r})\n"
        "ends = gpu.array(np.int32([5, 3]))\n"
        "ops.grouped_matmul(gpu.zeros((8, 16)), gpu.zeros((2, 16, 16)), ends).numpy()"
    )
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=os.environ | paths
    )
    assert ended.returncode == 1 and "offsets must not" in ended.stdout + ended.stderr


@pytest.mark.broad
def test_scaled_groups(device):
    a, b = integers(1, 200, 128, dtype=E4M3), integers(2, 3, 48, 128, dtype=E5M2).swapaxes(1, 2)
    of_a, of_b, ends = noise(3, 200), noise(4, 3, 48), np.int32([150, 150, 200])
    scales = {"scale_a": device.array(of_a), "scale_b": device.array(of_b)}
    c = ops.grouped_matmul(*map(device.array, (a, b, ends)), **scales, out_dtype=np.float32)
    group = np.repeat([0, 2], [150, 50])
    expected = np.einsum("mk,mkn->mn", wide(a), wide(b)[group]) * of_a[:, None] * of_b[group]
    assert_close(c, expected, np.float32)


@pytest.mark.parametrize(("dtype", "scaled"), cases([(np.float16, False)], [(E4M3, True)]))
def test_a_list_of_products(device, dtype, scaled):
    sizes = [(130, 272, 80), (0, 16, 16), (5, 32, 0), (1, 16, 144), (16, 0, 16)]
    a = [integers(m, m, k, dtype=dtype) for m, n, k in sizes]
    b = [integers(n, n, k, dtype=dtype).T for m, n, k in sizes]
    of_a, of_b = ([integers(i, size[i]) for size in sizes] for i in (0, 1))
    place = lambda arrays: [device.array(x) for x in arrays]
    scales = {"scale_a": place(of_a), "scale_b": place(of_b)} if scaled else {}
    results = ops.grouped_matmul(place(a), place(b), **scales, out_dtype=np.float32)
    for c, x, w, rows, columns in zip(results, a, b, of_a, of_b, strict=True):
        assert_exact(c, wide(x) @ wide(w) * (np.outer(rows, columns) if scaled else 1), np.float32)
