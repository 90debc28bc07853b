"""What the CPU back end adds to the language's promises: exact rounding, safety and threads."""

import operator
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy_tiles import numpy_dtype

import tilewire as ct

RN, RZ, RM, RP = (getattr(ct.RoundingMode, name) for name in ["RN", "RZ", "RM", "RP"])
SIZE = 256


def mapped(function, dtype, *arrays):
    """`function` of the tiles of 1-D arrays."""

    @ct.kernel
    def kernel(out, inputs):
        tiles = tuple(ct.load(x, (ct.bid(0),), (SIZE,)) for x in ct.static_iter(inputs))
        ct.store(out, (ct.bid(0),), function(*tiles))

    out = np.zeros(len(arrays[0]), dtype)
    ct.launch(None, (ct.cdiv(len(out), SIZE),), kernel, (out, arrays))
    return out


def rounded(exact, dtype, mode):
    """The neighbour of the fraction `exact` that `mode` chooses."""
    near = dtype(float(exact))
    candidates = [np.nextafter(near, dtype(-np.inf)), near, np.nextafter(near, dtype(np.inf))]
    below = max(x for x in candidates if Fraction(float(x)) <= exact)
    above = min(x for x in candidates if Fraction(float(x)) >= exact)
    return {RN: near, RM: below, RP: above, RZ: below if exact > 0 else above}[mode]


@pytest.mark.parametrize("mode", [RN, RZ, RM, RP])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
def test_arithmetic_rounds_in_the_direction_asked(name, dtype, mode):
    x, y = (np.random.default_rng(1).standard_normal((2, SIZE)) + 0.01).astype(dtype)
    ours, exactly = getattr(ct, name), getattr(operator, name)
    out = mapped(lambda a, b: ours(a, b, rounding_mode=mode), dtype, x, y)
    exact = [exactly(Fraction(float(a)), Fraction(float(b))) for a, b in zip(x, y)]
    np.testing.assert_array_equal(out, [rounded(value, dtype, mode) for value in exact])


@pytest.mark.parametrize("mode", [RN, RZ, RM, RP])
def test_narrowing_rounds_in_the_direction_asked(mode):
    x = np.random.default_rng(2).standard_normal(SIZE)
    out = mapped(lambda a: a.astype(ct.float32, rounding_mode=mode), np.float32, x)
    np.testing.assert_array_equal(out, [rounded(Fraction(v), np.float32, mode) for v in x])


def test_a_sum_keeps_its_rounding_direction():
    x = np.array([1] + [2.0**-40] * (SIZE - 1), np.float32)
    up = mapped(lambda a: ct.sum(a, rounding_mode=RP) + 0 * a, np.float32, x)
    down = mapped(lambda a: ct.sum(a, rounding_mode=RM) + 0 * a, np.float32, x)
    assert up[0] > 1 == down[0]


def test_flushing_covers_operands_and_results():
    x, y = np.array([[1e-40, -1e-30, 3], [1e30, 1e-10, 2]], np.float32)
    out = mapped(lambda a, b: ct.mul(a, b, flush_to_zero=True), np.float32, x, y)
    assert out.tobytes() == np.array([0.0, -0.0, 6], np.float32).tobytes()
    assert mapped(lambda a, b: a * b, np.float32, x, y).all()


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
)
@pytest.mark.parametrize("source", [np.float32, np.float64, np.int32])
def test_narrow_floats_agree_with_ml_dtypes(name, source):
    dtype, narrow = numpy_dtype(name), getattr(ct, name)
    greatest = min(float(ml_dtypes.finfo(dtype).max), 2**20)
    x = (np.linspace(-1, 1, 4001, dtype=np.float32) ** 7 * greatest).astype(source)
    out = mapped(lambda a: a.astype(narrow).astype(ct.float32), np.float32, x)
    np.testing.assert_array_equal(out, x.astype(dtype).astype(np.float32))


def test_a_long_integer_is_rounded_once():
    x = np.array([2**62 + 2**54 + 1], np.int64)
    assert float(mapped(lambda a: a.astype(ct.bfloat16), ml_dtypes.bfloat16, x)[0]) == 2**62 + 2**55


