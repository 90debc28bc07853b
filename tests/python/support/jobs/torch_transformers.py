"""Continues a text with a model that transformers has split over the ranks: MODEL COUNT TEXT"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import _tilewire_backend

name, count, text = sys.argv[1:]
_tilewire_backend.register()
dist.init_process_group("tilewire")
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(
    name, dtype=torch.float32, distributed_config=DistributedConfig(tp_plan="auto")
)

matrices = [x for x in model.model.layers.parameters() if x.dim() == 2]
assert len(matrices) == 7 * model.config.num_hidden_layers
for matrix in matrices:
    assert isinstance(matrix, DTensor)
    assert matrix.to_local().numel() * dist.get_world_size() == matrix.numel()
    assert matrix.device_mesh.get_group().name() == "tilewire"

prompt = tokenizer(text, return_tensors="pt").to(model.device)
tokens = model.generate(**prompt, max_new_tokens=int(count), do_sample=False)
print(f"rank {dist.get_rank()} writes {tokenizer.decode(tokens[0])!r}\n", end="")
dist.destroy_process_group()
