"""The model, and how a mesh splits it.

Outside attention every rank has tokens of its own: "dp" and "ep" split the batch, and "cp" and "tp"
the sequence. An axis of one rank splits nothing, so the same code serves every mesh.
"""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

import tilewire.torch as tt

AXES = "dp", "ep", "cp", "tp"
VOCABULARY, LENGTH, LAYERS = 64, 32, 2
WIDTH, HEAD_WIDTH = 64, 16
EXPERTS, CHOICES, EXPERT_WIDTH = 8, 2, 32
# Where a router's scores nearly tie, rounding chooses the expert, and the meshes' losses part.
# With this seed that does not happen in the first ten steps.
SEED = 5


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return tt.rms_norm(x, self.weight)


class Attention(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.team = mesh["cp"]
        # A head's query, key and value are adjacent, so that "tp" splits this by heads.
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (-1, 3, HEAD_WIDTH)).transpose(1, 2).unbind(3)
        heads = tt.ring_attention(q, k, v, causal=True, team=self.team)
        return self.out(heads.transpose(1, 2).flatten(2))


class Experts(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.team = mesh["ep"]
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.gate_up = self._split(torch.randn(EXPERTS, WIDTH, 2 * EXPERT_WIDTH) / WIDTH**0.5)
        self.down = self._split(torch.randn(EXPERTS, EXPERT_WIDTH, WIDTH) / EXPERT_WIDTH**0.5)

    def _split(self, whole: Tensor) -> nn.Parameter:
        return nn.Parameter(distribute_tensor(whole, self.team, [Shard(0)]))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, ids = self.router(tokens).softmax(1).topk(CHOICES)
        mine = self.gate_up.to_local(), self.down.to_local()
        return tt.moe(tokens, ids, weights, *mine, len(tokens), team=self.team).view_as(x)


class Block(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.norms = nn.ModuleList([Norm(), Norm()])
        self.attention, self.experts = Attention(mesh), Experts(mesh)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norms[0](x))
        return x + self.experts(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block(mesh) for _ in range(LAYERS)))
        self.norm, self.head = Norm(), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(positions))))


def build(mesh: DeviceMesh) -> Transformer:
    """Every mesh gives the same weights."""
    torch.manual_seed(SEED)
    model = Transformer(mesh).to(mesh.device_type)
    for block in model.blocks:
        plan = {
            "qkv": tt.ColwiseParallel(input_layouts=Shard(1)),
            "out": tt.RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block.attention, mesh["tp"], plan)
        fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def my_part(batch: Tensor, mesh: DeviceMesh) -> Tensor:
    """Of a tensor whose axes are the sequences and their positions."""
    for name, axis in zip(AXES, (0, 0, 1, 1), strict=True):
        batch = batch.chunk(mesh[name].size(), axis)[mesh[name].get_local_rank()]
    return batch
