"""What four ranks check of examples/moe_transformer, against plain torch in one process."""

import contextlib
import io
import itertools
import shutil
import tempfile

import torch
import torch.distributed as dist
from torch.nn import functional as F

from examples.moe_transformer import __main__ as command
from examples.moe_transformer import model, training

STEPS = 10


def logits_of(weights, tokens):
    norm = lambda x, name: F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)
    linear = lambda x, name: x @ weights[f"{name}.weight"].T
    x = weights["tokens.weight"][tokens] + weights["positions.weight"]
    for block in (f"blocks.{i}" for i in range(model.LAYERS)):
        qkv = linear(norm(x, f"{block}.norms.0"), f"{block}.attention.qkv")
        heads = qkv.unflatten(2, (-1, 3, model.HEAD_WIDTH)).permute(3, 0, 2, 1, 4)
        y = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + linear(y.transpose(1, 2).flatten(2), f"{block}.attention.out")

        y = norm(x, f"{block}.norms.1")
        shares = linear(y, f"{block}.experts.router").softmax(2)
        shares = torch.zeros_like(shares).scatter(2, *shares.topk(model.CHOICES)[::-1])
        gate, up = (y[:, None] @ weights[f"{block}.experts.gate_up"]).chunk(2, 3)
        results = F.silu(gate) * up @ weights[f"{block}.experts.down"]
        x = x + torch.einsum("bse,besh->bsh", shares, results)
    return linear(norm(x, "norm"), "head")


def losses_of_one_process(device):
    split = training.Trainer(device, dp=4).model.state_dict()
    weights = {name: x.full_tensor().cpu().requires_grad_() for name, x in split.items()}
    optimizer = torch.optim.AdamW(weights.values(), training.LEARNING_RATE)
    for batch in map(training.batch_of, range(STEPS)):
        loss = F.cross_entropy(logits_of(weights, batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def run(device, axes, steps, *words):
    """The losses that the command prints."""
    words = [f"--device={device}", f"--steps={steps}", *(f"--{x}=2" for x in axes), *words]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command.train(command.parse_options(words))
    return [float(line.split()[-1]) for line in printed.getvalue().splitlines()]


def check_every_pair_of_axes_and_resuming_on_the_other_two(device):
    expected = list(losses_of_one_process(device))
    assert expected[-1] < 0.9 * expected[0]
    dist.broadcast_object_list(folders := [tempfile.mkdtemp() if dist.get_rank() == 0 else None])
    for first in itertools.islice(itertools.combinations(model.AXES, 2), 3):
        second, folder = set(model.AXES) - set(first), f"{folders[0]}/{first[1]}"
        if first[1] == "cp":  # So that FSDP also loads.
            first, second = second, first
        losses = run(device, first, STEPS // 2, f"--save={folder}")
        losses += run(device, second, STEPS // 2, f"--resume={folder}")
        if dist.get_rank() == 0:
            torch.testing.assert_close(
                losses, expected, rtol=0, atol=5e-5, msg=lambda m: f"{first}: {m}"
            )
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folders[0])
