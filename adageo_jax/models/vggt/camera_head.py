"""VGGT's camera head, which refines a pose from the last level's camera token."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from adageo_jax.models.encoder_block import EncoderBlock
from adageo_jax.models.encoder_size import EncoderSize
from adageo_jax.models.layers import LayerNorm, Linear, Mlp, create_constant_parameter, standardize
from adageo_jax.models.vggt.aggregator import EPSILON
from adageo_jax.ops.attention import compute_attention
from adageo_jax.ops.buffers import write_rows

POSE_WIDTH = 9  # translation 3, quaternion 4, field of view 2
ITERATION_COUNT = 4
RECENT_FRAME_COUNT = 64  # frames in the KV cache, in addition to the first frame

# Each block's keys and values: a row for each iteration of the cached and the current frames.
PoseCache = list[tuple[Float[Array, "rows width"], ...]]


class CameraHead(nnx.Module):
    def __init__(self, size: EncoderSize, rngs: nnx.Rngs) -> None:
        self.token_norm = LayerNorm(size.width, EPSILON)
        self.empty_pose = create_constant_parameter(POSE_WIDTH, 0)
        self.pose_embedding = Linear(POSE_WIDTH, size.width, rngs)
        self.modulation = Linear(size.width, 3 * size.width, rngs)
        self.blocks = nnx.List(
            EncoderBlock(size, EPSILON, rngs, layer_scale=True) for _ in range(size.depth)
        )
        self.final_norm = LayerNorm(size.width, EPSILON)
        self.output = Mlp(size.width, size.width // 2, POSE_WIDTH, rngs)

    def __call__(
        self,
        camera_token: Float[Array, " width"],
        attend: Callable[[int, Array, Array, Array], Array],
    ) -> Float[Array, " 9"]:
        """`attend` takes a block's index, and must cover the earlier iterations of all frames."""
        token = self.token_norm(camera_token)
        pose = jnp.zeros(POSE_WIDTH, token.dtype)
        estimate = self.empty_pose[...].astype(token.dtype)
        for _ in range(ITERATION_COUNT):
            conditioning = self.modulation(jax.nn.silu(self.pose_embedding(estimate)))
            shift, scale, gate = jnp.split(conditioning, 3)
            modulated_token = standardize(token, 1e-6).astype(token.dtype) * (1 + scale) + shift
            x = (token + gate * modulated_token)[None]
            for layer, block in enumerate(self.blocks):
                x = block(x, attend=functools.partial(attend, layer))
            estimate = pose = pose + self.output(self.final_norm(x[0]))
        return pose.at[-2:].max(0)


def initialize_pose_cache(size: EncoderSize) -> PoseCache:
    shape = ((RECENT_FRAME_COUNT + 2) * ITERATION_COUNT, size.width)
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(size.depth)]


def estimate_streaming_pose(
    head: CameraHead, camera_token: Float[Array, " width"], cache: PoseCache, frame: Int[Array, ""]
) -> tuple[Float[Array, " 9"], PoseCache]:
    cache, iterations = list(cache), [0] * len(cache)
    start = jnp.minimum(frame, RECENT_FRAME_COUNT + 1) * ITERATION_COUNT

    def attend(layer: int, queries: Array, *rows: Array) -> Array:
        row = start + iterations[layer]
        iterations[layer] += 1
        keys, values = cache[layer] = tuple(map(write_rows, cache[layer], rows, [row] * 2))
        return compute_attention(queries, keys, values, row + 1)

    pose = head(camera_token, attend)
    # The order of the rows is irrelevant, so a frame overwrites the one that it evicts.
    ring_offset = jnp.where(frame > 0, (frame - 1) % RECENT_FRAME_COUNT + 1, 0) * ITERATION_COUNT
    return pose, jax.tree.map(
        lambda x: write_rows(
            x, jax.lax.dynamic_slice_in_dim(x, start, ITERATION_COUNT), ring_offset
        ),
        cache,
    )
