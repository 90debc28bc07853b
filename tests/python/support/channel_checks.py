"""A kernel for each kind of channel, and programs that launch it with changing shapes."""

import numpy as np

import tilewire as ct

ZERO = ct.PaddingMode.ZERO
TILE = 32, 64


def numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-99, 99, shape).astype(np.float32)


def grid_for(shape, tile=TILE):
    return (-(-shape[0] // tile[0]) * -(-shape[1] // tile[1]),)


@ct.kernel
def copy_gathered(x, out):
    at = x.tile_order(out, TILE)
    ct.store(out, at, x.load(at, TILE))


@ct.kernel
def sum_parts(x, sums, out):
    owner, row, column = at = sums.tile_order()
    part = ct.load(x, at, (1, *TILE), padding_mode=ZERO).reshape(TILE)
    if owner != sums.team.my_pe:
        sums.add(at, part)
    else:
        ct.store(out, (row, column), sums.total((row, column), part))


@ct.kernel
def pass_on(x, queue, out):
    """Block n sends row n, and receives the message of the block before."""
    n, count = ct.bid(0), x.shape[0]
    if n > 0:
        slot = queue.receive(n - 1)
        ct.store(out, (n - 1, 0), ct.load(queue.buffers[0], (slot, 0), (1, 64)))
        queue.release(n - 1)
    if n < count:
        queue.send(n, ct.load(x, (n, 0), (1, 64)).reshape((64,)))


def gather_each(team, shapes):
    wholes = [numbers(i, team.n_pes, *shape) for i, shape in enumerate(shapes)]
    shards = [team.array(whole[team.my_pe]) for whole in wholes]
    outs = [team.zeros((team.n_pes * rows, width), ct.float32) for rows, width in shapes]
    for shard, out in zip(shards, outs, strict=True):
        ct.launch(team.stream, grid_for(out.shape), copy_gathered, (team.gathered(shard), out))
    for whole, out in zip(wholes, outs, strict=True):
        np.testing.assert_array_equal(out.numpy(), whole.reshape(out.shape))


def sum_each(team, shapes, round_rows=None):
    parts = [numbers(i, team.n_pes, team.n_pes, *shape) for i, shape in enumerate(shapes)]
    mine = [team.array(part[team.my_pe]) for part in parts]
    outs = [team.zeros(shape, ct.float32) for shape in shapes]
    for x, out in zip(mine, outs, strict=True):
        sums = team.scattered_sum(out.shape, ct.float32, TILE, round_rows=round_rows)
        ct.launch(team.stream, (sums.tiles,), sum_parts, (x, sums, out))
    for part, out in zip(parts, outs, strict=True):
        np.testing.assert_array_equal(out.numpy(), part[:, team.my_pe].sum(0))


def pass_each(team, counts, shift=1):
    rows = [numbers(i, team.n_pes, count, 64) for i, (count, _) in enumerate(counts)]
    mine = [team.array(each[team.my_pe]) for each in rows]
    outs = [team.zeros(each.shape, ct.float32) for each in mine]
    for x, out, (count, slots) in zip(mine, outs, counts, strict=True):
        queue = team.queue((64, ct.float32), slots=slots, shift=shift)
        ct.launch(team.stream, (count + 1,), pass_on, (x, queue, out))
    for each, out in zip(rows, outs, strict=True):
        np.testing.assert_array_equal(out.numpy(), each[(team.my_pe - shift) % team.n_pes])
