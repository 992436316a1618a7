"""VGGT's KV cache of earlier frames, and its retention rules."""
