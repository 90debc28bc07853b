"""An all-gather fused with the GEMM that needs it, as in a tensor-parallel layer.

Each PE holds some rows of A and its own B. The kernel takes A as a gathered matrix: the launch
sends this PE's rows to the others, and the blocks start on those while the rest are on their way.
"""

import argparse

import numpy as np

import tilewire as ct

TILE_M, TILE_N, TILE_K = 128, 256, 64


@ct.kernel
def all_gather_matmul(a, b, c):
    row, column = a.tile_order(c, (TILE_M, TILE_N))
    total = ct.zeros((TILE_M, TILE_N), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TILE_K)):
        x = a.load((row, k), (TILE_M, TILE_K))  # It waits only if these rows have yet to arrive.
        w = ct.load(b, (k, column), (TILE_K, TILE_N), padding_mode=ct.PaddingMode.ZERO)
        total = ct.mma(x, w, total)
    ct.store(c, (row, column), total.astype(c.dtype))


def launch(world, shard, b, c):
    """c = concatenate(every PE's shard) @ b"""
    grid = (ct.cdiv(c.shape[0], TILE_M) * ct.cdiv(c.shape[1], TILE_N),)
    ct.launch(world.stream, grid, all_gather_matmul, (world.gathered(shard), b, c))


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(np.float16)


def main(world, batches, n, k):
    weights = noise((0, world.my_pe), k, n)
    b, inputs = world.array(weights), [noise(rows, world.n_pes * rows, k) for rows in batches]
    shards = [world.array(np.split(a, world.n_pes)[world.my_pe]) for a in inputs]
    results = [world.empty((len(a), n), ct.float16) for a in inputs]
    for shard, c in zip(shards, results, strict=True):  # No barrier comes between the launches.
        launch(world, shard, b, c)

    for a, c in zip(inputs, results, strict=True):
        expected = a.astype(np.float32) @ weights.astype(np.float32)
        np.testing.assert_allclose(c.numpy(), expected, rtol=2e-3, atol=2e-2)
    return f"PE {world.my_pe} on {world.device}: the product of {batches} rows a PE is right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--pes", type=int, default=4)
    parser.add_argument("--rows", type=int, nargs="+", default=[256, 300], help="of each PE")
    parser.add_argument("-n", type=int, default=520)
    parser.add_argument("-k", type=int, default=328)
    options = parser.parse_args()
    sizes = options.rows, options.n, options.k
    print(*ct.comm.run(main, options.pes, options.device, args=sizes), sep="\n")
