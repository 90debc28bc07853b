"""Views of different lengths meet in branches and loops. Lengths that agree stay constant."""

import numpy as np
from kernel_checks import ir_of, refusal, underlined

import tilewire as ct


def test_the_chosen_view_has_its_own_length(device):
    def pick(x, n):
        for i in range(n):
            if i == 2:
                return x.slice(0, 0, 7)
        return x.slice(0, 1, 2)

    @ct.kernel
    def lengths(x, out):
        n = ct.bid(0)
        chosen = x.slice(0, 0, 2) if n % 2 == 0 else x.slice(0, 4, 7)
        carried, seen = (x.slice(0, 0, 4), 0), 0
        for _ in range(n):
            seen += carried[0].shape[0]
            carried = carried[0].slice(0, 1, carried[0].shape[0]), 1
        left = x.slice(0, 0, 1)
        while n > 0:
            left, n = x.slice(0, 2, 8), n - 1
        total = ct.sum(ct.load(chosen, 0, 8, padding_mode="ZERO"))
        row = total, seen, carried[0].shape[0] * 10 + left.shape[0], pick(x, ct.bid(0)).shape[0]
        ct.store(out, ct.bid(0), ct.astile(row, dtype=ct.int32))

    out = np.zeros(16, np.int32)
    device.run((4,), lengths, np.arange(8, dtype=np.int32), out)
    assert out.reshape(4, 4).tolist() == [
        [1, 0, 41, 1],
        [15, 4, 36, 1],
        [1, 7, 26, 1],
        [15, 9, 16, 7],
    ]


def test_only_lengths_that_agree_stay_constant():
    def kernel(x):
        view = x.slice(0, 0, 4) if ct.bid(0) == 0 else x.slice(0, 4, 8)
        for _ in range(ct.bid(1)):
            view = x.slice(0, 8, 8 + length)
        ct.store(x, 0, ct.load(view, 0, view.shape))

    length = 4
    assert "load" in ir_of(kernel)
    length = 2
    refusal(kernel, ct.TileTypeError, "constant integers")


def test_the_first_length_does_not_limit_later_iterations(device):
    def last_of(view):
        return ct.load(view.slice(0, view.shape[0] - 1, view.shape[0]), 0, ())

    @ct.kernel
    def carry_over(x):
        previous = x.slice(0, 0, 0)
        for i in range(3):
            if i > 0:
                ct.store(x, 2 * i, last_of(previous))
            previous = x.slice(0, 2 * i, 2 * i + 2)

    x = np.arange(6, dtype=np.int32)
    device.run((1,), carry_over, x)
    assert x.tolist() == [0, 1, 1, 3, 3, 5]


def test_a_fault_beside_a_constant_length_is_the_one_reported():
    def kernel(x):
        view = x.slice(0, 0, 4)
        for _ in range(2):
            ct.store(x, 0, ct.load(view, 0, view.shape) + 0.5)
            view = x.slice(0, 4, 8)

    assert underlined(refusal(kernel, ct.TileTypeError, "from float32")).startswith("ct.store")