def test_four_bit_floats_pack_low_half_first():
    codes = np.arange(SIZE, dtype=np.uint8)

    def swap_halves(packed):
        pairs = ct.unpack_from_bytes(packed, ct.float4_e2m1fn).reshape((SIZE, 2))
        low, high = pairs.extract((0, 0), (SIZE, 1)), pairs.extract((0, 1), (SIZE, 1))
        return ct.pack_to_bytes(ct.cat((high, low), 1))

    def first_value(packed):
        values = ct.unpack_from_bytes(packed, ct.float4_e2m1fn).astype(ct.float32)
        return values.reshape((SIZE, 2)).extract((0, 0), (SIZE, 1)).reshape((SIZE,))

    np.testing.assert_array_equal(mapped(swap_halves, np.uint8, codes), codes << 4 | codes >> 4)
    assert list(mapped(first_value, np.float32, codes)[:8]) == [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def test_a_reduction_keeps_its_elements_in_order():
    x = np.zeros(SIZE, np.int32)
    x[[77, 130, 201]] = 5, 6, 7

    def first_not_zero(a):
        return ct.reduce(a, 0, lambda left, right: ct.where(left != 0, left, right), 0) + 0 * a

    assert mapped(first_not_zero, np.int32, x)[0] == 5


def test_a_half_precision_sum_is_rounded_once():
    x = np.array([2048] + [1] * (SIZE - 2) + [0], np.float16)
    assert mapped(lambda a: ct.sum(a) + 0 * a, np.float16, x)[0] == 2048 + SIZE - 2


@pytest.mark.parametrize("offset", [-(2**31), -5, -1, 1, 3, 2**23, 2**31 - 1])
def test_no_index_reaches_outside_an_array(offset):
    @ct.kernel
    def kernel(x, at):
        ct.store(
            x, (at, at), ct.load(x, (-at, at), (8, 8), check_bounds=False) + 1, check_bounds=False
        )
        indices = ct.arange(8, dtype=ct.int32) * at
        ct.scatter(x, (indices, -indices), 1, check_bounds=False)
        ct.atomic_add(x, (indices[:, None], indices), 1, check_bounds=False)

    memory = np.zeros((64, 64), np.int32)
    ct.launch(None, (1,), kernel, (memory[35:30:-1, 30:35], offset))
    assert memory[35, 30] > 0
    memory[31:36, 30:35] = 0
    assert not memory.any()


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float16, np.float32, np.float64])
def test_atomics_lose_nothing_across_threads(dtype):
    @ct.kernel
    def count(totals):
        ct.atomic_add(totals, ct.arange(SIZE, dtype=ct.int32), 1)

    totals = np.zeros(SIZE, dtype)
    ct.launch(None, (2000,), count, (totals,))
    np.testing.assert_array_equal(totals, 2000)


@ct.kernel
def copy_rows(x, y):
    ct.store(y, (ct.bid(0), 0), ct.load(x, (ct.bid(0), 0), (4, 2048)))


@pytest.mark.parametrize("rows", [7, 1 << 14])  # The larger array is written past the caches.
@pytest.mark.parametrize("view", [np.s_[:, 3:2051], np.s_[::-1, 2049:1:-1], np.s_[1:, 5:1000]])
def test_a_tile_is_copied_between_any_views(rows, view):
    x = np.random.default_rng(0).integers(1, 256, (rows, 2048), np.uint8)
    y, expected = np.zeros((2, rows, 2061), np.uint8)
    ct.launch(None, (ct.cdiv(rows, 4),), copy_rows, (x, y[view]))
    expected[view] = x[tuple(map(slice, expected[view].shape))]
    np.testing.assert_array_equal(y, expected)


def test_a_tile_is_read_whole_before_it_overwrites_itself():
    @ct.kernel
    def shift_down(x):
        ct.store(x.slice(0, 1, 5), (0, 0), ct.load(x, (0, 0), (4, 256)))

    x = np.arange(5 * 300, dtype=np.int32).reshape(5, 300)
    expected = x.copy()
    expected[1:, :256] = x[:4, :256]
    ct.launch(None, (1,), shift_down, (x,))
    np.testing.assert_array_equal(x, expected)


