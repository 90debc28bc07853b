"""Registers the backend "tilewire" of torch.distributed.

Every `import torch` imports this, through an entry point. So it lies outside the package
`tilewire`, which is imported only when the first group is made.
"""

from __future__ import annotations

from typing import Any


def register() -> None:
    from torch import distributed

    if distributed.is_available():
        distributed.Backend.register_backend(
            "tilewire", _create, extended_api=True, devices=["cpu", "cuda"]
        )


def _create(options: Any, _backend_options: object) -> Any:
    from tilewire._distributed._creation import create_group

    return create_group(options)
