"""Qwen3.5's vision tower, which encodes a frame as image tokens."""

import math

import jax.numpy as jnp
from einops import repeat
from flax import nnx
from jax.typing import DTypeLike

from adageo_jax.models.array_types import ImageTokens, Patches, Pixels
from adageo_jax.models.encoder_block import AttentionFunction, EncoderBlock
from adageo_jax.models.layers import LayerNorm, Linear, Mlp, create_normal_parameter
from adageo_jax.models.patches import MERGE, compute_grid_positions, merge_patches, split_patches
from adageo_jax.models.qwen.config import VisionConfig
from adageo_jax.ops.attention import compute_attention
from adageo_jax.ops.resize import resize_bilinear
from adageo_jax.ops.rotary import Rotation, apply_rotation, compute_rotary_frequencies

EPSILON = 1e-6
ROTARY_BASE = 10_000


class VisionTower(nnx.Module):
    def __init__(self, config: VisionConfig, decoder_width: int, rngs: nnx.Rngs) -> None:
        self.config = config
        patch = (config.temporal_patch_size, config.patch_size, config.patch_size, 3)
        self.patch_embedding = Linear(patch, config.width, rngs)
        self.positions = create_normal_parameter(rngs, (config.position_count, config.width))
        self.blocks = nnx.List(
            EncoderBlock(config, EPSILON, rngs, tanh_gelu=True) for _ in range(config.depth)
        )
        self.merger_norm = LayerNorm(config.width, EPSILON)
        group_width = MERGE**2 * config.width
        self.merger = Mlp(group_width, group_width, decoder_width, rngs)

    def __call__(self, rgb: Pixels, dtype: DTypeLike) -> ImageTokens:
        return self.merge(self.encode(rgb, dtype))

    def encode(
        self, rgb: Pixels, dtype: DTypeLike, attend: AttentionFunction = compute_attention
    ) -> Patches:
        config = self.config
        patches = split_patches((rgb / 127.5 - 1).astype(dtype), config.patch_size)
        rows, columns = patches.shape[:2]
        # The tower takes video; a frame is repeated to form a clip.
        clips = repeat(patches, "r c y x rgb -> (r c) t y x rgb", t=config.temporal_patch_size)
        side = math.isqrt(config.position_count)
        table = self.positions[...].astype(jnp.float32).reshape(side, side, -1)
        positions = resize_bilinear(table, (rows, columns)).reshape(rows * columns, -1)
        x = self.patch_embedding(clips) + positions.astype(dtype)

        cells = jnp.asarray(compute_grid_positions(rows, columns))
        angles = cells[..., None] * compute_rotary_frequencies(config.head_width // 4, ROTARY_BASE)
        rotation = Rotation.from_angles(angles.reshape(len(x), 1, -1))
        for block in self.blocks:
            x = block(x, lambda heads: apply_rotation(heads, rotation), attend)
        return x.reshape(rows, columns, -1)

    def merge(self, patches: Patches) -> ImageTokens:
        return self.merger(merge_patches(patches, self.merger_norm))
