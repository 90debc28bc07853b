"""A real model under transformers' tensor parallelism, on the backend of torch.distributed."""

import pytest
from folders import JOBS
from launchers import torchrun

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate", reason="transformers needs accelerate to split a model")

DEFAULT_MODEL = pytest.importorskip("examples.llama.__main__").DEFAULT_MODEL
RANKS = 3  # as many as the model has heads of keys


def test_a_split_model_writes_the_text_of_the_whole_one(monkeypatch):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            DEFAULT_MODEL, dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"cannot download {DEFAULT_MODEL}: {error}")
    text, count = "The three primary colors of light are", 12
    prompt = tokenizer(text, return_tensors="pt")
    (tokens,) = model.generate(**prompt, max_new_tokens=count, do_sample=False)
    assert len(set(tokens[-count:].tolist())) > 6, "repetition would prove little"

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # transformers would want a GPU for each rank.
    job = JOBS / "torch_transformers.py"
    ending = torchrun([job, DEFAULT_MODEL, count, text], processes=RANKS)
    assert ending.status == 0, ending.output
    for rank in range(RANKS):
        assert f"rank {rank} writes {tokenizer.decode(tokens)!r}" in ending.output
