"""An all-gather fused with the GEMM that needs it, as in a tensor-parallel layer.

Each PE holds some rows of A and its own B. The first blocks of the grid send those rows to every
PE, a panel at a time. The others each wait for one panel and multiply it, so that the arithmetic
starts while most of A is still on its way.
"""

import argparse

import numpy as np

import tilewire as ct

TILE_M, TILE_N, TILE_K = 128, 256, 64


def send_panel(shard, a, arrived, job, epoch):
    me, pes = ct.comm.my_pe(), ct.comm.n_pes()
    panels = ct.cdiv(shard.shape[0], TILE_M)
    # Our own copy goes first, and then in the order in which the others will ask for ours.
    target, panel = (me + pes - job // panels) % pes, job % panels
    row = me * panels + panel
    for k in range(ct.cdiv(shard.shape[1], TILE_K)):
        ct.comm.put(a, (row, k), ct.load(shard, (panel, k), (TILE_M, TILE_K)), pe=target)
    ct.comm.signal(arrived, (row,), pe=target, value=epoch, op="set")


def multiply_tile(a, b, c, row, column):
    total = ct.zeros((TILE_M, TILE_N), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TILE_K)):
        x = ct.load(a, (row, k), (TILE_M, TILE_K), padding_mode=ct.PaddingMode.ZERO)
        w = ct.load(b, (k, column), (TILE_K, TILE_N), padding_mode=ct.PaddingMode.ZERO)
        total = ct.mma(x, w, total)
    ct.store(c, (row, column), total.astype(c.dtype))


def tile_of(job, panels, b):
    """Each PE starts on its own rows, which arrive first."""
    columns = ct.cdiv(b.shape[1], TILE_N)
    first_row = ct.comm.my_pe() * (panels // ct.comm.n_pes())
    return (first_row + job // columns) % panels, job % columns


@ct.kernel
def all_gather_matmul(shard, b, c, a, arrived):
    """c = concatenate(every PE's shard) @ b, gathered through `a`, with a flag for each panel."""
    epoch = ct.comm.epoch(arrived)  # It grows with each launch, so the flags need no reset.
    panels = arrived.shape[0]
    if ct.bid(0) < panels:
        send_panel(shard, a, arrived, ct.bid(0), epoch)
    else:
        row, column = tile_of(ct.bid(0) - panels, panels, b)
        ct.comm.wait(arrived, (row,), epoch)
        multiply_tile(a, b, c, row, column)


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(np.float16)


def main(world, panels_per_pe, n, k):
    panels = world.n_pes * panels_per_pe
    m = panels * TILE_M
    weights = noise((0, world.my_pe), k, n)
    a, b, c = world.empty((m, k), ct.float16), world.array(weights), world.empty((m, n), ct.float16)
    arrived = world.zeros((panels,), ct.int32)
    grid = (panels + panels * ct.cdiv(n, TILE_N),)

    for step in (1, 2):
        rows = noise(step, m, k)
        shard = world.array(np.split(rows, world.n_pes)[world.my_pe])
        ct.launch(world.stream, grid, all_gather_matmul, (shard, b, c, a, arrived))
        world.barrier()  # The next step refills every `a`, so all must have finished reading.
        expected = rows.astype(np.float32) @ weights.astype(np.float32)
        np.testing.assert_allclose(c.numpy(), expected, rtol=2e-3, atol=2e-2)
    return f"PE {world.my_pe} on {world.device}: the {m} x {n} x {k} product is right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--pes", type=int, default=4)
    parser.add_argument("--panels", type=int, default=2, help=f"of {TILE_M} rows, on each PE")
    parser.add_argument("-n", type=int, default=520)
    parser.add_argument("-k", type=int, default=328)
    options = parser.parse_args()
    sizes = options.panels, options.n, options.k
    print(*ct.comm.run(main, options.pes, options.device, args=sizes), sep="\n")
