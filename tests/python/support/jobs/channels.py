"""Runs each kind of channel as one PE of a job. Its arguments are the device and the transport."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from channel_checks import gather_each, pass_each, sum_each

import tilewire as ct


def main(world, transport):
    assert transport in world.transport, world.transport
    gather_each(world, [(130, 64), (3, 8)])
    sum_each(world, [(40, 64), (3, 72)])
    pass_each(world, [(5, 2), (2, 1)])
    print(f"PE {world.my_pe} is right\n", end="")


if __name__ == "__main__":
    ct.comm.run(main, device=sys.argv[1], args=sys.argv[2:])