def test_a_spin_lock_guards_plain_accesses():
    @ct.kernel
    def count(lock, total):
        while ct.atomic_cas(lock, 0, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) != 0:
            pass
        ct.store(total, (0,), ct.load(total, (0,), (SIZE,)) + 1)
        ct.atomic_xchg(lock, 0, 0, memory_order=ct.MemoryOrder.RELEASE)

    lock, total = np.zeros(1, np.int32), np.zeros(SIZE, np.int32)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: ct.launch(None, (3000,), count, (lock, total)), range(8)))
    np.testing.assert_array_equal(total, 8 * 3000)


def test_print_shows_tiles_as_lists(capfd):
    @ct.kernel
    def kernel():
        tile = ct.arange(4, dtype=ct.int32).reshape((2, 2)) - 1
        ct.printf("%d 100%% %x|%5.2f|%u\n", tile, ct.int8(-1), ct.float16(0.5), ct.uint64(2**63))

    ct.launch(None, (1,), kernel, ())
    assert capfd.readouterr().out == f"[[-1, 0], [1, 2]] 100% ffffffff| 0.50|{2**63}\n"


def test_a_false_assertion_prints_each_element_and_fails(capfd):
    @ct.kernel
    def kernel():
        ct.assert_(ct.arange(8, dtype=ct.int32).reshape((2, 4)) < 6, "too %s big")

    with pytest.raises(RuntimeError, match=r"test_cpu.py:\d+: assertion failed .* too %s big"):
        ct.launch(None, (1,), kernel, ())
    endings = [line.split("failed")[1] for line in capfd.readouterr().out.splitlines()]
    assert endings == [" at element [1, 2]: too %s big", " at element [1, 3]: too %s big"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_all_reduce_adds_in_the_order_of_the_pes(dtype):
    parts = np.random.default_rng(3).standard_normal((5, 8 * SIZE)).astype(dtype)

    def main(world):
        return mapped(ct.comm.all_reduce, dtype, parts[world.my_pe])

    expected = sum(parts.astype(np.float32)).astype(dtype)
    for total in ct.comm.run(main, n_pes=5, device="cpu"):
        np.testing.assert_array_equal(total, expected)


def run_script(tmp_path, body, **environment):
    prelude = """
        import os, signal, threading
        import numpy as np
        import tilewire as ct

        @ct.kernel
        def count_down(x, start):
            while start != 0:
                start -= ct.load(x, (0,), ())
            ct.store(x, (ct.bid(0) + 1,), ct.full((1,), start + 7, ct.int32))

        x = np.ones(65, np.int32)
        """
    path = tmp_path / "script.py"
    path.write_text(textwrap.dedent(prelude) + textwrap.dedent(body))
    command, environment = [sys.executable, path], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_the_child_of_a_fork_gets_its_own_threads(tmp_path):
    body = """
        ct.launch(None, (64,), count_down, (x, 10000))
        if os.fork() == 0:
            x[:] = 1
            ct.launch(None, (64,), count_down, (x, 10000))
            print(x.sum(), len(os.listdir("/proc/self/task")), flush=True)
            os._exit(0)
        os.wait()
        """
    assert run_script(tmp_path, body, TILEWIRE_CPU_THREADS="3").stdout == "449 3\n"


def test_ctrl_c_stops_an_endless_kernel(tmp_path):
    body = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ct.launch(None, (64,), count_down, (x, 1))
        x[0] = 0
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            ct.launch(None, (64,), count_down, (x, 1))
        except KeyboardInterrupt:
            print("stopped")
        """
    assert run_script(tmp_path, body).stdout == "stopped\n"


def test_ctrl_c_in_a_worlds_kernel_is_raised_by_every_later_call(tmp_path):
    body = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world = ct.comm.init("cpu")
        ct.launch(None, (1,), count_down, (x, 1))
        x[0] = 0
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        endless = lambda: ct.launch(None, (1,), count_down, (x, 1))
        for call in [endless, world.barrier, world.barrier]:
            try:
                call()
            except KeyboardInterrupt:
                print("stopped")
        """
    assert run_script(tmp_path, body).stdout == "stopped\n" * 3


def test_a_bad_thread_count_is_refused(tmp_path):
    body = "ct.launch(None, (1,), count_down, (x, 1))"
    result = run_script(tmp_path, body, TILEWIRE_CPU_THREADS="many")
    assert "ValueError: TILEWIRE_CPU_THREADS is 'many'" in result.stderr
