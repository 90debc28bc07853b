"""The first run on other machines: hidden GPUs, PCIe, a crowded switch, and NVSHMEM's set-up.

Only the GPU emulator can be all of these.
"""

import os
import re
import sys
import textwrap

import pytest
from folders import SUPPORT
from launchers import build_library, open_mpi, run_together, slurm_step

PROLOGUE = f"""
import ctypes, os, sys
sys.path.insert(0, {str(SUPPORT)!r})
import numpy as np
import tilewire as ct
"""
PRINT_PLACE = """
    with ct.comm.init("cuda") as world:
        print(f"GPU {world.zeros(1, ct.int8).__dlpack_device__()[1]} by {world.transport}")
"""


@pytest.fixture
def program(gpu, tmp_path, monkeypatch):
    """Writes a program, and gives its path."""
    if gpu.name != "host_gpu":
        pytest.skip("only the emulator can be another machine")
    monkeypatch.setenv("TILEWIRE_LIBNVML", os.environ["TILEWIRE_LIBCUDA"])

    def write(source):
        (tmp_path / "program.py").write_text(PROLOGUE + textwrap.dedent(source))
        return tmp_path / "program.py"

    return write


def run_tasks(path, *variables):
    """A PE for each dictionary of variables. Gives what each has printed."""
    step = slurm_step(len(variables))
    environments = [{**step, "SLURM_PROCID": str(pe), **own} for pe, own in enumerate(variables)]
    endings = run_together([[sys.executable, path]] * len(variables), environments)
    return [ending.output for ending in endings]


@pytest.mark.parametrize(
    ("machine", "outcome"),
    [
        ({}, "GPU 0 by VMM handles"),
        ({"TILEWIRE_HOST_GPU_UNLINKED": "1"}, "cannot run atomics on the memory of PE 1"),
        ({"TILEWIRE_LIBNVML": "/missing"}, "name every PE's GPU in CUDA_VISIBLE_DEVICES"),
    ],
    ids=["NVLink", "PCIe", "no NVML"],
)
def test_atomics_are_checked_on_gpus_that_a_process_cannot_see(program, machine, outcome):
    cards = [{**machine, "TILEWIRE_HOST_GPU_SERIAL": serial} for serial in "12"]
    for output in run_tasks(program(PRINT_PLACE), *cards):
        assert outcome in output
        assert ("UnreachableError" in output) == bool(machine)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([{"LOCAL_RANK": "2"}, {"LOCAL_RANK": "3"}], "23"),
        ([{"LOCAL_RANK": "3"}], "3"),
        ([{"LOCAL_RANK": "1", "SLURM_LOCALID": rank} for rank in "32"], "32"),
        ([{"SLURM_LOCALID": "0"}] * 2, "01"),
    ],
    ids=["the second group", "a group of one", "an outer launcher's", "inherited"],
)
def test_a_process_takes_the_gpu_of_its_rank_in_the_job(program, monkeypatch, ranks, expected):
    monkeypatch.setenv("TILEWIRE_HOST_GPU_DEVICES", "4")
    outputs = "".join(run_tasks(program(PRINT_PLACE), *ranks))
    assert re.findall(r"GPU (\d) by", outputs) == list(expected), outputs


def test_pes_that_share_one_of_several_gpus_say_so_once(program):
    path = program("""
        for _ in range(2):
            ct.comm.run(lambda world: None, 2, "cuda")
    """)
    (output,) = run_tasks(
        path, {"TILEWIRE_HOST_GPU_DEVICES": "2", "TILEWIRE_HOST_GPU_UNLINKED": "1"}
    )
    assert output.count("all 2 PEs share cuda:0") == 1, output


def test_a_world_as_large_as_a_rack(program):
    path = program("""
        from tilewire import ops
        from world_checks import pass_to_right

        def main(world):
            total = ops.all_reduce(world.array(np.full(4, world.my_pe, np.float32)))
            return pass_to_right(world), total.numpy()[0]

        print(ct.comm.run(main, 72, "cuda") == [((pe - 1) % 72, 2556) for pe in range(72)])
    """)
    assert run_tasks(path, {"TILEWIRE_HOST_GPU_SMS": str(72 * 8)}) == ["True\n"]


def test_arrays_leave_multicast_objects_to_other_libraries(program):
    path = program("""
        from world_checks import add_to_all

        def can_create_multicast():
            driver = ctypes.CDLL(os.environ["TILEWIRE_LIBCUDA"])
            properties, handle = (ctypes.c_uint64 * 4)(2, 4 << 20, 1, 0), ctypes.c_uint64()
            return driver.cuMulticastCreate(ctypes.byref(handle), properties) == 0

        def main(world):
            arrays = [world.empty(2**20, ct.int32)[:16] for _ in range(12)]
            for x in arrays[0], arrays[-1]:
                x.copy_from(0)
                world.barrier()
                ct.launch(world.stream, (1,), add_to_all, (x,))
                world.barrier()
                assert set(x.numpy()) == {3}
            return world.split_multicast().n_pes, can_create_multicast()

        for _ in range(2):
            print(ct.comm.run(main, 2, "cuda"))
    """)
    switch = {"DEVICES": "2", "MULTICAST": "1", "MULTICAST_MAPPINGS": "20"}
    (output,) = run_tasks(path, {f"TILEWIRE_HOST_GPU_{key}": switch[key] for key in switch})
    assert output.count("[(2, True), (2, True)]") == 2, output
    assert output.count("some arrays have no multicast address") == 1, output


