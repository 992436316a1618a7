"""The frozen encoders' features for the window layout. No gradient passes through them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from adageo_jax.models.navigator import Geometry, Navigator
from adageo_jax.models.vggt import aggregator
from adageo_jax.models.vggt.aggregator import CachedAttention
from adageo_jax.ops.attention import compute_attention
from adageo_jax.ops.buffers import write_rows
from adageo_jax.ops.target import get_compilation_target
from adageo_jax.train.input_pipeline.batch import Pixels, TrainingBatch, get_patch_grid
from adageo_jax.train.parameters import ParameterPartition, Weights
from adageo_jax.train.sharding import run_on_shards

_MAX_BATCHED_PATCHES = 2**12  # patch limit per batch; a paper-size window fills a device
_MAX_SMALL_FRAME_PATCHES = 256
Frames: TypeAlias = UInt8[Array, "frames height width 3"]


class EncoderFeatures(NamedTuple):
    patches: Float[Array, "*windows frames rows columns width"] | None  # None if vision is trained
    levels: dict[int, Float[Array, "*windows frames rows columns level_width"]]


def compute_window_features(
    partition: ParameterPartition, mesh: Mesh, frozen: Weights, batch: TrainingBatch
) -> EncoderFeatures:
    def encode_window(weights: Weights, window: tuple[Pixels, Array]) -> EncoderFeatures:
        (pixels, frame_count), model, levels = window, partition.create_model(weights), {}
        if geometry := model.geometry:
            encode = _scan_vggt if _should_scan_frames(partition, pixels) else _run_batched_vggt
            outputs = encode(geometry, jnp.asarray(pixels.geometry), frame_count, partition.dtype)
            levels = {branch.level: outputs[branch.level] for branch in geometry.config.fusion}
        return EncoderFeatures(encode_vision_patches(partition, model, pixels), levels)

    return map_encoders(partition, mesh, encode_window, frozen, (batch.pixels, batch.frame_count))


def map_encoders(
    partition: ParameterPartition,
    mesh: Mesh,
    encode_row: Callable[[Weights, Any], Any],
    weights: Weights,
    rows: tuple[Pixels, *tuple[Any, ...]],
) -> Any:
    """Calls `encode_row(encoder_weights, row)` for each row, on the device that holds it."""
    pixels = rows[0]
    patch_count = pixels.vision.shape[1] * get_patch_grid(pixels, partition.config).cells
    batch_size = _MAX_BATCHED_PATCHES // patch_count

    def encode_shard(weights: Weights, rows: Any) -> Any:
        encode = functools.partial(encode_row, weights)
        return jax.lax.map(encode, rows, batch_size=batch_size if batch_size > 1 else None)

    names = [name for name in weights if name.startswith(("vision.", "geometry."))]
    return run_on_shards(mesh, encode_shard, {name: weights[name] for name in names}, rows)


def encode_vision_patches(
    partition: ParameterPartition, model: Navigator, pixels: Pixels
) -> Float[Array, "frames rows columns width"] | None:
    if partition.training.vision_blocks:
        return None
    encode = functools.partial(model.vision.encode, dtype=partition.dtype)
    batch_size = None if _should_scan_frames(partition, pixels) else len(pixels.vision)
    return jax.lax.map(encode, pixels.vision, batch_size=batch_size)


def _should_scan_frames(partition: ParameterPartition, pixels: Pixels) -> bool:
    """True for large frames on a CPU, where sequential encoding keeps activations in cache."""
    is_large = get_patch_grid(pixels, partition.config).cells > _MAX_SMALL_FRAME_PATCHES
    return is_large and get_compilation_target().platform == "cpu"


def _run_batched_vggt(
    geometry: Geometry, frames: Frames, frame_count: Int[Array, ""], dtype: DTypeLike
) -> list[Float[Array, "frames rows columns level_width"]]:
    """Runs VGGT on all frames with frame-causal attention, equal to streaming with no eviction."""

    def encode_frame(rgb: Array, index: Array) -> list[Array]:
        def attend(_: None, *qkv: Array) -> tuple[Array, None]:
            return _attend_to_earlier_frames(*qkv, jnp.minimum(index + 1, frame_count)), None

        no_caches = [None] * geometry.aggregator.config.aggregator.depth
        return _run_levels(geometry, no_caches, geometry.dino(rgb, dtype), index, attend)[1]

    return jax.vmap(encode_frame)(frames, jnp.arange(len(frames)))


def _scan_vggt(
    geometry: Geometry, frames: Frames, frame_count: Int[Array, ""], dtype: DTypeLike
) -> list[Float[Array, "frames rows columns level_width"]]:
    """Computes the result of `_run_batched_vggt` sequentially, with a KV cache."""
    config = geometry.aggregator.config
    token_count = config.special_tokens + frames[0, ..., 0].size // config.patch_size**2

    def encode_frame(caches: list[Any], frame: tuple[Array, Array]) -> tuple[list[Any], Any]:
        rgb, index = frame

        def attend(cache: Any, queries: Array, *entries: Array) -> tuple[Array, Any]:
            append = functools.partial(write_rows, start=index * token_count)
            keys, values = jax.tree.map(append, cache, entries)
            length = jnp.minimum(index + 1, frame_count) * token_count
            return compute_attention(queries, keys, values, length), (keys, values)

        return _run_levels(geometry, caches, geometry.dino(rgb, dtype), index, attend)

    empty_buffer = jnp.zeros((len(frames) * token_count, config.aggregator.width), dtype)
    caches = [(empty_buffer, empty_buffer)] * config.aggregator.depth
    return jax.lax.scan(encode_frame, caches, (frames, jnp.arange(len(frames))))[1]


def _run_levels(
    geometry: Geometry, caches: list[Any], patches: Array, index: Array, attend: CachedAttention
) -> tuple[list[Any], list[Float[Array, "rows columns level_width"]]]:
    config, special_tokens = geometry.aggregator.config, geometry.aggregator.get_special_tokens()
    inputs = aggregator.embed_frame(config, special_tokens, patches, index == 0)
    run_level, levels = functools.partial(aggregator.run_level, attend), geometry.aggregator.levels
    outputs, caches = aggregator.run_aggregator(run_level, levels, caches, *inputs)
    return caches, [x[config.special_tokens :].reshape(*patches.shape[:2], -1) for x in outputs]


@jax.custom_batching.custom_vmap
def _attend_to_earlier_frames(queries: Array, keys: Array, values: Array, count: Array) -> Array:
    """Self-attention. Under `vmap`, attends to the first `count` frames of the mapped axis."""
    return compute_attention(queries, keys, values)


@_attend_to_earlier_frames.def_vmap
def _attend_across_frames(
    frame_count: int, is_batched: Any, queries: Array, keys: Array, values: Array, counts: Array
) -> tuple[Array, bool]:
    token_count = keys.shape[1]
    keys, values = (x.reshape(frame_count * token_count, -1) for x in (keys, values))

    def attend(frame: tuple[Array, Array]) -> Array:
        return compute_attention(frame[0], keys, values, frame[1] * token_count)

    return jax.lax.map(attend, (queries, counts)), True
