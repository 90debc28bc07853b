"""What every operation shares: the kinds of array, `out=`, and refusals."""

import numpy as np
import ops_checks
import pytest
from ops_checks import BF16, E4M3, assert_close, assert_exact, integers, noise

import tilewire as ct
from tilewire import ops


def test_torch_gets_a_tensor():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        a = torch.randint(-3, 4, (20, 32), device=device).bfloat16()
        torch.testing.assert_close(ops.matmul(a, a.T), a @ a.T, rtol=0, atol=0)


def test_jax_gets_a_jax_array():
    jax = pytest.importorskip("jax", reason="needs JAX")
    x = noise(1, 3, 40)
    y = ops.softmax(jax.numpy.asarray(x))
    assert isinstance(y, jax.Array)
    assert_close(np.asarray(y), ops_checks.softmax(x), np.float32)


def test_one_pe_alone_can_use_its_symmetric_arrays(device):
    x = noise(1, 5, 1000, dtype=BF16)

    def main(world):
        mine = world.array(x)
        if world.my_pe == 1:
            return ops.softmax(ops.softmax(mine))[::-2, 1:].T.numpy()

    once = ops_checks.softmax(x).astype(BF16)
    assert_close(ct.comm.run(main, 2, device.comm)[1], ops_checks.softmax(once)[::-2, 1:].T, BF16)


def test_a_read_only_out_is_named_as_the_caller_knows_it():
    a, out = integers(1, 4, 4), integers(2, 4, 4)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="matmul: out is read-only"):
        ops.matmul(a, a, out=out)


def test_out_may_interleave_with_an_input():
    both, b = integers(1, 9, 32), integers(2, 16, 16)
    ops.matmul(both[:, :16], b, out=both[:, 16:])
    assert_exact(both[:, 16:], both[:, :16] @ b, np.float32)


@pytest.mark.parametrize("strides", [(1, 1), (2, 1), (-1, 2), (4, 2), (3, 2), (4, 3), (3, -4)])
def test_out_is_refused_exactly_if_it_overlaps_itself(strides):
    a, b = integers(1, 3, 5), integers(2, 5, 4)
    out = np.lib.stride_tricks.as_strided(noise(3, 64)[32:], (3, 4), [4 * x for x in strides])
    if len({i * strides[0] + j * strides[1] for i, j in np.ndindex(3, 4)}) == out.size:
        assert_exact(ops.matmul(a, b, out=out), a @ b, np.float32)
    else:
        with pytest.raises(ValueError, match="matmul: out has elements that share memory"):
            ops.matmul(a, b, out=out)


def test_numpy_scalars_are_numbers():
    a, two = integers(1, 4, 4), np.float32(2)
    shifted = {"epilogue": lambda tile, x: tile + x, "epilogue_args": [np.int16(1)]}
    assert_exact(ops.matmul(a, a, scale_a=two, **shifted), 2 * a @ a + 1, np.float32)
    b, blocks = np.ones((256, 256), E4M3), np.ones((2, 2), np.float32)
    assert ops.matmul(b[:1], b, scale_a=two, scale_b=blocks)[0, 0] == 512
    assert_exact(ops.rms_norm(a, None, np.float32([2])), ops.rms_norm(a, None, 2), np.float32)
    assert ops.matmul(a, a, gated=np.True_).shape == (4, 2)
    (normed, _), *_ = ct.comm.run(lambda _: ops.all_reduce_rms_norm(a, a, scale=two), 1, "cpu")
    assert_close(normed, ops_checks.rms_norm(2 * a, 1, 1e-6) / 2, np.float32)


def test_host_and_gpu_arrays_do_not_mix(gpu):
    with pytest.raises(ValueError, match="matmul: b is on the host, but a is on GPU 0"):
        ops.matmul(gpu.zeros((4, 4)), np.zeros((4, 4), np.float32))


