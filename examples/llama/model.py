"""Decodes a batch of sequences. After the prompts, no step needs anything from the host."""

import functools
import itertools

import numpy as np

import tilewire as ct
from examples.llama import graph, kernels
from examples.llama.kernels import COLUMNS, launch
from examples.llama.weights import words_of
from tilewire import ops

PAGE = 16

# The weights never change, so a product may load them while the kernels before it run.
matmul = functools.partial(ops.matmul, constant_b=True)
matmul_add_norm = functools.partial(ops.matmul_all_reduce_rms_norm, constant_b=True)
# Nor do the pages and the lengths change within a step.
paged_attention = functools.partial(ops.paged_attention, constant_table=True)


class Decoder:
    """One PE's part. Each sequence has its prompt's length, and room for `count` more tokens."""

    def __init__(self, world, config, weights, dtype, lengths, count, temperature=0.0, seed=0):
        self.world, self.config, self.weights, self.dtype = world, config, weights, dtype
        self.first_word = words_of(world, len(weights.embeddings)).start
        self.sampling = float(temperature), seed
        ends = np.cumsum([0, *(-(-(length + count) // PAGE) for length in lengths)])
        self.pages = np.full((len(lengths), np.diff(ends).max()), -1, np.int32)
        for row, (start, end) in zip(self.pages, itertools.pairwise(ends), strict=True):
            row[: end - start] = range(start, end)
        self.page_table, self.lengths = world.array(self.pages), world.array(np.int32(lengths))
        # A slot holds a token's keys, and then its values.
        shape = config.layers, ends[-1], PAGE, 2, config.key_heads // world.n_pes, config.head_width
        self.caches = world.empty(shape, dtype)
        # Each sequence's last token, its slot in the cache, and its position.
        self.last = tuple(world.empty(len(lengths), ct.int32) for _ in range(3))
        self.rows = world.empty((len(lengths), weights.embeddings.shape[1]), dtype)
        self.best = world.empty((len(lengths), ct.cdiv(weights.head.shape[1], COLUMNS)), ct.int64)
        angles = np.outer(np.arange(max(lengths) + count), config.rope_frequencies())
        self.cos, self.sin = (world.array(f(angles).astype(np.float32)) for f in (np.cos, np.sin))

    def read(self, prompts):
        """All prompts at once, end to end. Gives the logits of this PE's words."""
        ends = np.cumsum([len(prompt) for prompt in prompts])
        sequences = np.repeat(range(len(prompts)), np.diff([0, *ends]))
        positions = np.concatenate([range(len(prompt)) for prompt in prompts])
        slots = self.pages[sequences, positions // PAGE] * PAGE + positions % PAGE
        given = np.concatenate(prompts), slots, positions, ends, ends - 1
        *inputs, offsets, last = (self.world.array(np.int32(each)) for each in given)
        rows = self.world.empty((ends[-1], self.rows.shape[1]), self.dtype)
        return self.sample(self.take(self.layers(rows, *inputs, offsets), last, self.rows))

    def step(self):
        """One more token for each sequence."""
        return self.sample(self.layers(self.rows, *self.last))

    def layers(self, rows, tokens, slots, positions, offsets=None):
        eps = self.config.eps
        residual = self.take(self.weights.embeddings, tokens, rows)
        x = ops.rms_norm(residual, self.weights.first_norm, eps)
        for i, layer in enumerate(self.weights.layers):
            x = self.attend(matmul(x, layer.qkv), self.caches[i], slots, positions, offsets)
            x, residual = matmul_add_norm(x, layer.o, residual, layer.norm, eps)
            x = matmul(x, layer.gate_up, gated=True)
            x, residual = matmul_add_norm(x, layer.down, residual, layer.next_norm, eps)
        return x

    def attend(self, qkv, cache, slots, positions, offsets):
        tokens, half = len(qkv), self.config.head_width // 2
        halves, by_slot = (
            qkv.reshape(tokens, -1, 2, half),
            cache.reshape(len(cache) * PAGE, -1, 2, half),
        )
        args = halves, by_slot, slots, positions, self.cos, self.sin, 1 << (half - 1).bit_length()
        launch(self.world, halves.shape[:2], kernels.rotate_and_append, *args)
        q = qkv.reshape(tokens, -1, 2 * half)[:, : self.config.heads // self.world.n_pes]
        pages = cache[:, :, 0], cache[:, :, 1], self.page_table, self.lengths
        return paged_attention(q, *pages, q_offsets=offsets).reshape(tokens, -1)

    def take(self, table, rows, out):
        grid = len(out), ct.cdiv(out.shape[1], COLUMNS)
        launch(self.world, grid, kernels.take_rows, table, rows, out)
        return out

    def sample(self, x):
        logits = matmul(x, self.weights.head, out_dtype=ct.float32)
        args = logits, self.first_word, self.lengths, *self.sampling, self.best
        launch(self.world, self.best.shape, kernels.propose, *args)
        args = self.best, self.page_table, PAGE, self.lengths, *self.last
        launch(self.world, (len(x),), kernels.choose, *args)
        return logits


def generate(world, config, weights, dtype, prompts, count, **sampling):
    """Yields `count` times a token for each prompt. Every PE gets the same."""
    if not prompts or not all(map(len, prompts)):
        raise ValueError("There must be a prompt, and each must have a token")
    lengths = list(map(len, prompts))
    if max(lengths) + count > config.positions:
        wanted = f"A prompt of {max(lengths)} tokens and {count} more"
        raise ValueError(f"{wanted} exceed the model's {config.positions} positions")
    if (highest := max(map(max, prompts))) >= len(weights.embeddings):
        raise ValueError(f"Token {highest} is past the model's {len(weights.embeddings)} words")
    decoder = Decoder(world, config, weights, dtype, lengths, count, **sampling)
    step = functools.partial(decoder.read, prompts)
    for i in range(count):
        if i == 1:
            step = decoder.step
        if i == 2:  # By now every kernel of a step is compiled, and its workspace is there.
            step = graph.captured(world, decoder.step)
        step()
        yield decoder.last[0].numpy().tolist()
