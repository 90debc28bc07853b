"""The link that PEs on one GPU can emulate.

The tests that read a clock assert only that nothing comes too early, which no slow machine breaks.
"""

import time

import numpy as np
import pytest
from world_checks import run

import tilewire as ct
from tilewire import ops
from tilewire.comm import CommError, Link

SLOW = 0.25  # seconds


@ct.kernel
def pass_right(mine, inbox, flags):
    right = (ct.comm.my_pe() + 1) % ct.comm.n_pes()
    ct.comm.put(inbox, (0,), ct.load(mine, (0,), (1024,)), pe=right)
    ct.comm.signal(flags, (0,), pe=right, value=ct.comm.epoch(flags), op="set")
    ct.comm.wait(flags, (0,), ct.comm.epoch(flags))
    ct.store(mine, (0,), ct.load(inbox, (0,), (1024,)))


def seconds_of(world, link, action):
    """Of a second run, since the first compiles."""
    with world.emulate_link(Link(0, np.inf)):
        action()
    world.synchronize()
    start = time.monotonic()
    world.barrier()
    with world.emulate_link(link):
        action()
    world.synchronize()
    return time.monotonic() - start


def test_a_signal_arrives_no_sooner_than_the_latency(gpu):
    def main(world):
        mine = world.array(np.full(1024, world.my_pe, np.int32))
        arrays = mine, world.empty(1024, ct.int32), world.zeros(1, ct.int32)
        seconds = seconds_of(
            world, Link(SLOW, np.inf), lambda: ct.launch(world.stream, (1,), pass_right, arrays)
        )
        np.testing.assert_array_equal(mine.numpy(), (world.my_pe - 2) % 3)
        return seconds

    assert min(run(gpu, main, 3)) >= SLOW


@pytest.mark.parametrize("op", [ops.all_gather_matmul, ops.matmul_reduce_scatter])
def test_a_channel_is_no_faster_than_the_bandwidth_and_gives_the_same_result(gpu, op):
    rows, width = 256, 512
    height = rows if op is ops.all_gather_matmul else 2 * rows

    def main(world):
        rng = np.random.default_rng(world.my_pe)
        a, b = (
            world.array(rng.integers(-1, 2, (n, width)).astype(np.float16)) for n in (height, width)
        )
        plain = op(a, b)
        out = world.zeros(plain.shape, ct.float16)
        seconds = seconds_of(world, Link(0, 2 * rows * width / SLOW), lambda: op(a, b, out=out))
        np.testing.assert_array_equal(out.numpy(), plain.numpy())
        return seconds

    assert min(run(gpu, main)) >= 0.99 * SLOW  # The link's clock is in floats.


def test_the_preset_is_a_pes_share_of_an_nvlink(gpu):
    def main(world):
        with world.emulate_link() as link:
            return link

    pairs, fours = (run(gpu, main, n_pes)[0] for n_pes in (2, 4))
    assert pairs.latency == fours.latency == 822e-9
    assert fours.bandwidth < pairs.bandwidth <= 350e9 / 2


def test_pes_on_the_cpu_are_refused():
    def main(world):
        with world.emulate_link():
            pass

    with pytest.raises(CommError, match="share one GPU"):
        ct.comm.run(main, 2, "cpu")


@pytest.mark.parametrize(
    ("latency", "bandwidth", "cause"),
    [(-1, 1e9, "latency"), (np.nan, 1e9, "latency"), (0, 0, "bandwidth")],
)
def test_a_link_that_would_never_deliver_is_refused(latency, bandwidth, cause):
    with pytest.raises(ValueError, match=cause):
        Link(latency, bandwidth)
