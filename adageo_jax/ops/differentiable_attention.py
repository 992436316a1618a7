"""Attention for training: the same function as `compute_attention`, with a gradient."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Int

from adageo_jax.ops.attention import AttentionSpec
from adageo_jax.ops.linear_algebra import matmul
from adageo_jax.ops.reference.attention import Heads, KVRows
from adageo_jax.ops.tpu.attention import compute_tpu_causal_attention

_MAX_SCORE_COUNT = 2**24  # attention scores in memory at once, without a fused kernel
_BAND_COUNT = 4


def compute_differentiable_attention(
    queries: Heads,
    keys: KVRows,
    values: KVRows,
    length: Int[Array, ""] | int | None = None,
    causal: bool = False,
) -> Heads:
    """Self-attention uses a fused kernel. A suffix after a prefix is too short to need one."""
    token_count, head_count, width = queries.shape
    if isinstance(length, int):
        keys, values, length = keys[:length], values[:length], None
    if length is None and len(keys) == token_count:
        qkv = [x.reshape(token_count, -1, width) for x in (queries, keys, values)]
        spec = AttentionSpec(head_count, keys.shape[1] // width, width)
        kernels = spec.list_candidates(queries.dtype)
        if "cudnn" in kernels and (causal or token_count % 2 == 0):
            # cuDNN's gradient needs an even length. The causal mask hides the trailing padding.
            inputs = (jnp.pad(x, ((0, token_count % 2), (0, 0), (0, 0))) for x in qkv)
            output = jax.nn.dot_product_attention(*inputs, is_causal=causal, implementation="cudnn")
            return output[:token_count]
        if "pallas" in kernels and causal:
            return compute_tpu_causal_attention(*qkv)
    end = len(keys) if length is None else length

    def attend_band(start: int, stop: int, key_count: int | None) -> Array:
        def is_visible(query_index: Array, key_index: Array) -> Array:
            return key_index < end - (token_count - 1 - start - query_index) * causal

        band = queries[start:stop], keys[:key_count], values[:key_count]
        return compute_masked_attention(*band, is_visible)

    if not causal or length is not None or token_count * head_count * end <= _MAX_SCORE_COUNT:
        return attend_band(0, token_count, None)
    # Each band of queries skips the keys after it.
    edges = itertools.pairwise(np.linspace(0, token_count, _BAND_COUNT + 1, dtype=int).tolist())
    prefix_length = len(keys) - token_count
    bands = [attend_band(start, stop, prefix_length + stop) for start, stop in edges]
    return jnp.concatenate(bands)


def compute_masked_attention(
    queries: Heads,
    keys: KVRows,
    values: KVRows,
    is_visible: Callable[[Int[Array, "_ 1"], Int[Array, " capacity"]], Bool[Array, "_ capacity"]],
) -> Heads:
    """`is_visible` takes query and key indices. Every query, even padding, needs a visible key."""
    (token_count, head_count, width), capacity = queries.shape, len(keys)
    keys = rearrange(keys, "k (h d) -> h d k", d=width)
    values = rearrange(values, "k (h d) -> h k d", d=width)

    def attend_tile(tile: tuple[Array, Array]) -> Array:
        rows, indices = tile
        mask = is_visible(indices.repeat(head_count // len(keys))[:, None], jnp.arange(capacity))
        rows = rearrange(rows, "t (h s) d -> h (t s) d", h=len(keys))
        scores = matmul(rows, keys, jnp.float32) * width**-0.5
        weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
        outputs = matmul(weights.astype(values.dtype), values)
        return rearrange(outputs, "h (t s) d -> t (h s) d", t=len(indices))

    tile_count = -(-token_count * head_count * capacity // _MAX_SCORE_COUNT)
    if tile_count == 1:
        return attend_tile((queries, jnp.arange(token_count)))
    padding = -token_count % tile_count
    padded_queries = jnp.pad(queries, ((0, padding), (0, 0), (0, 0)))
    tiles = padded_queries.reshape(tile_count, -1, head_count, width)
    indices = jnp.arange(len(padded_queries)).reshape(tile_count, -1)
    # The backward pass recomputes the scores, so that they are never all stored.
    outputs = jax.lax.map(jax.checkpoint(attend_tile), (tiles, indices))
    return outputs.reshape(padded_queries.shape)[:token_count]
