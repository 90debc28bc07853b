"""Other machines' CUDA: drivers that are old or not ready, and older NVRTCs.

A process loads each library once, so a mock runs in a process of its own.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
from ctypes import byref, c_void_p
from pathlib import Path

import pytest
from cpp_programs import example
from folders import ROOT, SUPPORT
from launchers import run_together

import tilewire as ct

NO_DEVICE, STUB, MISMATCH, NOT_READY, NOT_INITIALIZED = 100, 34, 803, 802, 3
PRINT_DEVICE = "print('on', ct.comm.run(lambda world: world.device, 2, {!r})[0])"
PRINT_NVRTC = "print(*ct._core.nvrtc_version())"


def mock_library(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [os.getenv("CXX", "c++"), "-xc", "-", "-shared", "-fPIC", "-nostdlib", "-o", path]
    subprocess.run([*command, f"-Wl,-soname,{path.name}"], input=source, text=True, check=True)
    return path


def mock_driver(folder, result=0, version=13000, gpus=1):
    """The variable that chooses it."""
    source = f"""
        int cuInit(unsigned flags) {{ return {result}; }}
        int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}
        int cuDeviceGetCount(int* count) {{ *count = {gpus}; return 0; }}
    """
    return {"TILEWIRE_LIBCUDA": str(mock_library(folder / "libmock.so", source))}


def mock_release(home, name, major, minor):
    """An NVRTC or an nvJitLink that only tells its version."""
    source = f"int {name}Version(int* a, int* b) {{ *a = {major}; *b = {minor}; return 0; }}"
    return mock_library(home / "lib" / f"lib{name}.so.{major}", source)


def python(statement, **variables):
    command = [sys.executable, "-c", f"import tilewire as ct\n{statement}"]
    return run_together([command], [variables])[0]


def info(label, **variables):
    report = run_together([[sys.executable, "-m", "tilewire", "info"]], [variables])[0].output
    return re.search(rf"^{label}  +(.*)", report, re.MULTILINE)[1]


def skip_if_the_system_has(file):
    on_path = python(f"import ctypes; ctypes.CDLL({file!r})").status == 0
    if on_path or Path("/usr/local/cuda/lib64", file).exists():
        pytest.skip(f"needs a machine with no {file}")


UNUSABLE_DRIVERS = {
    "not ready": ({"result": NOT_READY}, "nvidia-fabricmanager"),
    "mismatched": ({"result": MISMATCH}, "cannot start (CUDA error 803)"),
    "forked": ({"result": NOT_INITIALIZED}, "fork"),
    "old": ({"version": 12020}, "supports only CUDA 12.2"),
}
NO_GPU = {"stub": {"result": STUB}, "no device": {"result": NO_DEVICE}, "zero": {"gpus": 0}}


@pytest.mark.parametrize(("driver", "reason"), UNUSABLE_DRIVERS.values(), ids=UNUSABLE_DRIVERS)
class TestAnUnusableDriver:
    def test_raises_unless_the_cpu_is_chosen(self, tmp_path, driver, reason):
        program = "\n".join(map(PRINT_DEVICE.format, ["cpu", None]))
        first, *_, last = python(program, **mock_driver(tmp_path, **driver)).output.splitlines()
        assert first == "on cpu"
        assert last.startswith("RuntimeError") and reason in last

    def test_throws_in_cpp(self, tmp_path, driver, reason):
        (ending,) = run_together([[example("remote_add")]], [mock_driver(tmp_path, **driver)])
        assert ending.status == 1 and reason in ending.output


def test_a_driver_that_was_chosen_and_is_missing_raises():
    ending = python(PRINT_DEVICE.format(None), TILEWIRE_LIBCUDA="/no/such.so")
    assert "TILEWIRE_LIBCUDA cannot be loaded" in ending.output


@pytest.mark.parametrize("driver", NO_GPU.values(), ids=NO_GPU)
def test_without_a_gpu_only_the_default_is_the_cpu(tmp_path, driver):
    program = "\n".join(map(PRINT_DEVICE.format, [None, "cuda"]))
    first, *_, last = python(program, **mock_driver(tmp_path, **driver)).output.splitlines()
    assert first == "on cpu"
    assert last.startswith("RuntimeError: No ")


@pytest.mark.parametrize(("result", "state"), [(NOT_READY, "unusable."), (NO_DEVICE, "none.")])
def test_info_tells_an_unusable_driver_from_none(tmp_path, result, state):
    assert info("GPU", **mock_driver(tmp_path, result)).startswith(state)


def test_each_partitions_stream_is_in_a_green_context_of_its_own(gpu):
    """Like release 550 of the driver, the emulator has no `cuGreenCtxStreamCreate`."""
    if ct._core.gpu_count() > 1:
        pytest.skip("needs PEs that share one GPU")

    def green_context(world):
        found = c_void_p()
        gpu.call("cuStreamGetGreenCtx", c_void_p(world.stream.__cuda_stream__()[1]), byref(found))
        return found.value

    first, second = ct.comm.run(green_context, 2, "cuda")
    assert first and second and first != second


@pytest.fixture
def cuda_12(tmp_path):
    """Runs a statement with a CUDA 12 driver, `tmp_path`'s wheels and its folder `toolkit`."""
    variables = mock_driver(tmp_path, version=12040) | {"CUDA_HOME": str(tmp_path / "toolkit")}

    def run(statement, **more):
        choose = f"ct._core.set_package_folders([{str(tmp_path)!r}])\n"
        return python(choose + statement, **variables, **more).output.splitlines()[-1]

    return run


