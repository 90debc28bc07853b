"""Continues some texts with a Llama-style model that is split over several PEs.

It needs `pip install huggingface_hub safetensors 'tokenizers<1'`.
"""

import argparse
import shutil
import sys
import time

import ml_dtypes
import numpy as np

import tilewire as ct
from examples.llama import checkpoint, weights
from examples.llama.model import generate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
UNTIMED_STEPS = 3  # They read the prompts, compile, and capture the graph.


def continuations(
    texts, model=DEFAULT_MODEL, tokens=32, pes=None, device=None, dtype=None, show=None, **sampling
):
    """At every step `show` gets the first text, and the tokens a second once they are known."""
    config, arrays, tokenizer, stop_tokens = checkpoint.load(model)
    prompts = [tokenizer.encode(text).ids for text in texts]
    pes = pes or next((n for n in range(2, config.key_heads + 1) if config.key_heads % n == 0), 1)

    def main(world):
        kind = DTYPES[dtype or ("float32" if world.device == "cpu" else "bfloat16")]
        mine = weights.share(world, config, arrays, kind)
        written, open_rows, marks = [[] for _ in texts], set(range(len(texts))), []
        for step in generate(world, config, mine, kind, prompts, tokens, **sampling):
            for row in open_rows:
                written[row].append(step[row])
            open_rows = {row for row in open_rows if step[row] not in stop_tokens}
            marks.append((time.perf_counter(), sum(map(len, written))))
            if show and world.my_pe == 0:
                show(tokenizer.decode(written[0]), rate_of(marks[UNTIMED_STEPS - 1 :]))
            if not open_rows:
                break
        return written

    # Decoded apart from its prompt, a text loses its first space to a tokenizer like Llama 2's.
    pairs = zip(prompts, ct.comm.run(main, pes, device)[0], strict=True)
    return [tokenizer.decode(old + new)[len(tokenizer.decode(old)) :] for old, new in pairs]


def rate_of(marks):
    """Of (time, tokens so far)."""
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0]) if len(marks) > 1 else None


def show_progress(text, rate):
    """One line, with the end of the text."""
    speed = f"{rate:7.1f} tokens/s  " if rate else ""
    room = max(shutil.get_terminal_size().columns - len(speed) - 1, 1)
    print(f"\r{speed}{' '.join(text.split())[-room:]:{room}}", end="", file=sys.stderr)


def utf8(word: str) -> str:
    """Python lets other bytes of a command line through, and the tokenizer does not."""
    return word.encode().decode()


def command(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.llama", description=__doc__)
    parser.add_argument("texts", nargs="+", metavar="text", type=utf8)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--tokens", type=int, default=32, help="the most for each text")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pes", type=int, help="must divide the key-value heads")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU")
    options = parser.parse_args(arguments)
    for name, least in ("tokens", 1), ("temperature", 0), ("seed", 0), ("pes", 1):
        if (value := getattr(options, name)) is not None and not least <= value < 1 << 31:
            parser.error(f"--{name} must be at least {least} and below 2^31, not {value}")
    try:
        results = continuations(**vars(options), show=show_progress)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(file=sys.stderr)
    for text, result in zip(options.texts, results, strict=True):
        print(text + result)


if __name__ == "__main__":
    command()
