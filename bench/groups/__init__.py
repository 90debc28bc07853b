"""Each group is a module here, whose `ROWS` maps names to functions that give a `Row`."""

from typing import Literal, NamedTuple


class Group(NamedTuple):
    place: Literal["gpu", "cpu", "mpi", "mps", "gpus"]
    subject: str
    # It runs once on each of these numbers of processes. None leaves that to the place.
    processes: tuple[int | None, ...] = (None,)


GROUPS = {
    "gemm": Group("gpu", "ops.matmul in each dtype, at odd sizes and in decoding"),
    "grouped": Group("gpu", "ops.grouped_matmul"),
    "attention": Group("gpu", "ops.attention"),
    "decoding": Group(
        "gpu", "ops.attention and ops.paged_attention, for one token of each sequence"
    ),
    "backward": Group("gpu", "the backward passes of attention, the norms and softmax"),
    "bandwidth": Group("gpu", "norms, softmax and a vector add"),
    "variants": Group("gpu", "kernels as a user would write them"),
    "forms": Group("gpu", "tiles, operands and loops of unusual forms"),
    "samples": Group("gpu", "cuTile's own samples, beside NVIDIA's cuTile"),
    "compiler": Group("gpu", "the host's time for a launch, a compile and a cache hit"),
    "primitives": Group("gpu", "signals, barriers, puts and tile all-reduces"),
    "example": Group("gpu", "the all-gather + GEMM example, and the cost of its timeline"),
    "cpp": Group("gpu", "the kernels of examples/cpp, beside the same in Python"),
    "fused": Group("gpu", "GEMMs fused with a collective"),
    "channels": Group("gpu", "the examples that use channels"),
    "link": Group("gpu", "the fused operations under an emulated NVLink"),
    "all_reduce": Group("gpu", "ops.all_reduce and ops.all_reduce_rms_norm"),
    "moe": Group("gpu", "ops.moe_dispatch and ops.moe_combine"),
    "moe_layer": Group("gpu", "ops.moe"),
    "ring": Group("gpu", "ops.ring_attention"),
    "training": Group("gpu", "ring_attention and moe, forward and backward"),
    "llama": Group("gpu", "a decoding step of examples/llama, on one PE and on four"),
    "nvshmem": Group("mps", "signals, barriers and tile all-reduces, beside NVSHMEM", (2, 4)),
    "symmetric": Group("mps", "all-reduces and fused GEMMs, beside torch's symmetric memory", (4,)),
    "pytorch": Group("mps", "a Llama block, forward and backward, and dist.all_reduce", (4,)),
    "llama_symmetric": Group("mps", "that step, beside torch's symmetric all-reduce", (4,)),
    "nccl": Group("gpus", "all-reduces and fused GEMMs on all GPUs, beside NCCL"),
    "cpu": Group("cpu", "kernels on the CPU, beside NumPy"),
    "checker": Group("cpu", "kernels under the race checker, beside the same without it"),
    "heap": Group("cpu", "a symmetric allocation beside many others"),
    "mpi": Group("mpi", "two CPU processes, beside MPI and memcpy", (2,)),
}
WIDEST_NAME = max(map(len, GROUPS))
