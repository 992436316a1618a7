"""DINOv2 with registers, which turns a frame into VGGT's patch tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from adageo_jax.models.array_types import Patches, Pixels
from adageo_jax.models.encoder_block import EncoderBlock
from adageo_jax.models.layers import LayerNorm, Linear, create_normal_parameter
from adageo_jax.models.patches import split_patches
from adageo_jax.models.vggt.config import VggtConfig

EPSILON = 1e-6
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Dino(nnx.Module):
    def __init__(self, config: VggtConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        size = config.dino
        self.patch_embedding = Linear((config.patch_size, config.patch_size, 3), size.width, rngs)
        self.class_token = create_normal_parameter(rngs, (1, size.width))
        self.registers = create_normal_parameter(rngs, (config.registers, size.width))
        self.positions = create_normal_parameter(rngs, (1 + config.position_side**2, size.width))
        self.blocks = nnx.List(
            EncoderBlock(size, EPSILON, rngs, layer_scale=True) for _ in range(size.depth)
        )
        self.final_norm = LayerNorm(size.width, EPSILON)

    def __call__(self, rgb: Pixels, dtype: DTypeLike) -> Patches:
        image = ((rgb / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(dtype)
        patches = self.patch_embedding(split_patches(image, self.config.patch_size))

        side, width = self.config.position_side, patches.shape[-1]
        class_position, table = jnp.split(self.positions[...].astype(jnp.float32), [1])
        # JAX's antialiased cubic filter is the same as PyTorch's.
        positions = jax.image.resize(table.reshape(side, side, width), patches.shape, "cubic")
        class_token = self.class_token[...] + class_position
        patch_tokens = (patches + positions).reshape(-1, width)
        x = jnp.concatenate([class_token, self.registers[...], patch_tokens]).astype(dtype)
        for block in self.blocks:
            x = block(x)
        return self.final_norm(x[self.config.special_tokens :]).reshape(patches.shape)
