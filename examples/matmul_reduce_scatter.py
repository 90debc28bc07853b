"""The second half of a tensor-parallel MLP: a GEMM whose results are summed over the PEs.

Each PE owns some rows of the sum. It computes the other owners' tiles first, so that theirs have
come by the time it gets to its own.
"""

import argparse

import numpy as np

import tilewire as ct

M, N, K = 128, 256, 64
ZERO = ct.PaddingMode.ZERO


@ct.kernel
def matmul_reduce_scatter(x, weights, sums, out):
    """`x` is (owner, row, K)."""
    owner, row, column = sums.tile_order()
    part = ct.zeros((M, N), ct.float32)
    for k in range(ct.cdiv(x.shape[2], K)):
        rows = ct.load(x, (owner, row, k), (1, M, K), padding_mode=ZERO).reshape((M, K))
        part = ct.mma(rows, ct.load(weights, (k, column), (K, N), padding_mode=ZERO), part)
    if owner != ct.comm.my_pe():
        sums.add((owner, row, column), part)
    else:
        ct.store(out, (row, column), sums.total((row, column), part).astype(out.dtype))


def launch(world, x, weights, out):
    sums = world.scattered_sum(out.shape, out.dtype, tile=(M, N))
    ct.launch(world.stream, (sums.tiles,), matmul_reduce_scatter, (x, weights, sums, out))


def noise(seed, *shape):
    return (np.random.default_rng(seed).standard_normal(shape) / 4).astype(np.float16)


def main(world, batches, n, k):
    me, pes = world.my_pe, world.n_pes
    weights, inputs = noise(0, pes, k, n), [noise(rows, pes, pes, rows, k) for rows in batches]
    mine, parts = world.array(weights[me]), [world.array(x[me]) for x in inputs]
    outs = [world.empty((rows, n), ct.float16) for rows in batches]
    for part, out in zip(parts, outs, strict=True):  # No barrier comes between the launches.
        launch(world, part, mine, out)

    for x, out in zip(inputs, outs, strict=True):
        expected = (x[:, me].astype(np.float32) @ weights).sum(0)
        np.testing.assert_allclose(out.numpy(), expected, rtol=2e-3, atol=1e-2)
    return f"PE {me} on {world.device}: the sums of {batches} rows a PE are right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--pes", type=int, default=4)
    parser.add_argument("--rows", type=int, nargs="+", default=[256, 5, 300], help="of each PE")
    parser.add_argument("-n", type=int, default=520)
    parser.add_argument("-k", type=int, default=136)
    options = parser.parse_args()
    sizes = options.rows, options.n, options.k
    print(*ct.comm.run(main, options.pes, options.device, args=sizes), sep="\n")
