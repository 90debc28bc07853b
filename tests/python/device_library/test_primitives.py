"""Each instruction of the headers in ptx/ against NumPy, bit for bit.

The card and the GPU emulator run these same sources and must give the same answers,
which is what makes the emulator worth trusting.
"""

import itertools

import numpy as np
import pytest
import raw_cuda
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal
from raw_cuda import run, source_of, tensor_map, upload

INPUTS = {
    "f16": np.float16,
    "bf16": bfloat16,
    "tf32": np.float32,
    "e4m3": float8_e4m3fn,
    "e5m2": float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
}
SWIZZLES = (16, 32, 64, 128)


def operand(name, shape, seed):
    """Small integers, so that no order of summation rounds."""
    low, high = {"s8": (-128, 128), "u8": (0, 256)}.get(name, (-4, 5))
    return np.random.default_rng(seed).integers(low, high, shape).astype(INPUTS[name])


def accumulator(name):
    return ("i32", np.int32) if name in ("s8", "u8") else ("float", np.float32)


def wgmma_source(a_type, b_type, a_source, b_source, n):
    return source_of(
        "wgmma",
        A_TYPE=a_type,
        B_TYPE=b_type,
        A_SOURCE=a_source,
        B_SOURCE=b_source,
        A_IN_REGISTERS=int(a_source == "registers"),
        N=n,
        ACC=accumulator(a_type)[0],
    )


WGMMAS = [
    *[("f16", "f16", "k_major", "k_major", n) for n in (8, 16, 32, 256)],
    ("f16", "f16", "mn_major", "mn_major", 64),
    *[
        ("bf16", "bf16", a, b, 128)
        for a in ("k_major", "mn_major", "registers")
        for b in ("k_major", "mn_major")
    ],
    ("bf16", "bf16", "k_major", "mn_major", 16),
    ("tf32", "tf32", "k_major", "k_major", 64),
    ("tf32", "tf32", "registers", "k_major", 32),
    ("e4m3", "e4m3", "k_major", "k_major", 64),
    ("e5m2", "e4m3", "registers", "k_major", 32),
    ("e4m3", "e5m2", "k_major", "k_major", 8),
    ("s8", "u8", "k_major", "k_major", 256),
    ("u8", "s8", "k_major", "k_major", 16),
]


