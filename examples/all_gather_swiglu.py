"""The first half of a tensor-parallel MLP: an all-gather, two GEMMs and SwiGLU in one kernel.

Each PE holds some rows of x and its own columns of the weights. It starts on its own rows, while
the launch sends them to the others.
"""

import argparse

import numpy as np

import tilewire as ct

M, N, K = 128, 128, 64
ZERO = ct.PaddingMode.ZERO


@ct.kernel
def all_gather_swiglu(x, gate, up, out):
    row, column = x.tile_order(out, (M, N))
    g = u = ct.zeros((M, N), ct.float32)
    for k in range(ct.cdiv(x.shape[1], K)):
        rows = x.load((row, k), (M, K))  # It waits only if they have yet to arrive.
        gates = ct.load(gate, (k, column), (K, N), padding_mode=ZERO)
        ups = ct.load(up, (k, column), (K, N), padding_mode=ZERO)
        g, u = ct.mma(rows, gates, g), ct.mma(rows, ups, u)
    ct.store(out, (row, column), (g / (1 + ct.exp(-g)) * u).astype(out.dtype))


def launch(world, shard, gate, up, out):
    grid = (ct.cdiv(out.shape[0], M) * ct.cdiv(out.shape[1], N),)
    ct.launch(world.stream, grid, all_gather_swiglu, (world.gathered(shard), gate, up, out))


def noise(seed, *shape):
    return (np.random.default_rng(seed).standard_normal(shape) / 4).astype(np.float16)


def main(world, batches, n, k):
    gate, up = (noise((part, world.my_pe), k, n) for part in (0, 1))
    weights = world.array(gate), world.array(up)
    inputs = [noise(rows, world.n_pes, rows, k) for rows in batches]
    shards = [world.array(x[world.my_pe]) for x in inputs]
    outs = [world.empty((world.n_pes * rows, n), ct.float16) for rows in batches]
    for shard, out in zip(shards, outs, strict=True):  # No barrier comes between the launches.
        launch(world, shard, *weights, out)

    for x, out in zip(inputs, outs, strict=True):
        g, u = (x.reshape(-1, k).astype(np.float32) @ each for each in (gate, up))
        np.testing.assert_allclose(out.numpy(), g / (1 + np.exp(-g)) * u, rtol=2e-3, atol=2e-3)
    return f"PE {world.my_pe} on {world.device}: SwiGLU of {batches} rows a PE is right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--pes", type=int, default=4)
    parser.add_argument("--rows", type=int, nargs="+", default=[256, 5, 300], help="of each PE")
    parser.add_argument("-n", type=int, default=264)
    parser.add_argument("-k", type=int, default=328)
    options = parser.parse_args()
    sizes = options.rows, options.n, options.k
    print(*ct.comm.run(main, options.pes, options.device, args=sizes), sep="\n")
