"""Reads a model's files, in the format of the Hugging Face hub."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  # It teaches NumPy the bfloat16 of most checkpoints.
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from examples.llama.config import Config, parse

FILES = ["config.json", "generation_config.json", "tokenizer.json", "model*.safetensors*"]


class Checkpoint(NamedTuple):
    config: Config
    arrays: dict[str, np.ndarray]
    tokenizer: Tokenizer
    stop_tokens: list[int]


def load(name: str) -> Checkpoint:
    """Of a folder, or a model on the hub."""
    folder = Path(name) if Path(name).is_dir() else download(name)
    config, settings = read(folder / "config.json", lambda path: (parse(s := json_in(path)), s))
    tokenizer = read(folder / "tokenizer.json", lambda p: Tokenizer.from_buffer(p.read_bytes()))
    # A fine-tuned model's tokenizer often keeps these from its training.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    arrays = {}
    for shard in shards(folder):
        arrays |= read(folder / shard, load_file)
    if settings.get("tie_word_embeddings") and "model.embed_tokens.weight" in arrays:
        arrays.setdefault("lm_head.weight", arrays["model.embed_tokens.weight"])
    if (generation := folder / "generation_config.json").exists():
        settings |= read(generation, json_in)  # Only this may name a chat model's end of turn.
    stop = settings.get("eos_token_id")
    stop_tokens = [] if stop is None else [int(token) for token in np.ravel(stop)]
    return Checkpoint(config, arrays, tokenizer, stop_tokens)


def download(name: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=FILES))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is not a folder, and the hub did not give it: {error}") from error


def shards(folder: Path) -> set[str]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return {"model.safetensors"}
    return read(index, lambda path: set(json_in(path)["weight_map"].values()))


def json_in(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read(path: Path, reader: Callable[[Path], Any]) -> Any:
    """Puts the file's name into the reader's errors."""
    try:
        return reader(path)
    except KeyError as error:
        raise ValueError(f"{path} has no {error}") from error
    except (ValueError, SafetensorError) as error:
        raise ValueError(f"{path}: {error}") from error
