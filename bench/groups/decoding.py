"""Attention from one token of each sequence, beside torch's flash attention on a dense cache."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import mode, tensors, whole_gpu
from bench.case import Case, Contender, close_to, copy_of
from bench.mode import counted, sized
from bench.row import Row
from bench.tensors import noise
from tilewire import ops

HEADS, KEY_HEADS, WIDTH = 32, 8, 128
COPY_TARGET, BYTES_FOR_THE_COPY_TARGET = 0.85, 128e6


def in_pages(k: Tensor, v: Tensor, page: int) -> tuple[Tensor, Tensor, Tensor]:
    """A dense cache as shuffled pages, and their table."""
    batch, _, length, _ = k.shape
    entries = -(-length // page)
    table = torch.randperm(batch * entries, device=k.device)

    def pages(x: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(x, (0, 0, 0, entries * page - length))
        return padded.transpose(1, 2).reshape(-1, page, KEY_HEADS, WIDTH)[table.argsort()]

    return pages(k).contiguous(), pages(v).contiguous(), table.view(batch, entries).int()


def attended(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The heads that share keys count as queries of one head."""
    return tensors.attended(q.view(len(q), KEY_HEADS, -1, WIDTH), k, v, False).view(q.shape)


def measured(size: int, case: Case) -> Row:
    if size > BYTES_FOR_THE_COPY_TARGET:
        case.peers = *case.peers, copy_of(size // 2, COPY_TARGET)
    return whole_gpu.measure(case).with_rate("TB/s", size / 1e12)


def operands(batch: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    k, v = (noise(counted(batch), KEY_HEADS, sized(length), WIDTH) for _ in "kv")
    return noise(len(k), HEADS, WIDTH), k, v


def equal_lengths(batch: int, length: int, page: int | None) -> Row:
    q, k, v = operands(batch, length)

    def flash() -> Tensor:
        with sdpa_kernel(SDPBackend.MATH if mode.REHEARSAL else SDPBackend.FLASH_ATTENTION):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]

    if page is None:
        ours = partial(ops.attention, q[:, :, None], k, v, out=torch.empty_like(q)[:, :, None])
    else:
        lengths = torch.full((len(q),), k.shape[2], dtype=torch.int32, device=q.device)
        cache = *in_pages(k, v, page), lengths
        ours = partial(ops.paged_attention, q, *cache, out=torch.empty_like(q))
    case = Case(
        lambda: ours().view(q.shape),
        close_to(partial(attended, q, k, v)),
        Contender("torch's flash", flash, 1.0),
    )
    return measured(2 * k.nbytes, case)


def one_long_sequence(batch: int, length: int, page: int) -> Row:
    q, k, v = operands(batch, length)
    lengths = [k.shape[2], *[k.shape[2] // 32] * (len(q) - 1)]

    def expected() -> Tensor:
        seen = [(q[[i]], k[[i], :, :n], v[[i], :, :n]) for i, n in enumerate(lengths)]
        return torch.cat([attended(*each) for each in seen])

    cache = *in_pages(k, v, page), torch.tensor(lengths, dtype=torch.int32, device=q.device)
    ours = partial(ops.paged_attention, q, *cache, out=torch.empty_like(q))
    return measured(2 * sum(lengths) * k[0, :, 0].nbytes, Case(ours, close_to(expected)))


CACHES = {"dense": None, "pages of 16": 16, "pages of 64": 64}
SIZES = [(1, 1024), (1, 8192), (1, 65536), (8, 8192), (8, 65536), (64, 1024), (64, 8192)]
ROWS = {
    **{
        f"decoding, {batch} x {length} keys, {name}": partial(equal_lengths, batch, length, page)
        for batch, length in SIZES
        for name, page in CACHES.items()
    },
    "decoding, 32768 keys beside 15 x 1024, pages of 16": partial(one_long_sequence, 16, 32768, 16),
}
