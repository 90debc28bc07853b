"""The kernels of tests/reference. Their output names these lines, so add new ones at the end."""

import tilewire as ct

ZERO = ct.PaddingMode.ZERO


@ct.kernel
def vector_add(x, y, out):
    i = ct.bid(0)
    ct.store(out, i, ct.load(x, i, 1024) + ct.load(y, i, 1024))


@ct.kernel
def softmax(x, out):
    row = ct.load(x, (ct.bid(0), 0), (1, 2048), padding_mode=ct.PaddingMode.NEG_INF)
    weights = ct.exp(row - ct.max(row))
    ct.store(out, (ct.bid(0), 0), weights / ct.sum(weights))


@ct.kernel
def gemm(a, b, c, tn: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    total = ct.zeros((128, tn), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 64)):
        x = ct.load(a, (i, k), (128, 64), padding_mode=ZERO)
        total = ct.mma(x, ct.load(b, (k, j), (64, tn), padding_mode=ZERO), total)
    ct.store(c, (i, j), total.astype(c.dtype))


@ct.kernel
def attention(q, k, v, out):
    queries = ct.load(q, (ct.bid(0), 0), (128, 64))
    highest, weight = ct.full((128, 1), -1e30, ct.float32), ct.zeros((128, 1), ct.float32)
    total = ct.zeros((128, 64), ct.float32)
    for j in range(k.shape[0] // 128):
        keys = ct.load(k, (j, 0), (128, 64))
        scores = ct.mma(queries, keys.transpose(), ct.zeros((128, 128), ct.float32))
        higher = ct.maximum(highest, ct.max(scores, axis=1, keepdims=True))
        weights, fade = ct.exp2(scores - higher), ct.exp2(highest - higher)
        total = ct.mma(weights.astype(v.dtype), ct.load(v, (j, 0), (128, 64)), total * fade)
        highest, weight = higher, weight * fade + ct.sum(weights, axis=1, keepdims=True)
    ct.store(out, (ct.bid(0), 0), (total / weight).astype(out.dtype))


@ct.kernel
def put_and_all_reduce(x, inbox, flags):
    i, right = ct.bid(0), (ct.comm.my_pe() + 1) % ct.comm.n_pes()
    ct.comm.put(inbox, i, ct.load(x, i, 512), right, signal=(flags, i))
    ct.comm.wait(flags, i, ct.comm.epoch(flags))
    ct.store(x, i, ct.comm.all_reduce(ct.load(inbox, i, 512)))