@pytest.mark.parametrize(("a_type", "b_type", "a_source", "b_source", "n"), WGMMAS)
def test_wgmma(gpu, a_type, b_type, a_source, b_source, n):
    size = np.dtype(INPUTS[a_type]).itemsize
    a, b = operand(a_type, (64, 128 // size), 1), operand(b_type, (n, 128 // size), 2)
    expected = 1 + a.astype(np.float64) @ b.astype(np.float64).T
    if a_type == "tf32":
        a.view(np.uint32)[a != 0] |= 0x1FFF  # the instruction ignores these bits
    stored = [upload(gpu, x.T if s == "mn_major" else x) for x, s in [(a, a_source), (b, b_source)]]
    for swizzle in SWIZZLES:
        if swizzle > stored[1].shape[1] * size:
            continue
        maps = [tensor_map(gpu, x, (x.shape[0], swizzle // size), swizzle) for x in stored]
        d = upload(gpu, np.zeros((64, n), accumulator(a_type)[1]))
        source = wgmma_source(a_type, b_type, a_source, b_source, n)
        run(gpu, source, *maps, stored[0], d, swizzle, size)
        assert_array_equal(gpu.numpy(d), expected, f"with a swizzle of {swizzle} bytes")


def mma_sync_source(a_type, b_type):
    return source_of("mma_sync", A_TYPE=a_type, B_TYPE=b_type, ACC=accumulator(a_type)[0])


@pytest.mark.parametrize("types", ["f16 f16", "bf16 bf16", "tf32 tf32", "s8 u8", "u8 s8"])
def test_mma_sync(gpu, types):
    a_type, b_type = types.split()
    depth = 32 // np.dtype(INPUTS[a_type]).itemsize
    a, b = operand(a_type, (16, depth), 1), operand(b_type, (8, depth), 2)
    d = upload(gpu, np.zeros((16, 8), accumulator(a_type)[1]))
    run(gpu, mma_sync_source(a_type, b_type), upload(gpu, a), upload(gpu, b), d, threads=32)
    assert_array_equal(gpu.numpy(d), 1 + a.astype(np.float64) @ b.astype(np.float64).T)


def shared_image(box, swizzle):
    """The manual's picture: in line r of 128 bytes, chunk c trades places with c ^ r."""
    rows = box.reshape(-1, box.shape[-1]).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, max(swizzle - rows.shape[1], 0))))
    lines = np.pad(rows.ravel(), (0, 8192 - rows.size)).reshape(-1, 8, 16)
    line, chunk = np.indices(lines.shape[:2])
    return lines[line, chunk ^ line % (swizzle // 16)].ravel()


# The array's shape, the box, its first element, and the swizzle.
BOXES = {
    "inside": (np.uint16, (40, 128), (16, 64), (8, 64), 128),
    "swizzle_64": (np.uint32, (40, 32), (24, 16), (3, 4), 64),
    "swizzle_32": (np.uint8, (40, 64), (32, 32), (20, 48), 32),
    "narrower_than_swizzle": (np.uint16, (16, 64), (16, 16), (0, 8), 128),
    "wide_without_swizzle": (np.uint32, (9, 300), (4, 256), (7, 100), 16),
    "row_ends_off_16_bytes": (np.uint16, (10, 43), (16, 64), (0, 0), 128),
    "row_ends_on_odd_byte": (np.uint8, (10, 37), (8, 32), (4, 16), 16),
    "row_shorter_than_16_bytes": (np.uint32, (5, 3), (8, 8), (0, 0), 32),
    "wholly_outside": (np.uint16, (8, 64), (8, 64), (100, 640), 128),
    "negative": (np.uint16, (8, 64), (8, 32), (-3, -8), 64),
    "rank_1": (np.uint64, (45,), (32,), (20,), 16),
    "rank_3": (np.uint16, (3, 10, 24), (2, 8, 16), (2, 4, 16), 32),
    "rank_5": (np.uint32, (2, 3, 2, 5, 6), (2, 2, 1, 4, 4), (1, 2, 1, 2, 4), 16),
}


@pytest.mark.parametrize("case", BOXES)
def test_tma(gpu, case):
    dtype, shape, box, first, swizzle = BOXES[case]
    # Rows lie in longer ones, whose rest a load must not show.
    padded = (*shape[:-1], (shape[-1] // 16 + 2) * 16)
    values = np.random.default_rng(0).integers(1, 255, padded).astype(dtype)
    source, target = upload(gpu, values), upload(gpu, np.full(padded, 255, dtype))
    maps = [tensor_map(gpu, array[..., : shape[-1]], box, swizzle) for array in (source, target)]
    image = upload(gpu, np.zeros(8192, np.uint8))
    loaded, stored = np.zeros(box, dtype), gpu.numpy(target)
    stores = min(first) >= 0
    # A store overruns a row up to the next multiple of 16 bytes.
    overrun = (*shape[:-1], shape[-1] + -shape[-1] % (16 // values.itemsize))
    for index in itertools.product(*map(range, box)):
        at = tuple(np.add(first, index))
        if all(0 <= i < extent for i, extent in zip(at, shape)):
            loaded[index] = values[at]
        if stores and all(i < extent for i, extent in zip(at, overrun)):
            stored[at] = loaded[index]

    coordinates = np.array(first[::-1], np.int32)
    kernel = source_of("tma", RANK=len(shape))
    run(gpu, kernel, *maps, coordinates, loaded.nbytes, int(stores), image)
    assert_array_equal(gpu.numpy(image), shared_image(loaded, swizzle))
    assert_array_equal(gpu.numpy(target), stored)


@pytest.mark.parametrize(
    ("select", "box", "swizzle"),
    [
        pytest.param(np.s_[:, 4:], (8, 8), 16, id="misaligned"),
        pytest.param(np.s_[:0], (8, 8), 16, id="empty"),
        pytest.param(np.s_[:], (257, 8), 16, id="tall_box"),
        pytest.param(np.s_[:], (8, 4), 16, id="narrow_box"),
        pytest.param(np.s_[:], (8, 32), 32, id="wider_than_swizzle"),
    ],
)
def test_tensor_maps_that_break_a_rule_are_refused(gpu, select, box, swizzle):
    array = upload(gpu, np.zeros((16, 64), np.uint16))
    with pytest.raises(OSError, match=r"cuTensorMapEncodeTiled returned 1\b"):
        tensor_map(gpu, array[select], box, swizzle)


def test_shuffles_barriers_copies_and_matrix_moves(gpu):
    data = np.arange(1024, dtype=np.uint16).reshape(128, 8) * 61 + 257
    out = upload(gpu, np.zeros((8, 128, 8), np.uint16))
    run(gpu, source_of("warps"), upload(gpu, data), out)
    out = gpu.numpy(out)

    thread = np.arange(128)
    shuffled = [thread ^ 5, thread // 32 * 32 + thread * 3 % 32, np.ones(128), thread >= 64]
    assert_array_equal(out[0].view(np.uint32).T, shuffled)
    kept = np.arange(16) < (thread % 17)[:, None]
    assert_array_equal(out[1].view(np.uint8), (data.view(np.uint8) * kept)[::-1])
    matrices = data.reshape(4, 4, 8, 8)  # warp, matrix, row, column
    fragments = data.reshape(4, 8, 4, 4, 2)  # warp, row, pair of columns, matrix, column in pair
    for row, flip in enumerate([lambda x: x, lambda x: x.swapaxes(2, 3)]):
        loaded = flip(matrices).reshape(4, 4, 8, 4, 2).transpose(0, 2, 3, 1, 4)
        assert_array_equal(out[2 + row], loaded.reshape(128, 8))
        stored = flip(fragments.transpose(0, 3, 1, 2, 4).reshape(4, 4, 8, 8))
        assert_array_equal(out[4 + row], stored.reshape(128, 8))
    assert_array_equal(out[6], data)
    votes = [thread >= 0, thread // 32 != 2, thread < 32, thread < 0]
    assert_array_equal(out[7].view(np.uint32).T, votes)


def as_type(function, dtype):
    return lambda x, y: function(x.view(dtype), y.view(dtype)).view(x.dtype)


def atomics_of(bits):
    if bits == 16:
        return {"add_f16": as_type(np.add, np.float16), "add_bf16": as_type(np.add, bfloat16)}
    return {
        "add": np.add,
        "exchange": lambda _, y: y,
        "min_signed": as_type(np.minimum, f"int{bits}"),
        "max_signed": as_type(np.maximum, f"int{bits}"),
        "min_unsigned": np.minimum,
        "max_unsigned": np.maximum,
        "bit_and": np.bitwise_and,
        "bit_or": np.bitwise_or,
        "bit_xor": np.bitwise_xor,
        "add_float": as_type(np.add, f"float{bits}"),
    } | ({"increment": lambda x, y: np.where(x >= y, 0, x + 1)} if bits == 32 else {})


def atomics_source(bits):
    names = ", ".join(f"Atomic::{name}" for name in atomics_of(bits))
    return source_of("atomics", WORD=f"u{bits}", ATOMICS=names)


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_atomics(gpu, bits):
    x, y = np.random.default_rng(0).normal(size=(2, 128)).astype(f"float{bits}").view(f"uint{bits}")
    y[::4] = x[::4]
    expected = [combine(x, y) for combine in atomics_of(bits).values()] + [np.where(x == y, 7, x)]
    before = np.tile(x, (len(expected), 1))
    words, old = upload(gpu, before), upload(gpu, np.zeros_like(before))
    run(gpu, atomics_source(bits), words, upload(gpu, y), old)
    assert_array_equal(gpu.numpy(words), expected)
    assert_array_equal(gpu.numpy(old), before)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
def test_the_sources_compile_for_real_targets(arch):
    raw_cuda.require_nvrtc()
    sources = [source_of("warps"), mma_sync_source("s8", "u8"), atomics_source(64)]
    if arch == "sm_90a":
        sources += [source_of("tma", RANK=5), atomics_source(16)]
        sources += [wgmma_source(*case) for case in WGMMAS]
    for source in sources:
        assert raw_cuda.compile_cuda(source, arch).startswith(b"\x7fELF")
