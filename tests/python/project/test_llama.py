"""The tensor-parallel model of examples/llama."""

import os

import numpy as np
import pytest
from ops_checks import BF16, noise

import tilewire as ct
from examples.llama.model import Config, Llama


def random_weights(config, width, inner, heads, kv_heads, vocabulary, dtype):
    q, kv = heads * config.head_width, kv_heads * config.head_width
    in_a_layer = {
        "self_attn.q_proj": (q, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, q),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {
        f"model.layers.{i}.{k}": v for i in range(config.layers) for k, v in in_a_layer.items()
    }
    shapes |= {"model.norm": (width,)}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary, width))
    return {
        f"{name}.weight": (noise(seed, *shape) * np.prod(shape[1:]) ** -0.5).astype(dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def plain_logits(xp, config, weights, tokens):
    """The whole model in float32, for every position. `xp` is NumPy or torch."""
    count, width = len(tokens), config.head_width
    array = lambda values: xp.asarray(np.asarray(values, np.float32))
    weight = lambda name: array(weights[f"{name}.weight"])
    norm = lambda x, name: x / xp.sqrt((x * x).mean(-1, keepdims=True) + config.eps) * weight(name)
    angles = np.outer(np.arange(count), config.rope_theta ** (-np.arange(0, width, 2) / width))
    cos, sin = array(np.cos(angles)), array(np.sin(angles))

    def rotated(x):
        low, high = x[..., : width // 2], x[..., width // 2 :]
        return xp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    x = weight("model.embed_tokens")[tokens]
    for name in (f"model.layers.{i}" for i in range(config.layers)):
        y = norm(x, f"{name}.input_layernorm")
        q, k, v = (
            (y @ weight(f"{name}.self_attn.{each}_proj").T).reshape(count, -1, width).swapaxes(0, 1)
            for each in "qkv"
        )
        groups = [head * len(k) // len(q) for head in range(len(q))]
        scores = xp.tril(xp.exp(rotated(q) @ rotated(k)[groups].swapaxes(1, 2) * width**-0.5))
        y = (scores / scores.sum(-1, keepdims=True) @ v[groups]).swapaxes(0, 1).reshape(count, -1)
        x = x + y @ weight(f"{name}.self_attn.o_proj").T
        y = norm(x, f"{name}.post_attention_layernorm")
        gate, up = (y @ weight(f"{name}.mlp.{each}_proj").T for each in ("gate", "up"))
        x = x + (gate / (1 + xp.exp(-gate)) * up) @ weight(f"{name}.mlp.down_proj").T
    return np.asarray(norm(x, "model.norm") @ weight("lm_head").T)


def check_logits(xp, device, pes, config, sizes, dtype, length, tolerance):
    """Reads a prompt at once, and then two more tokens from the cache."""
    weights = random_weights(config, *sizes, dtype)
    tokens = np.random.default_rng(0).integers(0, sizes[-1], length + 2).tolist()

    def main(world):
        llama = Llama(world, config, weights, dtype, len(tokens))
        return [llama.logits(part) for part in (tokens[:-2], tokens[-2:-1], tokens[-1:])]

    expected = plain_logits(xp, config, weights, tokens)[-3:]
    for logits in ct.comm.run(main, pes, device.comm, timeout=200):
        np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance * expected.std())


def test_a_small_model_matches_numpy(device):
    dtype, tolerance = (np.float16, 0.02) if device.is_gpu else (np.float32, 1e-4)
    check_logits(np, device, 2, Config(2, 16, 100.0, 1e-5), (48, 80, 4, 2, 96), dtype, 9, tolerance)


def test_a_layer_of_llama_8b_matches_torch(device):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if device.name != "cuda" and not os.getenv("TILEWIRE_LARGE_TESTS"):
        pytest.skip("slow without a GPU: set TILEWIRE_LARGE_TESTS=1")
    config, sizes = Config(1, 128, 500000.0, 1e-5), (4096, 14336, 32, 8, 1024)
    check_logits(torch, device, 4, config, sizes, BF16, 300, 0.15)


def test_a_real_model_writes_the_text_that_torch_does():
    transformers = pytest.importorskip("transformers", reason="needs the transformers library")
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    from examples.llama.__main__ import DEFAULT_MODEL, continuation

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            DEFAULT_MODEL, dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"cannot download {DEFAULT_MODEL}: {error}")
    text, count = "The three primary colors of light are", 16
    prompt = tokenizer(text, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=count, do_sample=False)[0, -count:]
    expected = tokenizer.decode(tokens)
    assert len(set(expected.split())) > 8, "a text that repeats itself would prove little"
    assert continuation(text, tokens=count, pes=3, device="cpu") == expected
