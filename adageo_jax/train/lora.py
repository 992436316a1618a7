"""Low-rank updates to the decoder's linear layers."""

import math
import zlib
from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from adageo_jax.models.layers import Linear, project
from adageo_jax.train.config import LoraConfig

_DOWN_PROJECTION, _UP_PROJECTION = "lora_narrow", "lora_widen"


class AdaptedLinear(nnx.Module):
    def __init__(self, base: Linear, config: LoraConfig) -> None:
        input_width, output_width = base.kernel.shape
        self.kernel = base.kernel
        self.lora_narrow = nnx.Param(jax.ShapeDtypeStruct((input_width, config.rank), np.float32))
        self.lora_widen = nnx.Param(jax.ShapeDtypeStruct((config.rank, output_width), np.float32))
        self.scale = config.alpha / config.rank

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        low_rank = project(x, self.lora_narrow[...]) * self.scale
        return project(x, self.kernel[...]) + project(low_rank, self.lora_widen[...])


def add_adapters(decoder: nnx.Module, config: LoraConfig) -> None:
    for _, module in list(nnx.iter_modules(decoder)):
        for name, child in list(vars(module).items()):
            if isinstance(child, Linear):
                setattr(module, name, AdaptedLinear(child, config))


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN_PROJECTION, _UP_PROJECTION))


def initialize_adapter(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns an adapter matrix. The up projection is zero, so a new adapter has no effect."""
    if name.endswith(_UP_PROJECTION):
        return np.zeros(shape, np.float32)
    rng, bound = np.random.default_rng([seed, zlib.crc32(name.encode())]), 1 / math.sqrt(shape[-2])
    return rng.uniform(-bound, bound, shape).astype(np.float32)


def merge_adapter(
    name: str, weights: Mapping[str, np.ndarray], config: LoraConfig
) -> Float[np.ndarray, "..."]:
    prefix = name.removesuffix("kernel")
    if prefix + _DOWN_PROJECTION not in weights:
        return weights[name]
    update = weights[prefix + _DOWN_PROJECTION] @ weights[prefix + _UP_PROJECTION]
    return weights[name].astype(np.float32) + update * (config.alpha / config.rank)
