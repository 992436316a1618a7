"""Qwen3.5: a vision tower and a hybrid decoder."""
