"""examples/device_library.cu: the whole program by nvcc, and its kernel alone on any GPU."""

import shutil
import subprocess

import numpy as np
import pytest
import raw_cuda
from numpy.testing import assert_array_equal

from bench.bare_cuda import INCLUDE

EXAMPLE = INCLUDE.parent / "examples" / "device_library.cu"
PES, THREADS, LENGTH = 4, 256, 1024
HEAP_BYTES = 512 << 10

# Stands in for the example's host code. The PEs are blocks, and `rows` is (PE, row, element) with
# the sum as the last row.
HARNESS = f"""
extern "C" __global__ void __launch_bounds__({THREADS}) test(
    char* heaps, float* rows, unsigned* dead) {{
  using namespace tw;
  static_assert(kPes == {PES} && kThreads == {THREADS} && kLength == {LENGTH});
  static_assert(sizeof(Heap) + sizeof(Failure) <= {HEAP_BYTES});
  const int me = cta_index<0>();
  Heap* heap = reinterpret_cast<Heap*>(heaps + me * {HEAP_BYTES});
  Copies<kPes> copies;
  for (int pe = 0; pe < kPes; ++pe) copies.offsets[pe] = (pe - me) * {HEAP_BYTES};
  const World world{{me, 0, 20'000'000'000, dead, (Failure*)(heap + 1), &heap->failure_claim}};
  rows += me * (kPes + 1) * kLength;
  get<Group<kThreads>>(heap->rows[me], rows + me * kLength, kLength);
  gather_and_sum({{world, {{{{me, 0, 1, 0, 1, heap->scratch}}, copies}}, {{heap, copies}}}});
  get<Group<kThreads>>(rows, heap->rows[0], kPes * kLength);
  get<Group<kThreads>>(rows + kPes * kLength, heap->sum, kLength);
}}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    nvcc = shutil.which("nvcc") or pytest.skip("needs nvcc")
    path = tmp_path_factory.mktemp("example") / "device_library"
    options = ["-std=c++20", "-arch=sm_90a", "-Werror=all-warnings", f"-I{INCLUDE}"]
    built = subprocess.run([nvcc, *options, EXAMPLE, "-o", path], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return path


def test_nvcc_compiles_it(program):
    assert program.exists()


def test_the_program_is_right_on_every_pe(gpu, request):
    if gpu.name == "host_gpu":
        pytest.skip("the GPU emulator has no CUDA runtime")
    ran = subprocess.run([request.getfixturevalue("program")], capture_output=True, text=True)
    if "no kernel image" in ran.stderr:
        pytest.skip("needs a Hopper GPU")
    assert ran.stdout.splitlines() == [f"PE {pe} is right" for pe in range(PES)], ran.stderr
    assert ran.returncode == 0


def test_the_kernel_gathers_and_sums(gpu, monkeypatch):
    kernel, _ = EXAMPLE.read_text().split("// ---- The host")
    as_function = kernel.replace("__global__", "__device__").replace("__grid_constant__ ", "")
    # The library has a `test` of its own, so it must stay out of the global namespace.
    monkeypatch.setattr(raw_cuda, "PREAMBLE", "")
    inputs = np.random.default_rng(0).standard_normal((PES, LENGTH), np.float32)
    rows = np.full((PES, PES + 1, LENGTH), np.nan, np.float32)
    rows[range(PES), range(PES)] = inputs
    arrays = np.zeros(PES * HEAP_BYTES, np.uint8), rows, np.zeros(2, np.uint32)
    heaps, rows, dead = (raw_cuda.upload(gpu, each) for each in arrays)

    raw_cuda.run(gpu, as_function + HARNESS, heaps, rows, dead, blocks=PES, threads=THREADS)

    assert not gpu.numpy(dead).any()
    assert_array_equal(gpu.numpy(rows), [[*inputs, sum(inputs)]] * PES)
