"""The tensor-parallel model of examples/llama."""

import os

import numpy as np
import pytest
import raw_cuda
from ops_checks import BF16, noise, softmax

import tilewire as ct
from examples.llama.config import Config
from examples.llama.kernels import take_rows
from examples.llama.model import Decoder, generate
from examples.llama.weights import share, words_of


def random_weights(config, width, inner, vocabulary, dtype):
    q, kv = config.heads * config.head_width, config.key_heads * config.head_width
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


def check_decoding(xp, device, pes, config, sizes, dtype, lengths, tolerance):
    """The logits after the prompts and one more step; then the tokens of a run through a graph."""
    weights, count = random_weights(config, *sizes, dtype), 4
    prompts = [np.random.default_rng(n).integers(0, sizes[-1], n).tolist() for n in lengths]

    def main(world):
        model = world, config, share(world, config, weights, dtype), dtype
        decoder = Decoder(*model, lengths, count)
        logits = decoder.read(prompts).numpy(), decoder.step().numpy()
        return words_of(world, sizes[-1]), np.array(logits), list(generate(*model, prompts, count))

    words, logits, tokens = zip(
        *ct.comm.run(main, pes, device.comm, timeout=200, check=xp is np and not device.is_gpu)
    )
    assert all(each == tokens[0] for each in tokens)
    for row, (prompt, written) in enumerate(zip(prompts, np.transpose(tokens[0]).tolist())):
        expected = plain_logits(xp, config, weights, prompt + written[:-1])[-count:]
        error = tolerance * expected.std()
        for mine, found in zip(words, logits):
            np.testing.assert_allclose(found[:, row], expected[:2, mine], 0, error)
        assert (expected[range(count), written] >= expected.max(1) - 2 * error).all()


def test_a_small_model_matches_numpy(device):
    dtype, tolerance = (np.float16, 0.02) if device.is_gpu else (np.float32, 1e-4)
    config = Config(2, 4, 2, 64, 100.0, 1e-5)
    check_decoding(np, device, 2, config, (128, 256, 97), dtype, [14, 1, 3], tolerance)


def test_a_layer_of_llama_8b_matches_torch(device):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if device.name != "cuda" and not os.getenv("TILEWIRE_LARGE_TESTS"):
        pytest.skip("slow without a GPU: set TILEWIRE_LARGE_TESTS=1")
    config = Config(1, 32, 8, 128, 500000.0, 1e-5)
    check_decoding(torch, device, 4, config, (4096, 14336, 1024), BF16, [300, 7], 0.15)


def test_samples_follow_the_softmax_and_the_seed(device):
    config, batch, temperature = Config(1, 2, 2, 16, 100.0, 1e-5), 2000, 0.3
    weights = random_weights(config, 16, 16, 5, np.float32)  # Both PEs hold the middle word.

    def main(world):
        model = world, config, share(world, config, weights, np.float32), np.float32, [[1]] * batch
        return [next(generate(*model, 1, temperature=temperature, seed=s)) for s in (1, 1, 2)]

    first, again, other = ct.comm.run(main, 2, device.comm, timeout=200)[0]
    assert first == again != other
    expected = softmax(plain_logits(np, config, weights, [1])[0] / temperature)
    assert expected.max() < 0.9, "a certain word would prove little"
    np.testing.assert_allclose(np.bincount(first, minlength=5) / batch, expected, atol=0.035)


def test_a_tiny_temperature_takes_the_likeliest_word(device) -> None:
    config = Config(1, 2, 2, 16, 100.0, 1e-5)
    weights = random_weights(config, 16, 16, 64, np.float32)

    def main(world: ct.comm.World) -> list[int]:
        model = world, config, share(world, config, weights, np.float32), np.float32, [[1]]
        return next(generate(*model, 1, temperature=1e-40))

    assert ct.comm.run(main, 2, device.comm)[0] == [plain_logits(np, config, weights, [1]).argmax()]


def test_a_real_model_writes_the_text_that_torch_does():
    transformers = pytest.importorskip("transformers", reason="needs the transformers library")
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    from examples.llama.__main__ import DEFAULT_MODEL, continuations

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            DEFAULT_MODEL, dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"cannot download {DEFAULT_MODEL}: {error}")
    texts = [
        "The three primary colors of light are",
        "Once upon a",
        "Water boils at a lower temperature on a high mountain than it does at the sea, because",
    ]
    count, prompts = 12, tokenizer(texts, return_tensors="pt", padding=True)
    tokens = model.generate(**prompts, max_new_tokens=count, do_sample=False)[:, -count:]
    expected = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert all(len(set(text.split())) > 6 for text in expected), "repetition would prove little"
    assert continuations(texts, tokens=count, device="cpu") == expected


def test_a_step_opens_with_a_kernel_that_waits_before_it_lets_others_start():
    """They read the positions and the lengths early."""
    raw_cuda.require_nvrtc()
    table = np.zeros((4, 8), BF16)
    source = ct.inspect(take_rows, (table, np.zeros(4, np.int32), table.copy())).source
    assert source.index("await_previous_grid") < source.index("launch_next_grid")
