"""Trains a small MoE transformer with data, expert, context and tensor parallelism."""
