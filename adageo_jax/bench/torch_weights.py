"""Random tensors for the baseline."""

import functools

import torch

from adageo_jax.bench.workload import WEIGHT_STD, fill_from_pool


def create_random_tensor(
    device: torch.device, *shape: int, std: float = WEIGHT_STD
) -> torch.Tensor:
    return fill_random(torch.empty(shape, dtype=torch.bfloat16, device=device), std)


def fill_random(tensor: torch.Tensor, std: float = WEIGHT_STD) -> torch.Tensor:
    if not tensor.is_meta:
        fill_from_pool(tensor.detach().view(-1), _get_random_pool(tensor.device, std))
    return tensor


@functools.cache
def _get_random_pool(device: torch.device, std: float) -> torch.Tensor:
    samples = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    return (std * samples).to(device, torch.bfloat16)
