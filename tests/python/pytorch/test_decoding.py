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


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_on_one_pe_they_take_either_devices_tensors(place):
    """With one, since on a GPU torch's first use of a kernel would wait for the others'."""
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with a GPU")
    q, k, v = noise(1, 2, 4, 16), noise(2, 8, 4, 2, 16), noise(3, 8, 4, 2, 16)
    pages = q, k, v, torch.arange(8).view(2, 4), torch.tensor([13, 3])
    weights, residual = noise(4, 64, 24) / 8, noise(5, 2, 24)

    def main(_):
        *given, w, added = (each.to(place) for each in (*pages, weights, residual))
        x = tt.paged_attention(*given)
        _, summed = tt.matmul_all_reduce_rms_norm(x.flatten(1), w, added)
        return [each.cpu() for each in (x, tt.sharded_paged_attention(*given), summed)]

    x = ops.paged_attention(*pages)
    expected = x, x, x.flatten(1) @ weights + residual
    torch.testing.assert_close(ct.comm.run(main, 1, place)[0], expected, atol=1e-4, rtol=1e-4)


def test_weights_that_autocast_copies_are_not_constant():
    policy, b = ops._autocast.POLICIES["matmul"], noise(1, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert policy({"a": b, "b": b, "constant_b": True})["constant_b"] is False
        assert "constant_b" not in policy({"a": b, "b": b.bfloat16(), "constant_b": True})
