"""Attention over a sequence that is split among the PEs, whose keys and values go round a ring.

A block attends from a tile of queries to one PE's keys after another. Meanwhile it passes on its
share of a later head's. Each PE has a multiple of 128 positions; `ops.ring_attention` takes any.
"""

import argparse
import math

import numpy as np

import tilewire as ct

T, D = 128, 128  # the positions of a tile, and a head's width
AHEAD = 1  # the heads by which the keys travel ahead
SCALE = math.log2(math.e) / math.sqrt(D)


@ct.kernel
def ring_attention(q, k, v, out, ring):
    tile, head, hops = ct.bid(0), ct.bid(1) - AHEAD, ct.comm.n_pes() - 1
    if hops > 0 and head + AHEAD < q.shape[0]:
        ring.forward((head + AHEAD) * hops, (k, v), head + AHEAD, part=tile)
        for message in range((head + AHEAD) * hops + 1, (head + AHEAD + 1) * hops):
            ring.relay(message, message - 1, part=tile)
    if head < 0:
        return
    queries = ct.load(q, (head, tile, 0), (1, T, D)).reshape((T, D))
    total, weight = ct.zeros((T, D), ct.float32), ct.zeros((T,), ct.float32)
    top, at = weight - math.inf, head
    for hop in range(-1, hops):
        if hop >= 0:
            at, (k, v) = ring.receive(head * hops + hop), ring.buffers
        for j in range(ct.num_blocks(0)):
            keys = ct.load(k, (at, j, 0), (1, T, D)).reshape((T, D))
            scores = ct.mma(queries, keys.transpose(), ct.zeros((T, T), ct.float32))
            earlier, top = top, ct.maximum(top, ct.max(scores, 1) * SCALE)
            fade = ct.exp2(earlier - top, flush_to_zero=True)
            p = ct.exp2(scores * SCALE - top[:, None], flush_to_zero=True)
            values = ct.load(v, (at, j, 0), (1, T, D)).reshape((T, D))
            total = ct.mma(p.astype(v.dtype), values, total * fade[:, None])
            weight = weight * fade + ct.sum(p, 1)
    ct.store(out, (head, tile, 0), (total * (1 / weight)[:, None]).astype(out.dtype)[None])
    for hop in range(hops):  # The relays are readers too, but the last hop has none.
        ring.release(head * hops + hop, 1 + (hop == hops - 1))


def launch(world, q, k, v, out):
    """The arrays are (head, position, width). A message is one PE's keys and values of a head."""
    heads, tiles, keys = q.shape[0], q.shape[1] // T, (k.shape[1:], k.dtype)
    slots = (2 * AHEAD + 1) * world.n_pes
    ring = world.queue(keys, keys, slots=slots, writers=tiles, readers=2 * tiles)
    ct.launch(world.stream, (tiles, AHEAD + heads), ring_attention, (q, k, v, out, ring))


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
