"""Fixtures that run one test on every back end.

A process loads one CUDA driver, so the suite runs twice. Plain `pytest` covers the CPU and a real
GPU, if there is one. `pytest --host-gpu FOLDER` runs only the tests that take `device` or `gpu`, on
the GPU emulator that was built in FOLDER.
"""

import functools
import importlib.util
import os
import signal
from pathlib import Path

import pytest
from devices import Cpu, Gpu
from launchers import Hosts

import tilewire as ct

EMULATED_LIBRARIES = {
    "LIBCUDA": "*cuda*.so",
    "LIBNVRTC": "*nvrtc*.so",
    "LIBNVSHMEM": "*cuda*.so",
    "LIBNVML": "*cuda*.so",
    "LIBNVJITLINK": "*nvrtc*.so",
}


def pytest_addoption(parser):
    parser.addoption(
        "--host-gpu",
        type=Path,
        metavar="FOLDER",
        help="run the GPU tests on the emulated libcuda and libnvrtc in FOLDER",
    )
    parser.addoption(
        "--update-reference",
        action="store_true",
        help="write the compiler's output to tests/reference, instead of comparing it",
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "broad: one of many cases, which --host-gpu compiles only under -m broad"
    )
    os.environ["TILEWIRE_VERIFY_PASSES"] = "1"
    if folder := config.getoption("--host-gpu"):
        for variable, pattern in EMULATED_LIBRARIES.items():
            library = next(folder.resolve().glob(pattern), None)
            if library is None:
                raise pytest.UsageError(f"--host-gpu: {folder} has no {pattern}; build it first")
            os.environ[f"TILEWIRE_{variable}"] = str(library)


def pytest_generate_tests(metafunc):
    on_emulator = metafunc.config.getoption("--host-gpu")
    for fixture, real in [("device", ["cpu", "cuda"]), ("gpu", ["cuda"])]:
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, ["host_gpu"] if on_emulator else real, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--host-gpu"):
        others = {item for item in items if not {"device", "gpu"} & set(item.fixturenames)}
        if "broad" not in config.getoption("markexpr"):
            others |= {item for item in items if item.get_closest_marker("broad")}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


@functools.cache
def open_device(name):
    """The device, or the reason why there is none. A driver that cannot start raises."""
    if name == "cuda" and not ct._core.has_gpu():
        return "needs an NVIDIA GPU"
    return Cpu() if name == "cpu" else Gpu(name)


def use_device(request):
    opened = open_device(request.param)
    if isinstance(opened, str):
        pytest.skip(opened)
    yield opened
    opened.synchronize()  # A fault fails the test that caused it, and not only the next.
    opened.release_memory()


@pytest.fixture
def device(request):
    """The CPU and a real GPU, or the GPU emulator. See devices.py."""
    yield from use_device(request)


@pytest.fixture
def gpu(request):
    """Like `device`, without the CPU."""
    yield from use_device(request)


@pytest.fixture(params=["peer access", "multicast"])
def gpus(request, gpu, monkeypatch):
    """Two or more GPUs that reach each other's memory, without multicast and then with it."""
    if gpu.name == "host_gpu":
        monkeypatch.setenv("TILEWIRE_HOST_GPU_DEVICES", "4")
        monkeypatch.setenv("TILEWIRE_HOST_GPU_MULTICAST", "1")
    if request.param == "peer access":
        monkeypatch.setenv("TILEWIRE_NO_MULTICAST", "1")
    count = ct._core.gpu_count()
    found = ct.comm.run(
        lambda world: (world.transport, world.split_multicast().n_pes), count, "cuda"
    )
    if gpu.name != "host_gpu" and found[0] != (
        "peer access",
        count if request.param == "multicast" else 1,
    ):
        pytest.skip(f"needs several GPUs with {request.param}")
    opened = [Gpu(gpu.name, ordinal) for ordinal in range(count)]
    yield opened
    for each in opened:
        each.release_memory()


@pytest.fixture
def hosts(tmp_path):
    """Two machines, made of network namespaces."""
    made = Hosts(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every run starts from a cold cache, and leaves the user's alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_TILE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "repeatable",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell's background job ignores SIGINT, and the tests of Ctrl-C would wait for ever."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
