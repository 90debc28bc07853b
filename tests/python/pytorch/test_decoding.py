"""The operators of decoding that communicate."""

import pytest

import tilewire as ct
from tilewire import ops

torch = pytest.importorskip("torch", reason="needs PyTorch")
tt = pytest.importorskip("tilewire.torch")


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_they_match_the_whole_and_trace():
    q, k, v = noise(1, 2, 4, 16), noise(2, 8, 4, 2, 16), noise(3, 8, 4, 2, 16)
    table, lengths = torch.arange(8).view(2, 4), torch.tensor([13, 3])
    weights, residual = noise(4, 2, 64, 24) / 8, noise(5, 2, 24)

    def layer(own, w):
        x = tt.sharded_paged_attention(q, k, v, own, lengths, window=9)
        return tt.matmul_all_reduce_rms_norm(x.flatten(1), w, residual, constant_b=True)

    def main(world):
        given = table[:, world.my_pe :: 2], weights[world.my_pe]
        if world.my_pe:
            return layer(*given)
        return torch.compile(layer, backend="aot_eager", fullgraph=True)(*given)

    summed = ops.paged_attention(q, k, v, table, lengths, window=9).flatten(1) @ weights.sum(0)
    expected = torch.nn.functional.rms_norm(summed + residual, [24], eps=1e-6), summed + residual
    for results in ct.comm.run(main, 2, "cpu"):
        torch.testing.assert_close(results, expected)
    torch.compiler.reset()


def test_weights_that_autocast_copies_are_not_constant():
    policy, b = ops._autocast.POLICIES["matmul"], noise(1, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert policy({"a": b, "b": b, "constant_b": True})["constant_b"] is False
        assert "constant_b" not in policy({"a": b, "b": b.bfloat16(), "constant_b": True})
