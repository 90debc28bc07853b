"""Shows `tilewire export` the kind of launch that launch_exported.cpp will make."""

import runpy
from pathlib import Path

import tilewire as ct

kernel = runpy.run_path(str(Path(__file__).parents[1] / "all_gather_matmul.py"))[
    "all_gather_matmul"
]


def main(world: ct.comm.World) -> None:
    # Extents do not matter, but dtypes do, and that rows start at multiples of 16 bytes.
    shard, b = (world.empty((8, 8), ct.bfloat16) for _ in range(2))
    world.prepare(kernel, (world.gathered(shard), b, world.empty((8, 8), ct.float32)))


ct.comm.run(main, n_pes=4, device="cpu")
