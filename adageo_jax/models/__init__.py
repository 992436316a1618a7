"""Flax NNX modules. They hold weights and no episode state."""
