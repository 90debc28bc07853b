"""The C++ examples, built against the installed package, and the export that one of them needs."""

import sys

import numpy as np
import pytest
import raw_cuda
from cpp_programs import assert_right_on_four_pes, build, example
from folders import JOBS, ROOT
from launchers import open_mpi, run_together

import tilewire as ct

KERNEL_TO_EXPORT = ROOT / "examples" / "cpp" / "kernel_to_export.py"
WITHOUT_NVRTC = {"TILEWIRE_LIBNVRTC": "/missing/libnvrtc.so", "CUDA_TILE_CACHE_DIR": "off"}


def run(*command, **environment):
    return run_together([command], [environment])[0]


def export(*words):
    return run(sys.executable, "-m", "tilewire", "export", *words)


@pytest.mark.parametrize("name", ["remote_add", "all_gather_matmul"])
class TestExample:
    def test_is_right(self, name, device):
        assert_right_on_four_pes(run(example(name), device.comm), device.comm)

    def test_passes_the_checker(self, name):
        assert_right_on_four_pes(run(example(name), TILEWIRE_CHECK="1"))

    def test_is_right_under_mpirun(self, name):
        assert_right_on_four_pes(open_mpi(["cpu"], program=example(name)))


def test_an_example_is_right_across_hosts(hosts):
    assert_right_on_four_pes(open_mpi(["cpu"], hosts, program=example("all_gather_matmul")))
    assert hosts.bytes_on_link() > 8 * 130 * 136 * 2  # the shards that change hosts


def test_an_exported_kernel_runs_without_nvrtc(device, tmp_path):
    file = tmp_path / "a kernel.tw"
    arch = "cpu"
    if device.is_gpu:
        sm = ct._core.gpu_properties(0).sm
        arch = "sm_90a" if sm == 90 else f"sm_{sm}"
    ending = export("-o", file, "--arch", arch, KERNEL_TO_EXPORT)
    assert ending.status == 0, ending.output
    launched = run(example("launch_exported"), file, device.comm, **WITHOUT_NVRTC)
    assert_right_on_four_pes(launched, device.comm)


def test_without_a_cubin_the_kernel_is_compiled_from_its_ir(gpu, tmp_path):
    file = tmp_path / "kernel.tw"
    assert export("-o", file, "--arch", "cpu", KERNEL_TO_EXPORT).status == 0
    assert_right_on_four_pes(run(example("launch_exported"), file, "cuda"), "cuda")
    ending = run(example("launch_exported"), file, "cuda", **WITHOUT_NVRTC)
    assert "all_gather_matmul() was exported with no cubin for this launch on sm_" in ending.output


@ct.kernel
def fill(x, value: ct.Constant[int]):
    ct.store(x, 0, value)


def test_export_from_python_holds_a_cubin_for_each_architecture(tmp_path):
    raw_cuda.require_nvrtc()
    ct.export(fill, (np.zeros(1, np.int32), 3), tmp_path / "fill.tw", ["sm_80", "sm_90a"])
    assert (tmp_path / "fill.tw").read_bytes().count(b"\x7fELF") == 2


@pytest.mark.parametrize(
    ("launches", "options", "reason"),
    [
        ("pass", [], "launched no kernel"),
        ("launch(1); launch(2)", [], "different constants"),
        ("launch(1); launch(True)", [], "different constants"),
        ("launch(1)", ["--kernel", "other"], "it launched fill, but not other"),
        ("launch(1)", ["--arch", "hopper"], 'such as "sm_90a"'),
        ("launch(1); raise SystemExit('its own reason')", [], "its own reason"),
    ],
)
def test_an_export_that_fails_leaves_the_old_file(tmp_path, launches, options, reason):
    program, file = tmp_path / "program.py", tmp_path / "kernels.tw"
    program.write_text(
        "import numpy, cuda.tile as ct\n"
        "@ct.kernel\ndef fill(x, value: ct.Constant[int]):\n    ct.store(x, 0, value)\n"
        "launch = lambda value: ct.launch(None, (1,), fill, (numpy.zeros(1, 'i4'), value))\n"
        f"{launches}\n"
    )
    file.write_text("old")
    ending = export("-o", file, "--arch", "cpu", *options, program)
    assert ending.status != 0
    assert reason in ending.output
    assert file.read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kernels.tw", "program.py"]


def test_the_first_format_still_runs_on_a_gpu(gpu, tmp_path):
    if gpu.name == "host_gpu":
        pytest.skip("the file holds real cubins")
    program = build(JOBS / "stored_kernels.cpp", tmp_path / "program")
    assert_right_on_four_pes(run(program, ROOT / "tests/stored/kernels-1.tw"), "cuda")


def test_every_kind_of_channel_runs_on_a_gpu(gpu, tmp_path):
    program = build(JOBS / "channels.cpp", tmp_path / "program")
    ending = run(program, ROOT / "tests/stored/kernels-1-channels.tw")
    assert ending.status == 0, ending.output
    assert ending.output.count("wrong: []") == 4, ending.output
