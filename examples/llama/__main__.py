"""Continues a text with a Llama-style model that is split over several PEs.

It needs `pip install huggingface_hub safetensors tokenizers`.
"""

import argparse

import ml_dtypes
import numpy as np

import tilewire as ct
from examples.llama import checkpoint
from examples.llama.model import Llama

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}


def continuation(text, model=DEFAULT_MODEL, tokens=32, pes=3, device=None, dtype="float32"):
    config, weights, tokenizer, stop_tokens = checkpoint.load(model)
    prompt = tokenizer.encode(text).ids

    def main(world):
        llama = Llama(world, config, weights, DTYPES[dtype], len(prompt) + tokens)
        return llama.generate(prompt, tokens, stop_tokens)

    return tokenizer.decode(ct.comm.run(main, pes, device)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m examples.llama", description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--pes", type=int, default=3, help="must divide the heads of keys")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    options = parser.parse_args()
    print(options.text + continuation(**vars(options)))
