"""Kernels and short programs that the tests of worlds and teams share."""

import os

import numpy as np

import tilewire as ct


def run(device, main, n_pes=2, **options):
    return ct.comm.run(main, n_pes=n_pes, device=device.comm, **options)


@ct.kernel
def put_to_right(source, target):
    right = (ct.comm.my_pe() + 1) % ct.comm.n_pes()
    ct.comm.put(target, (0,), ct.load(source, (0,), (16,)), pe=right)


@ct.kernel
def wait_for(flags, value):
    ct.comm.wait(flags, (0,), value)


@ct.kernel
def signal_to(flags, pe, value: ct.Constant[int]):
    ct.comm.signal(flags, (0,), pe=pe, value=value)


@ct.kernel
def sum_over_pes(x):
    ct.store(x, (0,), ct.comm.all_reduce(ct.load(x, (0,), (16,))))


def pass_to_right(world):
    source = world.array(np.full(16, world.my_pe, np.int32))
    target = world.zeros(16, np.int32)
    ct.launch(world.stream, (1,), put_to_right, (source, target))
    world.barrier()
    return int(target.numpy()[-1])


def resident_bytes():
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@ct.kernel
def add_to_all(x):
    ct.atomic_add(ct.comm.multicast(x), ct.arange(16, dtype=ct.int32), ct.comm.my_pe() + 1)


def members(team):
    if team is None:
        return None
    found = [team.translate(pe, team.world) for pe in range(team.n_pes)]
    assert found[team.my_pe] == team.world.my_pe
    return found