def test_an_old_wheel_does_not_hide_a_newer_toolkit(tmp_path, cuda_12):
    mock_release(tmp_path / "nvidia" / "cuda_nvrtc", "nvrtc", 12, 4)
    mock_release(tmp_path / "nvidia" / "nvjitlink", "nvJitLink", 12, 4)
    nvrtc = mock_release(tmp_path / "toolkit", "nvrtc", 12, 6)
    linker = mock_release(tmp_path / "toolkit", "nvJitLink", 12, 6)
    assert cuda_12(PRINT_NVRTC) == f"12 6 {nvrtc}"
    assert cuda_12("print(*ct._core.linker_version())") == f"12 6 {linker}"


def test_an_old_wheel_does_not_hide_the_library_path(tmp_path, cuda_12):
    skip_if_the_system_has("libnvrtc.so.12")
    mock_release(tmp_path / "nvidia" / "cuda_nvrtc", "nvrtc", 12, 4)
    nvrtc = mock_release(tmp_path / "module", "nvrtc", 12, 8)
    assert cuda_12(PRINT_NVRTC, LD_LIBRARY_PATH=str(nvrtc.parent)) == f"12 8 {nvrtc}"


def test_an_old_nvrtc_is_refused_with_the_remedy(tmp_path, cuda_12):
    old = mock_release(tmp_path / "nvidia" / "cuda_nvrtc", "nvrtc", 12, 5)
    problem = f"NVRTC must be 12.6 or later, but {old} is 12.5"
    assert f"{problem}: correct TILEWIRE" in cuda_12(PRINT_NVRTC, TILEWIRE_LIBNVRTC=str(old))
    skip_if_the_system_has("libnvrtc.so.12")
    assert f"{problem}: run `pip install 'nvidia-cuda-nvrtc-cu12>=12.6'`" in cuda_12(PRINT_NVRTC)


@pytest.mark.parametrize("major", [12, 13])
def test_the_nvshmem_to_install_is_that_of_nvrtc(tmp_path, cuda_12, major):
    skip_if_the_system_has("libnvshmem_host.so.3")
    nvrtc = mock_release(tmp_path, "nvrtc", major, 6)
    message = cuda_12("ct._core.nvshmem_version()", TILEWIRE_LIBNVRTC=str(nvrtc), NVSHMEM_HOME="")
    (extra,) = re.findall(r"pip install 'tilewire\[(.*)\]'", message)
    project = (ROOT / "pyproject.toml").read_text()
    assert f'\n{extra} = [\n  "nvidia-nvshmem-cu{major}>=' in project


@pytest.fixture
def oldest_nvrtc():
    """Runs a statement with the real library, and the kernels of test_ptx.py."""
    wheel = next(iter(importlib.metadata.distributions(name="nvidia-cuda-nvrtc-cu12")), None)
    if wheel is None or not wheel.version.startswith("12.6."):
        pytest.skip("needs nvidia-cuda-nvrtc-cu12 12.6, from the dependency group `test`")
    library = wheel.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    folders = [str(folder) for folder in (Path(__file__).parent, SUPPORT, ROOT)]
    start = f"import sys; sys.path += {folders}; from test_ptx import *\n"
    return lambda statement: python(start + statement, TILEWIRE_LIBNVRTC=str(library))


@pytest.mark.parametrize(
    "statement",
    [
        "test_products_use_tma_and_wgmma('attention')",
        "test_the_all_gather_gemm_uses_tma_and_wgmma()",
        "test_other_architectures_get_the_portable_path('fp8_gemm', 'sm_89')",
    ],
)
def test_the_oldest_nvrtc_compiles_kernels(oldest_nvrtc, statement):
    ending = oldest_nvrtc(statement)
    assert ending.status == 0, ending.output


def test_a_gpu_that_nvrtc_does_not_know(oldest_nvrtc):
    output = oldest_nvrtc(
        "from cache_checks import inspect\nprint(inspect(arch='sm_88').ptx)\ninspect(arch='sm_100')"
    ).output
    assert ".target sm_80" in output  # The nearest, sm_87, is a Tegra.
    assert re.search(r"NVRTC 12.6 \(.*\) cannot compile for sm_100: install a later one", output)
