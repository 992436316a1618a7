"""Estimates a config's device memory and FLOPs by ahead-of-time compilation."""
