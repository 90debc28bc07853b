"""The options that make each program in examples/ quick."""

# The GPU emulator runs a thread at a time. These still end in a partial tile.
SMALL = {
    "remote_add": ["--length=5003"],
    "all_gather_matmul": ["--rows", "130", "3", "-n=264", "-k=136"],
    "all_gather_swiglu": ["--rows", "130", "3", "-n=72", "-k=136"],
    "matmul_reduce_scatter": ["--rows", "130", "3", "-n=264", "-k=72"],
    "ring_attention": ["--heads=1", "--tiles", "2", "1"],
    "all_reduce_rms_norm": ["--rows=5"],
    "ring_all_reduce": ["--width=1100"],
    "halo_exchange": ["--strips=3", "--steps=5"],
}
