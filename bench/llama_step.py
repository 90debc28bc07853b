"""One decoding step of examples/llama with random weights, and the same by torch's operators."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import tilewire as ct
from bench import mode
from bench.tensors import empty, noise
from examples.llama.config import Config
from examples.llama.model import PAGE, Decoder
from examples.llama.weights import Layer, Weights

# Each of up to 64 sublayers rounds to bfloat16, in ours and in the reference.
TOLERANCE = 0.25


class Model(NamedTuple):
    config: Config
    width: int
    inner: int
    words: int


TINY = Model(Config(2, 8, 4, 16, 500000.0, 1e-5), 128, 256, 512)
LLAMA_1B = TINY if mode.REHEARSAL else Model(Config(16, 32, 8, 64, 5e5, 1e-5), 2048, 8192, 128256)
LLAMA_8B = TINY if mode.REHEARSAL else Model(Config(32, 32, 8, 128, 5e5, 1e-5), 4096, 14336, 128256)


class Step:
    """The next token of `batch` sequences that have `context` keys, with the newest."""

    def __init__(self, model: Model, batch: int, context: int, pes: int, held: int) -> None:
        """It draws the weights and caches of `held` PEs."""
        (config, width, inner, words), context = model, mode.sized(context)
        self.config, self.context = config, context
        self.tokens = torch.randint(words, (batch,), dtype=torch.int32, device=mode.DEVICE)
        table, norms = noise(words, width), 1 + noise(2 * config.layers + 1, width) / 8
        q, kv = (n * config.head_width // pes for n in (config.heads, config.key_heads))

        def matrix(inputs: int, outputs: int, parts: int = 1) -> Tensor:
            return empty(outputs, inputs).normal_(std=(parts * inputs) ** -0.5).T

        def layer(i: int) -> Layer:
            attention = matrix(width, q + 2 * kv), matrix(q, width, pes), norms[2 * i + 1]
            mlp = matrix(width, 2 * inner // pes), matrix(inner // pes, width, pes)
            return Layer(*attention, *mlp, norms[2 * i + 2])

        self.shares = [
            Weights(
                table, norms[0], [*map(layer, range(config.layers))], matrix(width, words // pes)
            )
            for _ in range(held)
        ]
        shape = config.layers, batch * context // PAGE, PAGE, 2, kv // config.head_width
        self.caches = [noise(*shape, config.head_width) for _ in range(held)]
        rates = config.rope_theta ** -(torch.arange(0, config.head_width, 2) / config.head_width)
        angles = ((context - 1) * rates).to(mode.DEVICE)
        self.cos, self.sin = angles.cos().repeat(2).bfloat16(), angles.sin().bfloat16()

    @property
    def bytes(self) -> int:
        """That the held PEs must read."""
        share = self.shares[0]
        weights = [x for layer in share.layers for x in vars(layer).values()]
        return len(self.shares) * sum(x.nbytes for x in (*weights, share.head, self.caches[0]))

    def ours(self, world: ct.comm.World, held: int) -> Callable[[], Tensor]:
        """The step, which gives this PE's logits, and is the same step every time."""
        lengths = [self.context] * len(self.tokens)
        decoder = Decoder(world, self.config, self.shares[held], torch.bfloat16, lengths, 0)
        decoder.caches, decoder.rows = self.caches[held], empty(*decoder.rows.shape)
        sampler = copy.copy(decoder)
        sampler.lengths = world.zeros(len(lengths), ct.int32)
        positions = torch.full_like(self.tokens, self.context - 1)
        slots = (positions + 1).cumsum(0, dtype=torch.int32) - 1
        return lambda: sampler.sample(decoder.layers(decoder.rows, self.tokens, slots, positions))

    def by_torch(self, all_reduce: Callable[[Sequence[Tensor]], Tensor] = sum) -> list[Tensor]:
        """The logits of each held PE. `all_reduce` takes a part from each of them."""
        first = self.shares[0]

        def norm(weight: Tensor) -> Tensor:
            return functional.rms_norm(x, weight.shape, weight, self.config.eps)

        x = first.embeddings[self.tokens]
        y = norm(first.first_norm)
        for i, layers in enumerate(zip(*(share.layers for share in self.shares), strict=True)):
            pairs = zip(layers, self.caches, strict=True)
            x = x + all_reduce([self._attend(y @ w.qkv, cache[i]) @ w.o for w, cache in pairs])
            y = norm(layers[0].norm)
            x = x + all_reduce([_swiglu(y @ w.gate_up) @ w.down for w in layers])
            y = norm(layers[0].next_norm)
        return [y @ share.head for share in self.shares]

    def _attend(self, qkv: Tensor, pages: Tensor) -> Tensor:
        batch, (*_, heads, width) = len(qkv), pages.shape
        cache, qkv = pages.view(batch, -1, 2, heads, width), qkv.view(batch, -1, width)
        low, high = qkv[:, :-heads].chunk(2, 2)
        qk = qkv[:, :-heads] * self.cos + torch.cat([-high * self.sin, low * self.sin], 2)
        cache[:, -1, 0], cache[:, -1, 1] = qk[:, -heads:], qkv[:, -heads:]
        q, (k, v) = qk[:, :-heads].view(batch, heads, -1, width), cache.permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v).reshape(batch, -1)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return functional.silu(gate) * up
