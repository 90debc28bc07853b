"""A program for cuTile and nvshmem4py, as one PE of two. It has no world of Tilewire's.

The arguments are a case, this process's rank, and a folder that the two share.
"""

import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.extend([str(Path(__file__).parents[1]), str(Path(__file__).parent / "nvshmem4py")])

import cuda.tile as ct
import nvshmem.core
from devices import Gpu
from nvshmem.core import finalize, init
from nvshmem.core.device import tile
from nvshmem.core.device.tile import ComparisonType, SignalOp, Teams

gpu = Gpu("either")


@ct.kernel
def send(inbox, mine, flag):
    tile.put_signal_block(inbox, mine, flag, 1, SignalOp.SIGNAL_ADD, 1 - tile.my_pe())


@ct.kernel
def receive(inbox, flag, out):
    tile.signal_wait_until(flag, ComparisonType.CMP_GE, 1)
    ct.store(out, 0, ct.load(inbox, 0, 64))


@ct.kernel
def sums(team, x, out):
    tile.sum_reduce_block(team, x, x)
    ct.store(out, 0, ct.comm.all_reduce(ct.load(x, 0, 64)) + tile.n_pes())


@ct.kernel
def counts(flag):
    ct.comm.wait(flag, 0, ct.comm.epoch(flag))


def one_sends(me):
    """Each PE launches a kernel that the other never does, on arrays that are newer each time."""
    for turn in range(2):
        values = np.arange(64, dtype=np.float32) + turn
        inbox, flag = nvshmem.core.array(gpu, 0 * values), nvshmem.core.array(gpu, np.int64([0]))
        if me == turn:
            gpu.launch((1,), send, inbox, gpu.array(values), flag)
        else:
            gpu.launch((1,), receive, inbox, flag, out := gpu.zeros(64))
            np.testing.assert_array_equal(gpu.numpy(out), values)
        gpu.synchronize()


def collectives(me):
    for _ in range(2):
        x, out = nvshmem.core.array(gpu, np.full(64, me + 1, np.float32)), gpu.zeros(64)
        gpu.launch((1,), sums, int(Teams.TEAM_NODE), x, out)
        np.testing.assert_array_equal(gpu.numpy(out), 3 * 2 + 2)


def misuses(me):
    flag = nvshmem.core.array(gpu, np.int64([0]))
    with pytest.raises(ct.comm.CommError, match=r'"inbox".*nvshmem\.core\.tensor'):
        gpu.launch((1,), send, gpu.zeros(64), gpu.zeros(64), flag)
    with pytest.raises(ct.comm.CommError, match="counts no epochs"):
        gpu.launch((1,), counts, flag)
    with pytest.raises(ct.comm.CommError, match="No team has the handle 9"):
        gpu.launch((1,), sums, 9, gpu.zeros(64), gpu.zeros(64))


def work(me):
    for case in one_sends, collectives, misuses:
        case(me)
    finalize()
    assert not nvshmem.core.is_running()
    with pytest.raises(ct.comm.CommError, match="needs PEs"):
        gpu.launch((1,), receive, gpu.zeros(64), gpu.zeros(1, np.int64), gpu.zeros(64))


def wait_in_vain(me):
    flag = nvshmem.core.array(gpu, np.int64([0]))
    if me == 0:
        gpu.launch((1,), receive, gpu.zeros(64), flag, gpu.zeros(64))
    gpu.synchronize()


def wait_in_vain_and_finalize(me):
    wait_in_vain(me)
    finalize()


if __name__ == "__main__":
    case, rank, folder = sys.argv[1:]
    gpu._call("cuCtxPushCurrent_v2", gpu._context)
    init(int(rank), Path(folder))
    globals()[case](nvshmem.core.my_pe())
    print("this PE has ended")
