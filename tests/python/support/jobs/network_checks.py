"""Tests of a world that talks through NVSHMEM, for `gpu_suite.py` to run on four processes."""

import ctypes
import os

import numpy as np
import pytest
from devices import GpuArray, copy_with_layout
from ops_checks import BF16, assert_exact, integers
from pe_checks import PES, assert_same_bits, launch, on_each_pe, right_neighbour

import tilewire as ct
from tilewire import _kernel, ops
from tilewire.comm import CommError


@ct.kernel
def pass_on(x, last):
    ct.comm.put(x, last, ct.full(4, ct.comm.my_pe(), x.dtype), right_neighbour())


def test_only_mapped_pes_share_memory(gpu):
    @on_each_pe(gpu)
    def main(world):
        neighbours = 1 if os.getenv("TILEWIRE_UNMAPPED_PEERS") else 2
        assert world.transport == "NVSHMEM"
        assert world.split_shared().n_pes == neighbours


def test_the_heap_grows_and_its_parts_are_used_again(gpu):
    length = 300 << 18

    @on_each_pe(gpu)
    def main(world):
        for _ in range(20):  # Together they are more than the emulator's heap.
            x = world.empty(length, ct.int32)
            launch(world, pass_on, x, length // 4 - 1)
            world.barrier()
            assert x[-4:].numpy().tolist() == [(world.my_pe - 1) % PES] * 4


def test_a_team_cannot_make_the_heap_grow(gpu):
    @on_each_pe(gpu)
    def main(world):
        row, _ = world.split_2d(2)
        with pytest.raises(MemoryError, match="raise TILEWIRE_TEAM_HEAP_BYTES"):
            row.empty(600 << 20, ct.int8)
        assert row.zeros(3, ct.int8).numpy().tolist() == [0, 0, 0]


def test_only_nvshmems_own_memory_is_registered(gpu):
    library = ctypes.CDLL(ct._core.nvshmem_version()[1])
    library.nvshmem_malloc.restype = ctypes.c_void_p

    @on_each_pe(gpu)
    def main(world):
        with pytest.raises(CommError, match="outside its heap"):
            world.register(gpu.array(np.zeros(4, np.int32)))
        start = library.nvshmem_malloc(ctypes.c_size_t(2048))
        host_copy = copy_with_layout(np.zeros(4, np.int32))
        theirs = GpuArray(*host_copy, start + 256 * world.my_pe, gpu.ordinal)
        world.register(theirs)
        launch(world, pass_on, theirs, 0)
        world.barrier()
        assert gpu.numpy(theirs).tolist() == [(world.my_pe - 1) % PES] * 4


def test_floats_add_and_local_atomics_meet_remote_ones(gpu):
    @ct.kernel
    def kernel(single, double, counts):
        for total in ct.static_iter((single, double)):
            ct.comm.put(total, 0, ct.arange(8, dtype=total.dtype) / 2, 1, op="add")
        ct.atomic_add(counts, 0, 1)
        ct.atomic_add(ct.comm.peer(counts, right_neighbour()), 0, 100)

    @on_each_pe(gpu)
    def main(world):
        totals = [world.zeros(7, dtype) for dtype in (np.float32, np.float64)]
        counts = world.zeros(1, ct.int64)
        launch(world, kernel, *totals, counts, grid=(2,))
        world.barrier()
        assert counts.numpy().item() == 202
        for total, dtype in zip(totals, (np.float32, np.float64)):
            assert_same_bits(total, (4 * np.arange(7) * (world.my_pe == 1)).astype(dtype))


def test_only_a_launch_with_atomics_in_the_heap_is_linked(gpu, monkeypatch):
    @ct.kernel
    def count(arrays):
        for i in range(len(arrays)):
            ct.atomic_add(arrays[i], 0, 1 + ct.comm.my_pe())

    compile_ir, linked = _kernel.compile_ir, []

    def compile_and_note(code, target):
        variant = compile_ir(code, target)
        linked.append("Link" in variant.report()["source"])
        return variant

    monkeypatch.setattr(_kernel, "compile_ir", compile_and_note)

    @on_each_pe(gpu)
    def main(world):
        private, symmetric = gpu.array(np.zeros(4, np.int32)), world.zeros(4, ct.int32)
        linked.clear()
        launch(world, count, [private])
        assert linked == [False]
        for arrays in [private, symmetric], [private], [symmetric]:
            launch(world, count, arrays)
        world.barrier()
        assert linked == [False, True]
        assert gpu.numpy(private)[0] == 3 * (1 + world.my_pe)
        assert symmetric.numpy()[0] == 2 * (1 + world.my_pe)


def test_the_operations_are_right(gpu):
    a, b = integers(0, PES, 256, 64, dtype=BF16), integers(1, PES, 64, 136, dtype=BF16)
    products = a.astype(np.float32) @ b.astype(np.float32)

    @on_each_pe(gpu)
    def main(world):
        me = world.my_pe
        x, w = gpu.array(a[me]), gpu.array(b[me])
        gathered = a.reshape(-1, 64).astype(np.float32) @ b[me].astype(np.float32)
        assert_exact(ops.all_gather_matmul(x, w), gathered, BF16)
        share = np.split(products.sum(0), PES)[me]
        assert_exact(ops.matmul_reduce_scatter(x, w, out_dtype=ct.float32), share, np.float32)
        assert_exact(ops.all_reduce(gpu.array(products[me])), products.sum(0), np.float32)


def test_an_array_that_the_gpu_cannot_hold_leaves_the_heap_whole(gpu):
    @on_each_pe(gpu)
    def main(world):
        x = world.zeros(4, ct.int32)
        with pytest.raises(MemoryError, match="must grow by"):
            world.empty(1 << 40, ct.int8)
        launch(world, pass_on, x, 0)
        world.barrier()
        assert x.numpy().tolist() == [(world.my_pe - 1) % PES] * 4
