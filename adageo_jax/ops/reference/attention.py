"""Attention in plain JAX, one tile of scores at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int

from adageo_jax.ops.reference.online_softmax import RunningSoftmax
from adageo_jax.ops.target import get_compilation_target

Heads = Float[Array, "tokens heads width"]  # queries or outputs
KVRows = Float[Array, "capacity key_heads*width"]
KVLength = Int[Array, ""] | None  # the number of valid rows; None means all

# Tile limits: query rows, keys, and scores over all heads. They fit a tile in the CPU cache,
# and minimize loop iterations on an accelerator.
_CPU_TILE = (1280, 512, 2**19)
_ACCELERATOR_TILE = (4096, 2048, 2**26)


@functools.partial(jax.jit, static_argnames="causal")  # so that a tower's blocks trace it once
def compute_blockwise_attention(
    queries: Heads, keys: KVRows, values: KVRows, length: KVLength, causal: bool
) -> Heads:
    token_count, head_count, width = queries.shape
    capacity, key_head_count = len(keys), keys.shape[1] // width
    group_size = head_count // key_head_count
    end = capacity if length is None else length

    on_cpu = get_compilation_target().platform == "cpu"
    max_rows, max_keys, max_scores = _CPU_TILE if on_cpu else _ACCELERATOR_TILE
    tile_tokens = _compute_tile_size(token_count, max(1, max_rows // group_size))
    tile_keys = min(capacity, -(-_compute_tile_size(capacity, max_keys) // 32) * 32)  # SIMD-aligned
    max_heads = max(1, max_scores // (tile_tokens * group_size * tile_keys))
    tile_heads = max(n for n in range(1, max_heads + 1) if key_head_count % n == 0)

    def attend_tile(tile: tuple[Array, Array, Array]) -> Array:
        rows, first_token, first_head = tile
        last_visible = end - 1
        if causal:
            token_index = first_token + np.arange(tile_tokens).repeat(group_size)
            last_visible = (end - token_count + jnp.minimum(token_index, token_count - 1))[:, None]

        def slice_block(x: Array, start: Array | int, row_count: int) -> Array:
            sizes = row_count, tile_heads * width
            block = jax.lax.dynamic_slice(x, (start, first_head * width), sizes)
            return rearrange(block, "k (h d) -> h k d", d=width)

        def add_block(block_index: Array, softmax: RunningSoftmax) -> RunningSoftmax:
            start = jnp.minimum(block_index * tile_keys, capacity - tile_keys)  # stays in bounds
            key_index = start + jnp.arange(tile_keys)
            block = slice_block(keys, start, tile_keys), slice_block(values, start, tile_keys)
            mask = (key_index >= block_index * tile_keys) & (key_index <= last_visible)
            if on_cpu and rows.dtype == jnp.bfloat16 and not causal:
                return softmax.add_block_fast(rows, *block, mask, slice_block(keys, 0, 1))
            return softmax.add_block(rows, *block, mask)

        last_key = jnp.max(last_visible) if causal else last_visible
        block_count = 1 if tile_keys == capacity else last_key // tile_keys + 1
        with jax.named_scope(f"max_iterations={-(-capacity // tile_keys)}"):  # for counting FLOPs
            initial_softmax = RunningSoftmax.initialize(rows.shape)
            softmax = jax.lax.fori_loop(0, block_count, add_block, initial_softmax)
        return softmax.compute_output().astype(queries.dtype)

    padded_queries = jnp.pad(queries, ((0, -token_count % tile_tokens), (0, 0), (0, 0)))
    sizes = {"t": tile_tokens, "h": tile_heads, "s": group_size, "g": key_head_count // tile_heads}
    tiles = rearrange(padded_queries, "(n t) (g h s) d -> (n g) h (t s) d", **sizes)
    offsets = np.mgrid[0:token_count:tile_tokens, 0:key_head_count:tile_heads].reshape(2, -1)
    outputs = jax.lax.map(attend_tile, (tiles, *offsets))
    return rearrange(outputs, "(n g) h (t s) d -> (n t) (g h s) d", **sizes)[:token_count]


def _compute_tile_size(total: int, max_size: int) -> int:
    """The size of the fewest equal tiles that cover `total` and do not exceed `max_size`."""
    tile_count = -(-total // max_size)
    return -(-total // tile_count)
