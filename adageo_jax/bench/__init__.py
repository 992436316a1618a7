"""Benchmarks against a PyTorch baseline on random weights, and cost estimates.

`baseline` and the `torch_` modules run in a process that never imports JAX. They share only
`timing` and `workload` with the rest of this package.
"""
