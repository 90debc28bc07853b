"""A Llama-style model whose heads, feed-forward columns and vocabulary are split over the PEs."""

import dataclasses

import numpy as np

import tilewire as ct
from tilewire import ops

ZERO = ct.PaddingMode.ZERO


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    head_width: int
    rope_theta: float
    eps: float


@ct.kernel
def embed(table, tokens, first_token, out, tile: ct.Constant[int]):
    """A token of another PE's part of the vocabulary gives zeros."""
    row = ct.load(tokens, (ct.bid(0),), ()) - first_token
    columns = ct.bid(1) * tile + ct.arange(tile, dtype=ct.int32)
    ct.store(out, (ct.bid(0), ct.bid(1)), ct.gather(table, (row, columns))[None])


@ct.kernel
def rotate(x, cos, sin, tile: ct.Constant[int]):
    """The rotary position embedding, in place. `x` is (position, head, half, element)."""
    at, shape = (ct.bid(0), ct.bid(1)), (1, 1, 1, tile)
    c = ct.load(cos, (ct.bid(0), 0), (1, tile), padding_mode=ZERO)
    s = ct.load(sin, (ct.bid(0), 0), (1, tile), padding_mode=ZERO)
    low = ct.load(x, (*at, 0, 0), shape, padding_mode=ZERO)
    high = ct.load(x, (*at, 1, 0), shape, padding_mode=ZERO)
    ct.store(x, (*at, 0, 0), (low * c - high * s).astype(x.dtype))
    ct.store(x, (*at, 1, 0), (high * c + low * s).astype(x.dtype))


def gated(gate, up):
    return gate / (1 + ct.exp(-gate)) * up


class Llama:
    """One PE's share. `weights` maps the names that the transformers library uses to arrays."""

    def __init__(self, world, config, weights, dtype, max_positions):
        self.world, self.config, self.position = world, config, 0

        def whole(name):
            return world.array(weights[f"{name}.weight"].astype(dtype))

        def share(name, axis, unit=1):
            """This PE's part of a matrix's outputs (axis 0) or inputs (1), as a right operand."""
            matrix = weights[f"{name}.weight"]
            if matrix.shape[axis] % (unit * world.n_pes):
                count = matrix.shape[axis] // unit
                raise ValueError(f"{name}: {count} cannot be split over {world.n_pes} PEs")
            return world.array(np.split(matrix, world.n_pes, axis)[world.my_pe].astype(dtype)).T

        def layer(name):
            parts = {x: share(f"{name}.self_attn.{x}_proj", 0, config.head_width) for x in "qkv"}
            cache_shape = max_positions, parts["k"].shape[1]
            return parts | {
                "o": share(f"{name}.self_attn.o_proj", 1),
                "gate": share(f"{name}.mlp.gate_proj", 0),
                "up": share(f"{name}.mlp.up_proj", 0),
                "down": share(f"{name}.mlp.down_proj", 1),
                "first_norm": whole(f"{name}.input_layernorm"),
                "second_norm": whole(f"{name}.post_attention_layernorm"),
                "keys": world.empty(cache_shape, dtype),
                "values": world.empty(cache_shape, dtype),
            }

        self.layers = [layer(f"model.layers.{i}") for i in range(config.layers)]
        self.last_norm = whole("model.norm")
        self.table = share("model.embed_tokens", 0).T
        self.head = share("lm_head", 0) if "lm_head.weight" in weights else self.table.T
        self.tokens = world.empty(max_positions, ct.int32)
        self.embedded = world.empty((max_positions, self.table.shape[1]), dtype)
        self.attended = world.empty((max_positions, self.layers[0]["q"].shape[1]), dtype)
        self.zeros = world.zeros(self.embedded.shape, dtype)
        rates = config.rope_theta ** -np.linspace(0, 1, config.head_width // 2, endpoint=False)
        angles = np.outer(np.arange(max_positions), rates)
        self.cos, self.sin = (world.array(f(angles).astype(np.float32)) for f in (np.cos, np.sin))

    def logits(self, tokens):
        """Reads more tokens, and scores each word of the vocabulary as the next."""
        count, eps = len(tokens), self.config.eps
        new = slice(self.position, self.position + count)
        if not 0 < count <= len(self.tokens) - self.position:
            raise ValueError(f"{count} tokens cannot follow {self.position} of {len(self.tokens)}")
        self.position += count
        self.tokens[new].copy_from(np.int32(tokens))
        part, residual = self.embedded[:count], self.zeros[:count]
        args = self.table, self.tokens[new], self.world.my_pe * len(self.table), part, 1024
        ct.launch(self.world.stream, (count, ct.cdiv(part.shape[1], 1024)), embed, args)

        # Each step leaves a part of its result on every PE. The next sums those as it normalises.
        for layer in self.layers:
            x, residual = ops.all_reduce_rms_norm(part, residual, layer["first_norm"], eps)
            part = ops.matmul(self.attend(layer, x, new), layer["o"])
            x, residual = ops.all_reduce_rms_norm(part, residual, layer["second_norm"], eps)
            up = ops.matmul(x, layer["up"])
            hidden = ops.matmul(x, layer["gate"], epilogue=gated, epilogue_args=[up])
            part = ops.matmul(hidden, layer["down"])
        x, _ = ops.all_reduce_rms_norm(part[-1], residual[-1], self.last_norm, eps)
        return ops.all_gather(ops.matmul(x, self.head, out_dtype=ct.float32)).numpy()

    def attend(self, layer, x, new):
        width = self.config.head_width
        queries = ops.matmul(x, layer["q"])
        keys = ops.matmul(x, layer["k"], out=layer["keys"][new])
        ops.matmul(x, layer["v"], out=layer["values"][new])
        for each in queries, keys:
            halves = each.reshape(len(x), -1, 2, width // 2)
            args = halves, self.cos[new], self.sin[new], 1 << (width // 2 - 1).bit_length()
            ct.launch(self.world.stream, halves.shape[:2], rotate, args)

        def by_head(rows):
            return rows.reshape(1, len(rows), -1, width).swapaxes(1, 2)

        seen = (by_head(layer[name][: new.stop]) for name in ("keys", "values"))
        out = self.attended[: len(x)]
        ops.attention(by_head(queries), *seen, causal=True, out=by_head(out))
        return out

    def generate(self, prompt, count, stop_tokens=()):
        """The likeliest token, again and again. Every PE gets the same."""
        tokens = []
        while len(tokens) < count and not (tokens and tokens[-1] in stop_tokens):
            tokens.append(int(self.logits(tokens[-1:] or prompt).argmax()))
        return tokens
