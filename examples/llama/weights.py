"""One PE's share of a Llama: some of its heads, feed-forward columns and vocabulary."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import tilewire as ct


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


def words_of(world: ct.comm.World, vocabulary: int) -> slice:
    """This PE's. Symmetric arrays have one shape, so the last shares may overlap.

    That does not bias sampling, since a word gets the same noise on every PE.
    """
    count = ct.cdiv(vocabulary, world.n_pes)
    first = min(world.my_pe * count, vocabulary - count)
    return slice(first, first + count)


def share(world, config, checkpoint, dtype):
    """`checkpoint` maps the names that the transformers library uses to NumPy arrays."""
    if config.key_heads % world.n_pes:
        raise ValueError(f"{world.n_pes} PEs cannot split {config.key_heads} key-value heads")

    def weight(name: str) -> np.ndarray:
        if f"{name}.weight" not in checkpoint:
            raise ValueError(f"The checkpoint has no {name}.weight")
        return checkpoint[f"{name}.weight"]

    def whole(name):
        return world.array(weight(name).astype(dtype))

    def part(name, axis):
        matrix = weight(name)
        if matrix.shape[axis] % world.n_pes:
            raise ValueError(f"{name}: {matrix.shape[axis]} cannot be split over {world.n_pes} PEs")
        return np.split(matrix, world.n_pes, axis)[world.my_pe]

    def joined(axis, *names):
        """Split along their outputs (axis 0) or their inputs (1), and side by side."""
        return world.array(np.concatenate([part(name, axis) for name in names]).astype(dtype)).T

    names = [f"model.layers.{i}" for i in range(config.layers)]
    for x, heads in ("q", config.heads), ("k", config.key_heads):
        if (rows := len(weight(f"{names[0]}.self_attn.{x}_proj"))) != heads * config.head_width:
            raise ValueError(f"{x}_proj has {rows} rows, not {heads} heads of {config.head_width}")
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
    embeddings = whole("model.embed_tokens")
    head = weight("lm_head")[words_of(world, len(embeddings))]
    return Weights(embeddings, norms[0], layers, world.array(head.astype(dtype)).T)
