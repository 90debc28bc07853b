"""A Llama's settings, from the config.json of transformers 4 or 5."""

from dataclasses import dataclass
from typing import Any

import numpy as np

SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
}


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    key_heads: int
    head_width: int
    rope_theta: float
    eps: float
    positions: float = np.inf  # the most tokens in a sequence
    rope_factor: float = 1.0  # divides the rotary frequencies
    # Llama 3.1 divides only those whose wavelength is past this band, and fades that in across it.
    rope_band: tuple[float, float] | None = None

    def rope_frequencies(self) -> np.ndarray:
        """In radians per position, for each pair of a head's elements."""
        plain = self.rope_theta ** -np.linspace(0, 1, self.head_width // 2, endpoint=False)
        if self.rope_band is None:
            return plain / self.rope_factor
        edges = 2 * np.pi / np.array(self.rope_band)
        return plain * np.interp(plain, edges, [1 / self.rope_factor, 1])


def parse(settings: dict[str, Any]) -> Config:
    """Raises `KeyError` for a missing setting, and `ValueError` for one that is not supported."""
    for key, supported in SUPPORTED.items():
        if (found := settings.get(key) or supported) != supported:
            raise ValueError(f"{key} is {found!r}, and only {supported!r} is supported")
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise ValueError(f"the rope type is {kind!r}, and not 'default', 'linear' or 'llama3'")
    theta = number(rope, "rope_theta", number(settings, "rope_theta", 10000))
    heads = number(settings, "num_attention_heads")
    positions = number(settings, "max_position_embeddings")
    factor, band = 1.0 if kind == "default" else number(rope, "factor"), None
    if kind == "llama3":
        trained = number(rope, "original_max_position_embeddings", positions)
        band = trained / number(rope, "low_freq_factor"), trained / number(rope, "high_freq_factor")
    if kind == "linear":  # Many such checkpoints give the positions as they were before scaling.
        positions *= factor
    return Config(
        layers=int(number(settings, "num_hidden_layers")),
        heads=int(heads),
        key_heads=int(number(settings, "num_key_value_heads", heads)),
        head_width=int(number(settings, "head_dim", number(settings, "hidden_size") // heads)),
        rope_theta=theta,
        eps=number(settings, "rms_norm_eps"),
        positions=int(positions),
        rope_factor=factor,
        rope_band=band,
    )


def number(settings: dict[str, Any], key: str, default: float | None = None) -> float:
    if default is not None and settings.get(key) is None:
        return default
    if not (isinstance(value := settings[key], int | float) and 0 < value < np.inf):
        raise ValueError(f"{key} is {value!r}, and not a positive number")
    return float(value)
