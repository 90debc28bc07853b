"""A kernel to tune, and a short way to search its tile sizes."""

import numpy as np

import tilewire as ct
from tilewire.tune import exhaustive_search


@ct.kernel
def double(x, out, tile: ct.Constant[int]):
    ct.store(out, (ct.bid(0),), 2 * ct.load(x, (ct.bid(0),), (tile,)))


def search(tiles, x=None, out=None, stream=None, kernel=double, **options):
    x, out = (np.zeros(64, np.float32) if given is None else given for given in (x, out))
    options.setdefault("quiet", True)
    return exhaustive_search(
        tiles, stream, lambda t: (ct.cdiv(64, t),), kernel, lambda t: (x, out, t), **options
    )
