"""examples/llama reads what the transformers library saves, and says why when it cannot."""

import itertools
import json
import shutil
import types
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import tilewire as ct

torch = pytest.importorskip("torch", reason="needs PyTorch")
transformers = pytest.importorskip("transformers", reason="needs the transformers library")

import tokenizers  # noqa: E402

from examples.llama import checkpoint  # noqa: E402
from examples.llama.__main__ import command, continuations  # noqa: E402
from examples.llama.model import Decoder  # noqa: E402
from examples.llama.weights import share, words_of  # noqa: E402

WORDS = 51
PROMPT = np.random.default_rng(0).integers(WORDS, size=40).tolist()
TEXT = " ".join(f"w{token}" for token in PROMPT)
LINEAR = {"rope_type": "linear", "factor": 4.0}
# Of a head's eight wavelengths, two are below the band of 16 to 64, two in it, and four past it.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def save(folder: Path, rope: dict[str, Any], tied: bool = False, dtype: str = "float32") -> None:
    """A random Llama in several shards, whose heads are wider than `hidden_size` implies."""
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=128,
        rope_parameters={"rope_theta": 200.0, **rope},
        tie_word_embeddings=tied,
        initializer_range=0.3,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="20KB")
    # As in Llama 2, a word holds the space before it, which is dropped at the start of a text.
    words = tokenizers.models.WordLevel({f"▁w{i}": i for i in range(WORDS)}, "▁w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))


def edit(path: Path, **changes: Any) -> None:
    """`...` removes a key."""
    settings = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not ...}))


def theirs(folder: Path) -> Any:
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def check_logits(folder: Path, reference: Any) -> None:
    config, arrays, *_ = checkpoint.load(str(folder))
    expected = reference(torch.tensor([PROMPT])).logits[0, -1].detach().numpy()

    def main(world: ct.comm.World) -> None:
        weights = share(world, config, arrays, np.float32)
        logits = Decoder(world, config, weights, np.float32, [len(PROMPT)], 1).read([PROMPT])
        np.testing.assert_allclose(logits.numpy()[0], expected[words_of(world, WORDS)], atol=1e-3)

    ct.comm.run(main, 2, "cpu")


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Path:
    save(folder := tmp_path_factory.mktemp("llama"), LLAMA3)
    return folder


@pytest.fixture
def folder(saved: Path, tmp_path: Path) -> Path:
    return shutil.copytree(saved, tmp_path / "llama")


@pytest.mark.parametrize(
    ("rope", "tied", "dtype", "in_version_4"),
    [
        ({}, False, "float32", None),
        (LINEAR, False, "float16", {"type": "linear", "factor": 4.0}),
        (LLAMA3, True, "bfloat16", LLAMA3),
    ],
    ids=["default", "linear", "llama3"],
)
def test_logits_match_in_both_formats(
    rope: dict[str, Any], tied: bool, dtype: str, in_version_4: Any, tmp_path: Path
) -> None:
    save(tmp_path, rope, tied, dtype)
    reference, config = theirs(tmp_path), tmp_path / "config.json"
    check_logits(tmp_path, reference)
    edit(config, rope_parameters=..., rope_theta=200.0, rope_scaling=in_version_4)
    check_logits(tmp_path, reference)
    if rope:
        edit(config, rope_scaling=None)
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            check_logits(tmp_path, reference)


def test_only_the_shards_of_the_index_are_read(folder: Path) -> None:
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    (folder / "model-00001-of-00099.safetensors").write_text("left by an earlier save")
    check_logits(folder, theirs(folder))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_the_text_ends_at_any_stop_token(
    file: str, folder: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    prompt = torch.tensor([PROMPT])
    tokens = theirs(folder).generate(prompt, max_new_tokens=8)[0, len(PROMPT) :].tolist()
    assert len(set(tokens[:5])) == 5, "a repeated token would stop it sooner"
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    edit(folder / file, eos_token_id=[min(set(range(WORDS)) - set(tokens)), tokens[4]])
    command([TEXT, "--model", str(folder), "--device", "cpu"])
    assert capsys.readouterr().out == " ".join(f"w{x}" for x in PROMPT + tokens[:5]) + "\n"


def test_the_text_streams_beside_its_rate(saved, capsys, monkeypatch):
    clock = types.SimpleNamespace(perf_counter=itertools.count(0, 0.25).__next__)
    monkeypatch.setattr("examples.llama.__main__.time", clock)
    command(["w1", "w2 w3", "--model", str(saved), "--device", "cpu", "--pes=1", "--tokens=5"])
    printed = capsys.readouterr()
    words = printed.out.splitlines()[0].split()[1:]
    assert [line.split() for line in printed.err.split("\r")[1:]] == [
        ["8.0", "tokens/s"] * (count > 3) + words[:count] for count in range(1, 6)
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "yarn"}}, "config.json: the rope type is 'yarn'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "the rope type is 'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "config.json has no 'factor'"),
        ({"model_type": "qwen2"}, "model_type is 'qwen2'"),
        ({"mlp_bias": True}, "mlp_bias is True"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config is .*awq"),
        ({"head_dim": "16"}, "head_dim is '16', and not a positive number"),
        ({"head_dim": ...}, "q_proj has 64 rows, not 4 heads of 8"),
        ({"num_hidden_layers": 3}, "has no model.layers.2.input_layernorm.weight"),
    ],
)
def test_a_refused_setting_is_named(changes: dict[str, Any], message: str, folder: Path) -> None:
    edit(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        continuations([TEXT], str(folder), device="cpu")


def test_embeddings_do_not_replace_a_missing_head_unless_tied(tmp_path: Path) -> None:
    save(tmp_path, {}, tied=True)
    edit(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(ValueError, match="has no lm_head.weight"):
        continuations([TEXT], str(tmp_path), device="cpu")


@pytest.mark.parametrize("pattern", ["config.json", "tokenizer.json", "*index*", "model-00002*"])
def test_a_file_that_is_cut_short_is_named(pattern: str, folder: Path) -> None:
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=path.name):
        checkpoint.load(str(folder))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "each must have a token"),
        (["w1\udcff"], "invalid utf8 value"),
        (["w1", "--tokens", "0"], "--tokens must be at least 1"),
        (["w1", "--temperature", "-1"], "--temperature must be at least 0"),
        (["w1", "--temperature", "nan"], "--temperature must be at least 0"),
        (["w1", "--pes", "3"], "3 PEs cannot split 2 key-value heads"),
        (["w1", "--model", "/no/such/folder"], "/no/such/folder is not a folder"),
        ([TEXT, "--tokens", "89"], "40 tokens and 89 more exceed the model's 128 positions"),
    ],
)
def test_a_bad_command_line_gives_its_cause(
    arguments: list[str], message: str, saved: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    with pytest.raises(SystemExit) as stopped:
        command(["--model", str(saved), "--device", "cpu", *arguments])
    assert message in f"{stopped.value.code}{capsys.readouterr().err}"
