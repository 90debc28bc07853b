"""The tile collectives that only move bits, for teams of any size."""

import numpy as np
from pe_checks import assert_same_bits, launch

import tilewire as ct


def random_bits(shape, dtype):
    """Any bits at all, and first those that a protocol might take for "not yet here"."""
    if dtype is np.bool_:
        return np.random.default_rng(0).random(shape) < 0.5
    width = np.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers(0, 2 ** (8 * width), shape, f"u{width}")
    for i, pattern in enumerate([2 ** (8 * width) - 1, 2 ** (8 * width - 1), 0][: shape[-1] - 1]):
        bits[..., i] = pattern
    return bits.view(dtype)


def with_spare_rows(rows, count):
    return np.concatenate([rows, np.zeros((count - len(rows), *rows.shape[1:]), rows.dtype)])


@ct.kernel
def move(team, x, root, gathered, exchanged, spread, width: ct.Constant[int]):
    block, rows = ct.bid(0), ct.comm.pe_rows(team=team)
    tiles = ct.load(x, (0, block), (rows, width))
    first = ct.extract(tiles, (0, 0), (1, width)).reshape((width,))
    ct.store(gathered, (0, block), ct.comm.all_gather(first, team=team))
    ct.store(exchanged, (0, block), ct.comm.all_to_all(tiles, team=team))
    ct.store(spread, block, ct.comm.broadcast(first, root, team=team))


def check_moves(kernel, team, dtype, width):
    size, me = team.n_pes, team.my_pe
    rows = 1 << (size - 1).bit_length()
    every = random_bits((size, rows, 3 * width), dtype)
    gathered, exchanged = team.array(every[me]), team.array(every[me])
    spread = team.zeros(3 * width, dtype)
    x = team.array(every[me])
    launch(team, kernel, team, x, size - 1, gathered, exchanged, spread, width, grid=(3,))
    assert_same_bits(gathered, with_spare_rows(every[:, 0], rows))
    assert_same_bits(exchanged, with_spare_rows(every[:, me], rows))
    assert_same_bits(spread, every[-1, 0])
