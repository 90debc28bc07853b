"""All-reduce, residual and RMSNorm in one kernel: the step between layers in parallel decoding."""

import argparse

import numpy as np

import tilewire as ct

EPS = 1e-6


@ct.kernel
def all_reduce_rms_norm(partial, residual, weight, out, tile: ct.Constant[int]):
    def load_row(array, row):
        return ct.load(array, (row, 0), (1, tile), padding_mode=ct.PaddingMode.ZERO)

    row = ct.bid(0)
    x = ct.comm.all_reduce(load_row(partial, row)) + load_row(residual, row)
    mean_square = ct.sum(x * x) / out.shape[1]
    ct.store(out, (row, 0), x * ct.rsqrt(mean_square + EPS) * load_row(weight, 0))


def main(world, rows, width):
    random = np.random.default_rng(0)  # Every PE draws the same numbers.
    partials = random.standard_normal((world.n_pes, rows, width), np.float32)
    residual = random.standard_normal((rows, width), np.float32)
    weight = random.standard_normal((1, width), np.float32)

    inputs = [world.array(x) for x in (partials[world.my_pe], residual, weight)]
    out = world.empty((rows, width), ct.float32)
    tile = 1 << (width - 1).bit_length()
    for _ in range(3):  # A collective needs no barrier between launches.
        ct.launch(world.stream, (rows,), all_reduce_rms_norm, (*inputs, out, tile))

    x = partials.sum(axis=0) + residual
    expected = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + EPS) * weight
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-4, atol=1e-5)
    return f"PE {world.my_pe} on {world.device}: {rows} rows are right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--pes", type=int, default=4)
    parser.add_argument("--rows", type=int, default=37)
    parser.add_argument("--width", type=int, default=5120)
    options = parser.parse_args()
    sizes = options.rows, options.width
    print(*ct.comm.run(main, options.pes, options.device, args=sizes), sep="\n")
