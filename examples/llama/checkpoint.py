"""Reads a model in the format of the Hugging Face hub."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  # It teaches NumPy the bfloat16 of most checkpoints.
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from examples.llama.weights import Config

FILES = ["config.json", "tokenizer.json", "model*.safetensors"]


def load(name):
    """Of a folder or a model on the hub: its `Config`, weights, tokenizer and tokens that stop."""
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))
    settings = json.loads((folder / "config.json").read_text())
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if (
        settings["model_type"] != "llama"
        or rope.get("rope_type", rope.get("type", "default")) != "default"
        or settings.get("hidden_act", "silu") != "silu"
        or settings.get("attention_bias")
        or settings.get("mlp_bias")
    ):
        raise ValueError(f"{name} is not a Llama with SiLU, no biases and unscaled positions")
    config = Config(
        settings["num_hidden_layers"],
        settings["num_attention_heads"],
        settings.get("num_key_value_heads") or settings["num_attention_heads"],
        settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"],
        float(rope.get("rope_theta", settings.get("rope_theta", 10000))),
        settings["rms_norm_eps"],
    )
    weights = {}
    for path in folder.glob("model*.safetensors"):
        weights |= load_file(path)
    stop = settings.get("eos_token_id")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return config, weights, tokenizer, stop if isinstance(stop, list) else [stop]
