"""The small kernels between the products. Each is made for a dependent launch.

It lets the next kernel start early, and itself waits before it reads what another may be writing.
"""

import tilewire as ct

ZERO = ct.PaddingMode.ZERO
COLUMNS = 1024
LOWEST = -(1 << 63)


def launch(world, grid, kernel, *args):
    ct.launch(world.stream, grid, kernel, args, programmatic_dependent_launch=True)


def follow_previous_kernel():
    ct.grid_dependency_control_launch_dependents()
    ct.grid_dependency_control_wait()


@ct.kernel
def take_rows(table, rows, out):
    # In this order, no kernel of a step starts until the last step's positions and lengths are set.
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
    row = ct.load(rows, (ct.bid(0),), ())
    ct.store(out, (ct.bid(0), ct.bid(1)), ct.load(table, (row, ct.bid(1)), (1, COLUMNS)))


@ct.kernel
def rotate_and_append(qkv, cache, slots, positions, cos, sin, tile: ct.Constant[int]):
    """The rotary embedding of a token's head. Keys and values go to the token's slot in `cache`.

    `qkv` is (token, head, half, element), and `cache` (slot, key or value head, half, element).
    """
    ct.grid_dependency_control_launch_dependents()
    token, head, shape = ct.bid(0), ct.bid(1), (1, 1, 1, tile)
    position, slot = ct.load(positions, (token,), ()), ct.load(slots, (token,), ())
    c = ct.load(cos, (position, 0), (1, tile), padding_mode=ZERO)
    s = ct.load(sin, (position, 0), (1, tile), padding_mode=ZERO)
    ct.grid_dependency_control_wait()
    low = ct.load(qkv, (token, head, 0, 0), shape, padding_mode=ZERO)
    high = ct.load(qkv, (token, head, 1, 0), shape, padding_mode=ZERO)
    cached = head - (qkv.shape[1] - cache.shape[1])
    if cached < cache.shape[1] // 2:
        low, high = (low * c - high * s).astype(qkv.dtype), (high * c + low * s).astype(qkv.dtype)
    if cached < 0:
        ct.store(qkv, (token, head, 0, 0), ct.cat((low, high), 2))
    else:
        ct.store(cache, (slot, cached, 0, 0), ct.cat((low, high), 2))


def mixed(bits):
    bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    return bits ^ (bits >> 16)


@ct.kernel
def propose(logits, first_word, lengths, temperature, seed, best):
    """The best of some words, after Gumbel noise: the best of all is then a draw from the softmax.

    A word and its score share an int64, so that one maximum finds both.
    """
    follow_previous_kernel()
    sequence, columns = ct.bid(0), ct.bid(1) * COLUMNS + ct.arange(COLUMNS, dtype=ct.int32)
    words, scores = first_word + columns, ct.gather(logits, (sequence, columns))
    if temperature > 0:
        draw = mixed(mixed(ct.uint32(seed)) + ct.uint32(sequence))
        draw = mixed(draw + ct.uint32(ct.load(lengths, (sequence,), ())))
        uniform = ((mixed(draw ^ mixed(words.astype(ct.uint32))) >> 9) + 0.5) / (1 << 23)
        scores = scores - temperature * ct.log(-ct.log(uniform))
    bits = ct.bitcast(scores, ct.int32)
    ordered = ct.where(bits < 0, bits ^ 0x7FFFFFFF, bits).astype(ct.int64)
    keys = ct.where(columns < logits.shape[1], (ordered << 32) + (0x7FFFFFFF - words), LOWEST)
    ct.store(best, (sequence, ct.bid(1)), ct.max(keys))


@ct.kernel
def choose(best, page_table, page, lengths, tokens, slots, positions):
    """Takes the best word of all PEs as each sequence's next token, and finds its slot."""
    follow_previous_kernel()
    sequence, key = ct.bid(0), ct.int64(LOWEST)
    for first in range(0, best.shape[1], 128):
        some = first + ct.arange(128, dtype=ct.int32)
        key = ct.maximum(key, ct.max(ct.gather(best, (sequence, some), padding_value=LOWEST)))
    key = ct.comm.all_reduce(key, "max")
    length = ct.load(lengths, (sequence,), ())
    slot = ct.gather(page_table, (sequence, length // page)) * page + length % page
    ct.store(tokens, (sequence,), 0x7FFFFFFF - key.astype(ct.int32))
    ct.store(slots, (sequence,), slot)
    ct.store(positions, (sequence,), length)
    ct.store(lengths, (sequence,), length + 1)
