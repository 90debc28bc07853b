"""One PE's share of a Llama: some of its heads, feed-forward columns and vocabulary."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    key_heads: int
    head_width: int
    rope_theta: float
    eps: float


@dataclass(frozen=True)
class Layer:
    """The matrices are (inputs, outputs), and contiguous along their inputs."""

    qkv: Any
    o: Any
    norm: Any
    gate_up: Any
    down: Any
    next_norm: Any  # that of the next layer, or of the head


@dataclass(frozen=True)
class Weights:
    embeddings: Any
    first_norm: Any
    layers: list[Layer]
    head: Any


def share(world, config, checkpoint, dtype):
    """`checkpoint` maps the names that the transformers library uses to NumPy arrays."""
    if config.key_heads % world.n_pes:
        raise ValueError(f"{config.key_heads} heads of keys cannot be split over {world.n_pes} PEs")

    def whole(name):
        return world.array(checkpoint[f"{name}.weight"].astype(dtype))

    def part(name, axis):
        matrix = checkpoint[f"{name}.weight"]
        if matrix.shape[axis] % world.n_pes:
            raise ValueError(f"{name}: {matrix.shape[axis]} cannot be split over {world.n_pes} PEs")
        return np.split(matrix, world.n_pes, axis)[world.my_pe]

    def joined(axis, *names):
        """Split along their outputs (axis 0) or their inputs (1), and side by side."""
        return world.array(np.concatenate([part(name, axis) for name in names]).astype(dtype)).T

    names = [f"model.layers.{i}" for i in range(config.layers)]
    norms = [*(whole(f"{name}.input_layernorm") for name in names), whole("model.norm")]
    layers = [
        Layer(
            joined(0, *(f"{name}.self_attn.{x}_proj" for x in "qkv")),
            joined(1, f"{name}.self_attn.o_proj"),
            whole(f"{name}.post_attention_layernorm"),
            joined(0, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
            joined(1, f"{name}.mlp.down_proj"),
            next_norm,
        )
        for name, next_norm in zip(names, norms[1:], strict=True)
    ]
    head = joined(0, "lm_head" if "lm_head.weight" in checkpoint else "model.embed_tokens")
    return Weights(whole("model.embed_tokens"), norms[0], layers, head)