def test_multicast_stores_go_through_the_switch(program):
    path = program("""
        from multicast_memory import MulticastMemory
        from tilewire._language.multicast_stores import with_multicast_address

        @ct.kernel
        def update(array):
            ramp = ct.arange(8, dtype=array.dtype)[None, :]
            ct.multicast_store(array, (0, 0), ct.broadcast_to(ramp, (8, 8)))
            ct.multicast_store(array, (0, 1), 9, memory_order=ct.MemoryOrder.RELEASE)
            ct.multicast_atomic_store_add(array, (1, 0), ramp)
            ct.multicast_atomic_store_max(array, (2, 0), 3 - ramp)
            ct.multicast_atomic_store_min(array, (3, 0), 3 - ramp)
            ct.multicast_atomic_store_and(array, (4, 0), ramp + 1)
            ct.multicast_atomic_store_or(array, (5, 0), ramp + 1)
            ct.multicast_atomic_store_xor(array, (6, 0), ramp + 1)

        ramp = np.arange(6)
        rows = [[0, 9, 2, 3, 4, 5], 2 * ramp, [3, 2, 2, 3, 4, 5], [0, 1, 1, 0, -1, -2]]
        rows += [ramp & ramp + 1, ramp | ramp + 1, ramp ^ ramp + 1]
        for dtype, theirs in (ct.int32, np.int32), (ct.int64, np.int64):
            memory = MulticastMemory(3)
            distance = memory.address - memory.copies[0]
            array = with_multicast_address(memory.array(dtype, (7, 6)), distance)
            ct.launch(0, (1,), update, (array,))
            for device in range(3):
                print((memory.read(device, theirs, (8, 6)) == [*rows, 0 * ramp]).all(), end=" ")
    """)
    switch = {"TILEWIRE_HOST_GPU_DEVICES": "3", "TILEWIRE_HOST_GPU_MULTICAST": "1"}
    assert run_tasks(path, switch) == ["True " * 6]


def test_nvshmem_that_cannot_start_leaves_the_process_alive(program):
    path = program("""
        for _ in range(2):
            try:
                ct.comm.run(lambda world: None, device="cuda")
            except ct.comm.CommError as error:
                print(error)
    """)
    machine = {"TILEWIRE_UNMAPPED_PEERS": "1", "TILEWIRE_HOST_GPU_NO_RDMA": "1"}
    for output in run_tasks(path, machine, machine):
        assert "could not set up its heap and transports" in output
        assert "failed to start in an earlier world" in output


@pytest.mark.parametrize(
    ("session", "settings", "outcome"),
    [
        ("nullptr", {}, "transport: ibdevx"),
        ("&session", {}, "transport: None"),
        ("&session", {"DISABLE_GDRCOPY": "1"}, "transport: ibdevx"),
        ("nullptr", {"IB_ENABLE_IBGDA": "1"}, "transport: None"),
        ("nullptr", {"REMOTE_TRANSPORT": "ibrc"}, "ibrc has no atomics without GDRCopy"),
    ],
    ids=["no GDRCopy", "GDRCopy", "disabled", "IBGDA", "ibrc by name"],
)
def test_the_network_has_atomics(program, hosts, tmp_path, monkeypatch, session, settings, outcome):
    path = program("""
        ct.comm.run(lambda world: None, device="cuda")
        getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
        name = getenv(b"NVSHMEM_REMOTE_TRANSPORT")
        print(f"transport: {name and name.decode()}")
    """)
    build_library(
        tmp_path / "libgdrapi.so.2",
        f'int session; extern "C" {{ void* gdr_open() {{ return {session}; }} '
        "int gdr_close(void*) { return 0; } }",
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in settings.items():
        monkeypatch.setenv(f"NVSHMEM_{name}", value)
    assert outcome in open_mpi([path], hosts, processes=3).output


def test_a_release_reaches_the_neighbour_of_the_pe_that_was_written_to(program, hosts, monkeypatch):
    path = program("""
        @ct.kernel
        def relay(x, flags):
            if ct.comm.my_pe() == 2:
                ct.comm.put(x, 0, ct.full(8, 7, ct.int32), pe=0)
                ct.comm.signal(flags, 0, pe=1)
            if ct.comm.my_pe() == 1:
                ct.comm.wait(flags, 0, 1)
                ct.store(x, 0, ct.comm.get(x, 0, 8, pe=0))

        def main(world):
            x = world.zeros(8, ct.int32)
            ct.launch(world.stream, (1,), relay, (x, world.zeros(1, ct.int32)))
            print(f"PE {world.my_pe} has {x.numpy().sum()}")

        ct.comm.run(main, device="cuda")
    """)
    monkeypatch.setenv("TILEWIRE_HOST_GPU_RDMA_ORDERING", "100")
    assert "PE 1 has 56" in open_mpi([path], hosts, processes=3).output
