"""Products of 8-bit floats with block scales. Those are powers of two, so results are exact."""

import numpy as np
import pytest
from ops_checks import BF16, E4M3, E5M2, assert_exact, cases, compiled, integers, wide

from tilewire import ops


def scales(seed, *shape):
    return np.exp2(integers(seed, *shape))


def operands(*batch, m, n, k):
    return integers(1, m, k, dtype=E4M3), integers(2, *batch, n, k, dtype=E5M2).swapaxes(-1, -2)


def blocks(size):
    return -(-size // 128)


def scaled(x, of_x, rows, columns):
    of_x = of_x.repeat(rows, -2).repeat(columns, -1)
    return wide(x) * of_x[..., : x.shape[-2], : x.shape[-1]]


def reference(a, b, of_a, of_b, columns=128):
    return scaled(a, of_a, 1, 128) @ scaled(b, of_b, 128, columns)


@pytest.mark.parametrize(
    ("m", "n", "k", "columns"),
    cases(
        [(130, 272, 400, 128), (70, 144, 256, 1), (8, 64, 2048, 128)],
        [(5, 300, 100, 128), (5, 300, 128, 1), (1, 1, 129, 128), (3, 200, 0, 128), (0, 9, 300, 1)],
    ),
)
def test_matmul(device, m, n, k, columns):
    a, b = operands(m=m, n=n, k=k)
    of_a, of_b = scales(3, blocks(k), m).T, scales(4, blocks(k), -(-n // columns))
    given = {"scale_a": device.array(of_a), "scale_b": device.array(of_b)}
    c = ops.matmul(device.array(a), device.array(b), **given, out_dtype=np.float32)
    assert_exact(c, reference(a, b, of_a, of_b, columns), np.float32)


@pytest.mark.parametrize("other", [None, 0.5, scales(5, 40)], ids=["none", "number", "vector"])
def test_one_operand_may_have_another_form_of_scale(other):
    (a, b), of_a, of_b = operands(m=40, n=40, k=300), scales(3, 40, 3), scales(4, 3, 1)
    factor = 1 if other is None else other
    c = ops.matmul(a, b, scale_a=of_a, scale_b=other, out_dtype=np.float32)
    assert_exact(c, scaled(a, of_a, 1, 128) @ wide(b) * factor, np.float32)
    c = ops.matmul(a, b, scale_a=other, scale_b=of_b, out_dtype=np.float32)
    assert_exact(c, wide(a) @ scaled(b, of_b, 128, 128) * np.reshape(factor, (-1, 1)), np.float32)


@pytest.mark.parametrize("batch", [(), (2,), (3, 1)])
def test_batches_and_replays(batch):
    a, b = integers(1, 2, 9, 200, dtype=E4M3), integers(2, *batch, 200, 130, dtype=E4M3)
    of_a, of_b = np.empty((2, 9, 2), np.float32), scales(4, *batch, 2, 2)
    for seed in range(4):
        of_a[...] = scales(seed, 2, 9, 2)
        c = ops.matmul(a, b, scale_a=of_a, scale_b=of_b, epilogue=lambda x: x + 1)
        assert_exact(c, reference(a, b, of_a, of_b) + 1, BF16)


@pytest.mark.parametrize(("n", "columns"), cases([(256, 128)], [(72, 1)]))
def test_gated(device, n, columns):
    a, b = operands(m=70, n=2 * n, k=256)
    of_a, of_b = scales(3, 70, 2), scales(4, 2, 2 * n // columns)
    given = {"scale_a": device.array(of_a), "scale_b": device.array(of_b), "out_dtype": np.float32}
    c = ops.matmul(
        device.array(a), device.array(b), **given, gated=True, epilogue=lambda x, y: x - 2 * y
    )
    gate, up = np.split(reference(a, b, of_a, of_b, columns), 2, axis=1)
    assert_exact(c, gate - 2 * up, np.float32)


@pytest.mark.parametrize(
    ("ends", "k", "columns"),
    cases([([141, 141, 200], 272, 128)], [([3, 500, 700], 256, 1), ([1, 2, 9], 64, 128)]),
)
def test_groups(device, ends, k, columns):
    a, b = operands(3, m=ends[-1], n=144, k=k)
    of_a, of_b = scales(3, ends[-1], blocks(k)), scales(4, 3, blocks(k), -(-144 // columns))
    given = {"scale_a": device.array(of_a), "scale_b": device.array(of_b), "out_dtype": np.float32}
    c = ops.grouped_matmul(*map(device.array, (a, b, np.int32(ends))), **given)
    group = np.repeat(range(3), np.diff([0, *ends]))
    assert_exact(c, reference(a, b, of_a, of_b, columns)[group, range(len(a))], np.float32)


@pytest.mark.parametrize("columns", cases([128], [1]))
def test_a_list(device, columns):
    sizes = [(7, 1, 16), (130, 272, 144), (5, 32, 256)]
    a, b = zip(*(operands(m=m, n=n, k=k) for m, n, k in sizes))
    of_a = [scales(3, m, blocks(k)) for m, _, k in sizes]
    of_b = [scales(4, blocks(k), -(-n // columns)) for _, n, k in sizes]
    x, w, *given = ([*map(device.array, each)] for each in (a, b, of_a, of_b))
    results = ops.grouped_matmul(x, w, scale_a=given[0], scale_b=given[1], out_dtype=np.float32)
    for c, *product in zip(results, a, b, of_a, of_b, strict=True):
        assert_exact(c, reference(*product, columns), np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_a": scales(1, 8, 2)}, r"scale_a is \(8, 2\), but block scales must be \(8, 3\)"),
        ({"scale_b": scales(1, 3, 4)}, r"\(3, 3\) for blocks of 128 x 128, or \(3, 320\)"),
        ({"scale_b": scales(1, 3, 3), "gated": True}, "N must be a multiple of 128, not 160"),
    ],
)
def test_bad_scales_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ops.matmul(*operands(m=8, n=320, k=300), **options)


@pytest.mark.parametrize(("columns", "gated"), [(128, False), (1, False), (128, True)])
def test_the_mainloop_keeps_its_pipeline(columns, gated):
    a, b = np.zeros((2048, 256), E4M3), np.zeros((2048, 256), E4M3).T
    given = {"scale_a": scales(1, 2048, 2), "scale_b": scales(2, 2, 2048 // columns)}
    (code,) = compiled(ops.matmul, a, b, **given, gated=gated).values()
    assert "m64n128k32" in code.ptx and "C75" not in code.log and not code.spilled_bytes
    # As in any exact sum of 8-bit floats, the two warpgroups overlap each other instead.
    assert ["do not overlap" in remark.text for remark in code.remarks] == [True]
