"""A channel carries a tile from the consumers to the producer."""

import numpy as np
import raw_cuda
from cuda_kernels import product, small_integers

import tilewire as ct


@ct.kernel
def best_rows_times_weights(scores, a, b, c):
    rows = ct.argmax(ct.load(scores, (ct.bid(0), 0), (64, 32)), 1)
    total = ct.zeros((64, 64), ct.float32)
    for k in range(a.shape[1] // 64):
        columns = k * 64 + ct.arange(64, dtype=ct.int32)
        x = ct.gather(a, (rows[:, None], columns[None, :]))
        total = ct.mma(x, ct.load(b, (k, 0), (64, 64)), total)
    ct.store(c, (ct.bid(0), 0), total)


def arguments():
    scores = np.random.default_rng(0).random((64 * 90, 32), np.float32)
    a, b = small_integers((32, 320), np.float16), small_integers((320, 64), np.float16, 1)
    return scores, a, b, np.full((len(scores), 64), np.nan, np.float32)


def test_a_gather_by_reduced_indices_is_pipelined():
    raw_cuda.require_nvrtc()
    found = ct.inspect(best_rows_times_weights, arguments(), arch="sm_90a")
    assert "async_gather" in found.lowered_ir
    assert "from=consumer to=producer thread_writes=st_shared" in found.lowered_ir
    assert found.remarks == ()


def test_each_block_gathers_its_own_rows(device):
    scores, a, b, c = arguments()
    device.run((90,), best_rows_times_weights, scores, a, b, c)
    np.testing.assert_array_equal(c, product(a[scores.argmax(1)], b))
