"""Trains a small MoE transformer on the backend "tilewire". Every mesh gives the same losses.

torchrun --standalone --nproc-per-node 4 -m examples.moe_transformer --dp 2 --tp 2 --save run
torchrun --standalone --nproc-per-node 4 -m examples.moe_transformer --ep 2 --cp 2 --resume run
"""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from examples.moe_transformer.model import AXES
from examples.moe_transformer.training import Trainer

KINDS = (
    "data parallelism, by FSDP2",
    "expert parallelism",
    "context parallelism",
    "tensor parallelism",
)


def parse_options(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for name, kind in zip(AXES, KINDS, strict=True):
        add(f"--{name}", type=int, choices=(1, 2, 4), default=1, help=f"the ranks of {kind}")
    add("--steps", type=int, default=10)
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda takes a GPU for each rank")
    add("--save", type=Path, metavar="FOLDER", help="write a checkpoint at the end")
    add("--resume", type=Path, metavar="FOLDER", help="start from a checkpoint, of any mesh")
    options = parser.parse_args(words)
    options.sizes = {name: getattr(options, name) for name in AXES}
    if (ranks := math.prod(options.sizes.values())) != int(os.getenv("WORLD_SIZE", "0")):
        parser.error(f"this mesh needs torchrun with {ranks} processes")
    if options.dp * options.ep > 8:
        parser.error("--dp and --ep split a batch of only 8 sequences")
    return options


def train(options: argparse.Namespace) -> None:
    trainer = Trainer(options.device, **options.sizes)
    if options.resume:
        trainer.resume(options.resume)
    for _ in range(options.steps):
        loss = trainer.step()
        if dist.get_rank() == 0:
            print(f"step {trainer.steps}: loss {loss:.5f}")
    if options.save:
        trainer.save(options.save)


if __name__ == "__main__":
    given = parse_options(None)
    if given.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("tilewire")
    train(given)
    dist.destroy_process_group()
