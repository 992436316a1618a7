"""Pallas kernels for TPU. Only `ops` imports them."""
