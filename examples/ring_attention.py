"""Attention over a sequence that is split among the PEs, whose keys and values go round a ring.

In each step a block attends from a tile of queries to the keys that its PE holds then, and passes
its share of those on. A second queue, from the PE to itself, takes its sums to the next step. Each
PE has a multiple of 128 positions; `ops.ring_attention` takes any.
"""

import argparse
import math

import numpy as np

import tilewire as ct

T, D = 128, 128  # the positions of a tile, and a head's width
SCALE = math.log2(math.e) / math.sqrt(D)


@ct.kernel
def ring_attention(q, k, v, out, ring, sums):
    tile, head, step = ct.bid(0), ct.bid(1), ct.bid(2)
    tiles, heads, last = ct.num_blocks(0), ct.num_blocks(1), ct.comm.n_pes() - 1
    at, message = head, step * heads + head
    total, weight = ct.zeros((T, D), ct.float32), ct.zeros((T,), ct.float32)
    top = weight - math.inf
    if step > 0:
        at, (k, v) = ring.receive(message - heads), ring.buffers
        slot = sums.receive((message - heads) * tiles + tile)
        total = ct.load(sums.buffers[0], (slot, 0, 0), (1, T, D)).reshape((T, D))
        weight = ct.load(sums.buffers[1], (slot, 0), (1, T)).reshape((T,))
        top = ct.load(sums.buffers[2], (slot, 0), (1, T)).reshape((T,))
    if step < last:
        ring.forward(message, (k, v), at, part=tile)
    queries = ct.load(q, (head, tile, 0), (1, T, D)).reshape((T, D))
    for j in range(tiles):
        keys = ct.load(k, (at, j, 0), (1, T, D)).reshape((T, D))
        scores = ct.mma(queries, keys.transpose(), ct.zeros((T, T), ct.float32))
        earlier, top = top, ct.maximum(top, ct.max(scores, 1) * SCALE)
        fade, p = ct.exp2(earlier - top), ct.exp2(scores * SCALE - top[:, None], flush_to_zero=True)
        values = ct.load(v, (at, j, 0), (1, T, D)).reshape((T, D))
        total = ct.mma(p.astype(v.dtype), values, total * fade[:, None])
        weight = weight * fade + ct.sum(p, 1)
    if step < last:
        sums.send(message * tiles + tile, (total, weight, top))
    else:
        ct.store(out, (head, tile, 0), (total * (1 / weight)[:, None]).astype(out.dtype)[None])
    if step > 0:
        ring.release(message - heads)
        sums.release((message - heads) * tiles + tile)


def launch(world, q, k, v, out):
    """The arrays are (head, position, width). Each queue has room for two steps."""
    heads, tiles = q.shape[0], q.shape[1] // T
    keys = k.shape[1:], k.dtype
    ring = world.queue(keys, keys, slots=2 * heads, writers=tiles, readers=tiles)
    running = ((T, D), ct.float32), (T, ct.float32), (T, ct.float32)
    sums = world.queue(*running, slots=2 * heads * tiles, shift=0, name="sums")
    ct.launch(world.stream, (tiles, heads, world.n_pes), ring_attention, (q, k, v, out, ring, sums))


def main(world, heads, lengths):
    problems = []
    for length in lengths:
        rng = np.random.default_rng(length)
        whole = rng.standard_normal((3, heads, world.n_pes * length, D)).astype(np.float16)
        mine = np.split(whole, world.n_pes, 2)[world.my_pe]
        arrays = *map(world.array, mine), world.empty(mine.shape[1:], ct.float16)
        problems.append((arrays, mine[0].astype(np.float32), whole[1], whole[2]))
    for arrays, *_ in problems:  # No barrier comes between the launches.
        launch(world, *arrays)

    for arrays, q, k, v in problems:
        weights = np.exp2(q @ k.swapaxes(1, 2) * SCALE)
        expected = weights / weights.sum(2, keepdims=True) @ v
        np.testing.assert_allclose(arrays[3].numpy(), expected, atol=2e-3)
    return f"PE {world.my_pe} on {world.device}: attention over {lengths} positions a PE is right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--pes", type=int, default=4)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--tiles", type=int, nargs="+", default=[1, 3, 2], help=f"of {T}, a PE")
    options = parser.parse_args()
    sizes = options.heads, [T * tiles for tiles in options.tiles]
    print(*ct.comm.run(main, options.pes, options.device, args=sizes), sep="\n")
