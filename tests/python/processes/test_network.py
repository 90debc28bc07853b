"""GPU PEs that talk through NVSHMEM: how their kernels are linked, and that they run right."""

import ctypes
import re
import subprocess

import numpy as np
import pytest
import raw_cuda
from example_sizes import SMALL
from folders import TESTS
from job_checks import GPU_SUITE, assert_channels_pass, assert_tests_pass, broad
from launchers import open_mpi
from ops_checks import BF16
from pe_checks import right_neighbour

import tilewire as ct
from examples.all_gather_matmul import all_gather_matmul

# The one communication test that a network refuses.
HALVES = "tests/python/comm/test_access.py::test_floats_of_every_width_add_into_a_peer"
CHECKS = "support/jobs/network_checks.py"
DEVICE = ct.MemoryScope.DEVICE


@pytest.fixture
def nvshmem(monkeypatch):
    try:
        ct._core.nvshmem_version()
        ct._core.linker_version()
    except RuntimeError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("EXPECTED_TRANSPORT", "NVSHMEM")


@pytest.fixture
def unmapped(nvshmem, monkeypatch):
    monkeypatch.setenv("TILEWIRE_UNMAPPED_PEERS", "1")


def inspected(kernel, *args):
    raw_cuda.require_nvrtc()
    return ct.comm.run(lambda world: ct.inspect(kernel, args), 2, "cpu")[0]


def symbols_of(cubin, folder):
    """The size of each that is defined, by its name."""
    (folder / "kernel.cubin").write_bytes(cubin)
    table = subprocess.check_output(["nm", "-S", folder / "kernel.cubin"], text=True)
    return {name: int(size, 16) for size, name in re.findall(r"^\w+ (\w+) \w (.*)", table, re.M)}


def test_a_linked_gemm_keeps_its_pipeline(unmapped, tmp_path):
    a, b, c = (np.zeros(shape, BF16) for shape in [(256, 512), (512, 512), (512, 512)])
    raw_cuda.require_nvrtc()
    found, _ = ct.comm.run(
        lambda world: ct.inspect(all_gather_matmul, (world.gathered(a), b, c)), 2, "cpu"
    )
    assert "StagedTile" in found.source
    assert found.lowered_ir.count("tma_load") == 2 and "wgmma" in found.lowered_ir
    # ptxas names serialised products and an ignored setmaxnreg by these numbers.
    assert "registers" in found.log and "(C75" not in found.log
    symbols = symbols_of(found.cubin, tmp_path)
    assert {"nvshmemi_device_state_d", "nvshmemi_device_lib_version_d"} <= set(symbols)
    _, _, ships_lto_ir = ct._core.nvshmem_version()
    assert ("grow_registers" in found.source) != ships_lto_ir
    assert found.spilled_bytes == 0


@pytest.fixture
def transport(unmapped):
    """Where NVSHMEM notes the transport that it has chosen. Without a NIC it can choose no other
    than the proxy."""
    _, path, ships_lto_ir = ct._core.nvshmem_version()
    if not ships_lto_ir:
        pytest.skip("needs an NVSHMEM that ships LTO-IR")
    chosen = ctypes.c_int.in_dll(ctypes.CDLL(path), "nvshmem_selected_device_transport")
    before = chosen.value
    yield chosen
    chosen.value = before


def test_only_the_chosen_transport_is_linked(transport, tmp_path):
    @ct.kernel
    def kernel(flags):
        ct.comm.signal(flags, 0, 1, 1)

    sizes = []
    for transport.value, state in enumerate(["device", "ibgda_device", "gpunetio_device"]):
        cubin = inspected(kernel, np.zeros(1, np.int32)).cubin
        symbols = symbols_of(cubin, tmp_path)
        assert f"nvshmemi_{state}_state_d" in symbols
        assert not [name for name in symbols if "region_slow" in name or "region_end" in name]
        sizes.append(len(cubin))
    proxy, ibgda, gpunetio = sizes
    assert 2 * proxy < min(ibgda, gpunetio) and ibgda != gpunetio


def test_every_call_is_linked(unmapped, tmp_path):
    @ct.kernel
    def kernel(bytes_, halves, words, doubles):
        lanes = ct.arange(4, dtype=ct.int32)
        for x in ct.static_iter((bytes_, halves, words, doubles)):
            theirs = ct.comm.peer(x, right_neighbour())
            ct.scatter(theirs, 2 * lanes, ct.gather(theirs, 3 * lanes))
        for x in ct.static_iter((words, doubles)):
            theirs = ct.comm.peer(x, right_neighbour())
            for update in ct.static_iter((ct.atomic_add, ct.atomic_and, ct.atomic_or)):
                ct.atomic_xor(theirs, 0, update(theirs, 1, ct.full((), 2, x.dtype)))
            ct.comm.signal(x, 2, 1, ct.atomic_xchg(theirs, 3, ct.atomic_max(theirs, 4, 5)))
            ct.comm.signal(x, 2, 1, op="set")
        ct.comm.wait(words, 2, 1)
        ct.store(halves, 0, ct.comm.all_reduce(ct.comm.get(halves, 0, 64, 1)))

    found = inspected(kernel, *(np.zeros(64, f"i{size}") for size in (1, 2, 4, 8)))
    assert found.cubin.startswith(b"\x7fELF")
    symbols = symbols_of(found.cubin, tmp_path)
    assert "nvshmemi_device_state_d" in symbols
    # A call with the code of IBGDA or GPUNetIO in it is larger. Only a wait's is left so.
    calls = {name: size for name, size in symbols.items() if "nvshmemi_transfer" in name}
    assert [name for name in calls if calls[name] > 12 << 10 and "consistency" not in name] == []


