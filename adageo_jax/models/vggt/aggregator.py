"""VGGT's aggregator, one frame at a time: attention within the frame, then across frames."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float

from adageo_jax.models.array_types import HiddenStates, Patches
from adageo_jax.models.encoder_block import EncoderBlock
from adageo_jax.models.layers import create_normal_parameter
from adageo_jax.models.patches import compute_grid_positions
from adageo_jax.models.vggt.config import VggtConfig
from adageo_jax.ops.rotary import Rotation, apply_rotation, compute_rotary_frequencies

EPSILON = 1e-5

LevelBlocks = tuple[EncoderBlock, EncoderBlock]  # the frame block and the global block
# Takes a level's KV cache and the frame's queries, keys and values. Returns the attention's output
# and the updated cache, whose type the caller defines.
CachedAttention = Callable[[Any, Array, Array, Array], tuple[Array, Any]]


class Aggregator(nnx.Module):
    def __init__(self, config: VggtConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        size = config.aggregator
        # Index 0 is for an episode's first frame, and index 1 for all later frames.
        self.camera_tokens = create_normal_parameter(rngs, (2, 1, size.width))
        self.registers = create_normal_parameter(rngs, (2, config.registers, size.width))
        self.frame_blocks, self.global_blocks = (
            nnx.List(
                EncoderBlock(size, EPSILON, rngs, head_norms=True, layer_scale=True)
                for _ in range(size.depth)
            )
            for _ in range(2)
        )

    @property
    def levels(self) -> list[LevelBlocks]:
        return list(zip(self.frame_blocks, self.global_blocks, strict=True))

    def get_special_tokens(self) -> Float[Array, "2 special_tokens width"]:
        return jnp.concatenate([self.camera_tokens[...], self.registers[...]], axis=1)


def embed_frame(
    config: VggtConfig,
    special_tokens: Float[Array, "2 special_tokens width"],
    patches: Patches,
    is_first: Bool[ArrayLike, ""],
) -> tuple[HiddenStates, Rotation]:
    """The first level's input, special tokens first, and the rotation for their positions."""
    rows, columns, width = patches.shape
    prefix = jnp.where(is_first, special_tokens[0], special_tokens[1]).astype(patches.dtype)
    cells = np.pad(compute_grid_positions(rows, columns) + 1, ((len(prefix), 0), (0, 0)))
    frequencies = compute_rotary_frequencies(config.aggregator.head_width // 4, config.rotary_base)
    rotation = Rotation.from_angles(jnp.asarray(cells)[:, None, :, None] * frequencies)
    return jnp.concatenate([prefix, patches.reshape(-1, width)]), rotation


def run_level(
    attend: CachedAttention, blocks: LevelBlocks, cache: Any, x: HiddenStates, rotation: Rotation
) -> tuple[HiddenStates, Float[Array, "tokens 2*width"], Any]:
    """Returns the next level's input, this level's output and the cache from `attend`."""

    def rotate_heads(heads: Array) -> Array:
        """2D RoPE: the first half of each head encodes the row, and the second the column."""
        return apply_rotation(heads.reshape(*heads.shape[:2], 2, -1), rotation).reshape(heads.shape)

    frame_block, global_block = blocks
    frame_output = frame_block(x, rotate_heads)
    attention_output, cache = attend(cache, *global_block.project_qkv(frame_output, rotate_heads))
    x = global_block.apply_attended(frame_output, attention_output)
    return x, jnp.concatenate([frame_output, x], axis=-1), cache


def run_aggregator(
    apply_level: Callable[[Any, Any, Array, Rotation], tuple[Array, Array, Any]],
    levels: Iterable[Any],
    caches: Iterable[Any],
    x: Float[Array, "*batch tokens width"],
    rotation: Rotation,
) -> tuple[list[Float[Array, "*batch tokens 2*width"]], list[Any]]:
    """Returns each level's output and cache. `apply_level` is `run_level` with `attend` bound."""
    outputs, new_caches = [], []
    for blocks, cache in zip(levels, caches, strict=True):
        x, output, cache = apply_level(blocks, cache, x, rotation)
        outputs.append(output)
        new_caches.append(cache)
    return outputs, new_caches
