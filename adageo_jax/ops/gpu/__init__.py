"""Kernels for NVIDIA GPUs. Only `ops` imports them."""
