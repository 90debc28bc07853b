"""Runs a kernel on memory from the library that the first argument names, as one PE of a job.

That library reads the results at its own addresses, so no copy can have served.
"""

import contextlib
import ctypes
import os
import sys
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

sys.path.extend(str(Path(__file__).parents[up]) for up in (1, 4))

import virtual_memory
from devices import Gpu
from virtual_memory import DESCRIPTOR, FABRIC, GRANULE, PRIVATE

import tilewire as ct
from tilewire.comm import CommError

TILE, TILES = 1024, 3
LENGTH = TILE * TILES
IN_GRANULE = GRANULE // 4
NCCL_WIN_COLL_SYMMETRIC = 1


@ct.kernel
def trade(x, inbox, flags):
    """`inbox` becomes the left neighbour's `x`, plus twice the right neighbour's."""
    at, right = ct.bid(0), (ct.comm.my_pe() + 1) % ct.comm.n_pes()
    ct.comm.put(inbox, at, ct.load(x, at, TILE), right, signal=(flags, at))
    ct.comm.wait(flags, at, ct.comm.epoch(flags))
    ct.store(inbox, at, ct.load(inbox, at, TILE) + 2 * ct.comm.get(x, at, TILE, right))


@ct.kernel
def stack(copies, out):
    pe, at = ct.bid(0), ct.bid(1)
    ct.store(out, (pe, at), ct.load(copies[pe], at, TILE)[None])


@ct.kernel
def announce(everywhere, rank):
    ct.multicast_store(everywhere, (rank,), ct.full((TILE,), rank + 1, ct.int32))
    ct.multicast_atomic_store_add(everywhere, (TILES - 1,), ct.full((TILE,), 10, ct.int32))


def check_trades(world, x, inbox, flags, read):
    """`read` gives the inbox as its owner sees it."""
    registered = [world.register(each) for each in (x, inbox, flags)]
    registered[2].copy_from(0)
    left, right = ((world.my_pe + step) % world.n_pes for step in (-1, 1))
    for seed in range(2):
        values = np.random.default_rng(seed).integers(0, 1 << 20, (world.n_pes, LENGTH), np.int32)
        registered[0].copy_from(values[world.my_pe])
        world.barrier()
        # A kernel may be given the library's own arrays, or what `register` has returned.
        ct.launch(world.stream, (TILES,), trade, (x, inbox, flags) if seed else tuple(registered))
        world.barrier()
        np.testing.assert_array_equal(read(inbox), values[left] + 2 * values[right])


def from_driver():
    def main(world):
        me, gpu = world.my_pe, Gpu("cuda", world._gpu)
        allocate = lambda *args: virtual_memory.allocate(gpu, *args)
        types = FABRIC if world.transport == "fabric handles" else DESCRIPTOR
        # The PEs differ in their handles' number and sizes, and in where their arrays start. A
        # tile of the inbox lies across two handles on PE 0, and the flags share one with it.
        heap = allocate([1, 2, 1] if me == 0 else [3], types)
        start = IN_GRANULE - 1500 - 4 * me
        x = allocate([1] * (me + 1), types | DESCRIPTOR)[-LENGTH:]
        check_trades(world, x, heap[start : start + LENGTH], heap[8 : 8 + TILES], gpu.numpy)

        whole = world.register(allocate([1, 1, 1] if me == 0 else [1, 2], types))
        whole.copy_from(np.arange(3 * IN_GRANULE, dtype=np.int32))
        inbox, flags = world.zeros(LENGTH, ct.int32), world.zeros(TILES, ct.int32)
        world.barrier()
        ct.launch(world.stream, (TILES,), trade, (whole[-LENGTH:], inbox, flags))
        np.testing.assert_array_equal(inbox.numpy(), 3 * whole.numpy()[-LENGTH:])

        for odd_one, reason in [
            (gpu.zeros(IN_GRANULE, np.int32), "PE 1: .* not from the driver's cuMemCreate"),
            (allocate([1], PRIVATE), "PE 1: .* no type of handle that can be exported"),
            (allocate([2], types)[1 : IN_GRANULE + 1], "start at different places within 16"),
        ]:
            with pytest.raises(CommError, match=reason):
                world.register(odd_one if me == 1 else allocate([1], types))
        world.barrier()

    ct.comm.run(main, device="cuda", timeout=30)