M, T, H = noise(1, 4, 4), noise(2, 2, 4, 4), noise(3, 1, 4, 8, 16)
REFUSALS = [
    (lambda: ops.matmul([[1.0]], M), TypeError, "matmul: a must be an array, not list"),
    (lambda: ops.matmul(M, M[:3]), ValueError, r"inner sizes differ: a is \(4, 4\), and b is \(3"),
    (lambda: ops.matmul(M, M.astype(BF16)), TypeError, "float32 cannot be multiplied with bfl"),
    (lambda: ops.matmul(M.astype(int), M), TypeError, "a must be float16, .* not int64"),
    (lambda: ops.matmul(M.astype(complex), M), TypeError, "a cannot be used: .*complex"),
    (lambda: ops.matmul(T, noise(1, 3, 4, 4)), ValueError, "batch axes do not broadcast"),
    (lambda: ops.matmul(M, M, precision="fast"), TypeError, "is for 8-bit floats"),
    (lambda: ops.matmul(M, M, precision="high"), ValueError, "precision must be"),
    (lambda: ops.matmul(M, M, out=M), ValueError, "out overlaps a"),
    (lambda: ops.matmul(M, M, out=T), ValueError, r"out must have the shape \(4, 4\)"),
    (lambda: ops.matmul(M, M, out=np.broadcast_to(T[0, 0], (4, 4))), ValueError, "broadcast view"),
    (lambda: ops.matmul(M, M, out_dtype=np.int8), TypeError, "the result must be"),
    (lambda: ops.matmul(M, M, scale_a=M), ValueError, "one for each row of a"),
    (lambda: ops.matmul(M, M, scale_b=M[0, :3]), ValueError, "scale_b .* does not broadcast"),
    (lambda: ops.matmul(M, M, epilogue="gelu"), TypeError, "epilogue must be a function"),
    (lambda: ops.matmul(M, M, epilogue_args=[M]), ValueError, "needs an epilogue"),
    (lambda: ops.matmul(M, M, epilogue=lambda x: ct.sum(x)), ct.TileError, "must return a tile of"),
    (lambda: ops.grouped_matmul(M, T), TypeError, "without offsets, a must be a list"),
    (lambda: ops.grouped_matmul([M], [M, M]), ValueError, "a has 1 items, but b has 2"),
    (lambda: ops.grouped_matmul(M, T, np.int32([3, 2])), ValueError, r"offsets\[1\] is 2, but"),
    (lambda: ops.grouped_matmul(M, T, np.int32([3, 5])), ValueError, "must be from 3 to 4"),
    (lambda: ops.grouped_matmul(M, T, np.int32([4])), ValueError, "offsets must have the shape"),
    (lambda: ops.attention(T, H, H), ValueError, "q must have rank 4"),
    (lambda: ops.attention(H, H[:, :3], H[:, :3]), ValueError, "4 heads of q are no multiple"),
    (lambda: ops.attention(H, H, H[:, :, :5]), ValueError, "v must have the shape"),
    (lambda: ops.attention(H, H[:, :, :5], H[:, :, :5], True), ValueError, "a causal mask leaves"),
    (lambda: ops.attention(H, H, H, scale=-1), ValueError, "scale must be a positive"),
    (lambda: ops.attention(*[noise(1, 1, 1, 1, 513)] * 3), ValueError, "from 1 to 512 wide"),
    (lambda: ops.rms_norm(M, M[0, :3]), ValueError, r"weight must have the shape \(4,\)"),
    (lambda: ops.layer_norm(M, eps=-1), ValueError, "eps must be"),
    (lambda: ops.rms_norm(M, None, None), ValueError, "eps must be .* not None"),
    (lambda: ops.attention(H, H, H, scale="1"), ValueError, "scale must be .* not '1'"),
    (lambda: ops.attention(H, H, H, scale=M[0]), ValueError, "scale must be .* not array"),
    (lambda: ops.rms_norm(M, None, M[0]), ValueError, "eps must be .* not array"),
    (lambda: ops.attention(H, H, H, 0.25), TypeError, "causal must be True or False, not float"),
    (lambda: ops.attention(H, H, H, M > 0), TypeError, "causal must be .* not ndarray"),
    (lambda: ops.softmax(M, None), ValueError, "x has no axis None"),
    (lambda: ct.comm.run(print, 2.0), TypeError, "n_pes must be an integer"),
    (lambda: ct.comm.run(print, timeout=None), TypeError, "timeout must be a number"),
    (lambda: ct.inspect(None, (), 90), TypeError, "arch must be a name"),
    (lambda: ops.softmax(M, 2), ValueError, "x has no axis 2"),
    (lambda: ops.softmax(M, out=M.T), ValueError, "out overlaps x"),
    (lambda: ops.softmax(M, out=M.astype(BF16)), TypeError, "out must be float32"),
]


@pytest.mark.parametrize(("call", "error", "text"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_bad_input_is_refused(call, error, text):
    with pytest.raises(error, match=text):
        call()