def test_a_kernel_that_stays_on_its_pe_is_not_linked(unmapped):
    @ct.kernel
    def kernel(x):
        ct.store(x, 0, ct.load(x, 1, 64) + ct.comm.my_pe())

    found = inspected(kernel, np.zeros(128, np.int32))
    assert ".entry" in found.ptx and b"nvshmem" not in found.cubin


@ct.kernel
def count(x, totals):
    ct.store(x, 0, ct.load(x, 1, 64) + ct.comm.my_pe() + ct.comm.epoch(x))
    ct.atomic_add(totals, 0, 1)


@ct.kernel
def acquire(x, totals):
    ct.store(x, 0, ct.load(totals, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE, memory_scope=DEVICE))


@pytest.mark.parametrize("kernel", [count, acquire])
@pytest.mark.parametrize("is_symmetric", [False, True], ids=["private", "symmetric"])
def test_an_ordered_access_is_linked_only_on_symmetric_memory(unmapped, kernel, is_symmetric):
    def main(world):
        totals = (world if is_symmetric else np).zeros(4, np.int32)
        return ct.inspect(kernel, (world.zeros(128, np.int32), totals))

    raw_cuda.require_nvrtc()
    assert (b"nvshmem" in ct.comm.run(main, 2, "cpu")[0].cubin) == is_symmetric


@ct.kernel
def add_halves(x, flags):
    ct.comm.put(x, 0, ct.load(x, 1, 8), 1, op="add")


@ct.kernel
def wait_on_peer(x, flags):
    ct.comm.wait(ct.comm.peer(flags, 1), 0, 1)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(add_halves, "no atomics on float16"), (wait_on_peer, "cannot wait on a peer's flag")],
)
def test_what_a_network_cannot_do_is_refused(unmapped, kernel, reason):
    with pytest.raises(ct.TileUnsupportedFeatureError, match=reason) as caught:
        inspected(kernel, np.zeros(16, np.float16), np.zeros(1, np.int32))
    assert "ct.comm." in str(caught.value).splitlines()[-2]


@pytest.mark.parametrize("names", [["all_gather_matmul"], broad(list(SMALL))], ids=["one", "all"])
def test_the_examples_are_right(gpu, unmapped, names):
    ending = open_mpi([GPU_SUITE, "examples", *names], processes=2)
    assert ending.status == 0, ending.output
    assert len(re.findall(r"PE \d on cuda.*?right", ending.output)) == 2 * len(names)


def test_channels_cross_the_network(gpu, unmapped):
    assert_channels_pass(open_mpi, "cuda", "NVSHMEM")


@pytest.mark.parametrize("tests", ["comm/test_access.py", "comm/test_flags.py", CHECKS])
def test_the_communication_tests_pass(gpu, unmapped, tests, pytestconfig):
    every_case = ["-mbroad or not broad"] if "access" in tests else []
    assert_tests_pass(pytestconfig, open_mpi, TESTS / tests, f"--deselect={HALVES}", *every_case)


@pytest.mark.parametrize(
    "part", ["bit_for_bit", "combine_in_order", "not bit_for_bit and not combine_in_order"]
)
def test_the_tests_of_collectives_pass(gpu, unmapped, part, pytestconfig):
    """In parts, since each kernel takes seconds to link with the real NVSHMEM."""
    tests = TESTS / "comm/test_collectives.py"
    assert_tests_pass(pytestconfig, open_mpi, tests, f"-k{gpu.name} and ({part})")


@pytest.mark.parametrize("tests", [CHECKS, broad("comm/test_collectives.py")])
def test_neighbours_are_mapped_and_other_hosts_are_not(gpu, nvshmem, hosts, tests, pytestconfig):
    if gpu.name != "host_gpu":
        pytest.skip("NVSHMEM needs a real network between hosts")
    assert_tests_pass(pytestconfig, open_mpi, TESTS / tests, hosts=hosts)


@pytest.mark.parametrize("bootstrap", [{}, {"BOOTSTRAP": "MPI"}], ids=["unique id", "MPI"])
def test_its_own_variables_reach_nvshmem(gpu, unmapped, monkeypatch, bootstrap):
    if gpu.name == "host_gpu":
        pytest.skip("needs the real NVSHMEM, which prints its settings")
    settings = {"INFO": "true", "REMOTE_TRANSPORT": "ibdevx", "ENABLE_NIC_PE_MAPPING": "true"}
    settings |= bootstrap
    for name, value in settings.items():
        monkeypatch.setenv(f"NVSHMEM_{name}", value)
    ending = open_mpi([GPU_SUITE, "examples", "remote_add"], processes=2)
    assert ending.status == 0, ending.output
    printed = dict(re.findall(r'NVSHMEM_(\w+) +"?(\w+)"? \(type', ending.output))
    assert {name: printed.get(name) for name in settings} == settings, ending.output


def test_pes_that_cannot_start_nvshmem_say_why(gpu, monkeypatch):
    monkeypatch.setenv("TILEWIRE_UNMAPPED_PEERS", "1")
    monkeypatch.setenv("TILEWIRE_LIBNVSHMEM", "/missing/libnvshmem_host.so.3")
    ending = open_mpi([GPU_SUITE, "examples"], processes=2)
    assert ending.status != 0
    assert "UnreachableError: The PEs cannot reach each other's GPU memory" in ending.output
    assert "TILEWIRE_LIBNVSHMEM cannot be loaded" in ending.output