@contextlib.contextmanager
def torch_world(library=contextlib.nullcontext):
    """`library` starts before the world, and ends after it."""
    import torch
    from torch import distributed

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.synchronize()
    distributed.init_process_group("gloo")
    with library(), ct.comm.init("cuda", distributed.group.WORLD, timeout=30) as world:
        yield world
    distributed.destroy_process_group()


def check_tensors(world, empty):
    """Of two tensors from `empty(length, dtype)`, one holds two arrays. Gives the other."""
    import torch

    x, rest = empty(LENGTH, torch.int32), empty(3 * LENGTH, torch.int32)
    inbox = rest[LENGTH : 2 * LENGTH]
    check_trades(world, x, inbox, rest[:TILES], lambda tensor: tensor.cpu().numpy())
    with pytest.raises(CommError, match="torch's usual allocator"):
        world.register(torch.zeros(LENGTH, device="cuda"))
    return x


def from_torch():
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    import torch
    from torch import distributed
    from torch.distributed import _symmetric_memory as symmetric

    def empty(length, dtype):
        tensor = symmetric.empty(length, dtype=dtype, device="cuda")
        handles.append(symmetric.rendezvous(tensor, distributed.group.WORLD))
        return tensor

    handles = []
    with torch_world() as world:
        x = check_tensors(world, empty)
        # Torch's own mappings of the peers still work, beside ours.
        world.register(x).copy_from(world.my_pe)
        world.barrier()
        copies = [handles[0].get_buffer(pe, x.shape, x.dtype) for pe in range(world.n_pes)]
        expected = [[pe] * LENGTH for pe in range(world.n_pes)]
        assert [copy.tolist() for copy in copies] == expected
        # A cuTile program reaches its peers through a list of those.
        out = torch.full((world.n_pes, LENGTH), -1, dtype=x.dtype, device="cuda")
        ct.launch(world.stream, (world.n_pes, TILES), stack, (copies, out))
        assert out.tolist() == expected
        world.barrier()

        # Or all of them at once, through cuTile's multicast stores.
        name = distributed.group.WORLD.group_name
        everywhere = ct.multicast_array_from_torch_symmetric_memory(x.zero_(), name)
        world.barrier()
        ct.launch(world.stream, (1,), announce, (everywhere, world.my_pe))
        world.barrier()
        assert x.tolist() == [value for value in (1, 2, 20) for _ in range(TILE)]


def from_nvshmem():
    # The heap grows by handles of this size, so the large array below spans several.
    os.environ["NVSHMEM_CUMEM_GRANULARITY"] = str(16 * GRANULE)
    import torch

    from bench import nvshmem

    with torch_world(nvshmem.started) as world:
        check_tensors(world, nvshmem.empty)
        large = nvshmem.empty(40 * IN_GRANULE, torch.int32)
        world.register(large)
        flags = nvshmem.empty(TILES, torch.int32)
        check_trades(world, large[:LENGTH], large[-LENGTH:], flags, lambda t: t.cpu().numpy())


def from_nccl():
    """NCCL refuses ranks that share a GPU, so each PE's windows are in a communicator of one."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    import torch

    from bench import nvshmem

    nccl = ctypes.CDLL("libnccl.so.2")  # Torch has loaded it.
    communicator = c_void_p()

    @contextlib.contextmanager
    def started():
        gpu = ctypes.c_int(torch.cuda.current_device())
        assert nccl.ncclCommInitAll(byref(communicator), 1, byref(gpu)) == 0
        yield
        assert nccl.ncclCommDestroy(communicator) == 0

    def empty(length, dtype):
        address = c_void_p()
        assert nccl.ncclMemAlloc(byref(address), c_size_t(4 * length)) == 0
        return nvshmem.tensor_at(address.value, length, dtype)

    def in_window(length, dtype):
        tensor, window = empty(length, dtype), c_void_p()
        place = communicator, c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes)
        assert nccl.ncclCommWindowRegister(*place, byref(window), NCCL_WIN_COLL_SYMMETRIC) == 0
        assert window, "NCCL reports success where it offers no windows"
        return tensor

    with torch_world(started) as world:
        check_tensors(world, empty)
        check_tensors(world, in_window)


if __name__ == "__main__":
    globals()[f"from_{sys.argv[1]}"]()
    print("this PE is right\n", end="")
