"""Attention through cuDNN, for the shapes and GPUs that the Mosaic kernel does not cover."""

import jax
import jax.numpy as jnp

# The public wrapper rounds the log-sum-exp to bfloat16, which is too coarse for merging splits.
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention
from jaxtyping import Array, Float, Int

from adageo_jax.ops.gpu.split_attention import merge_attention_splits
from adageo_jax.ops.reference.attention import Heads, KVLength, KVRows
from adageo_jax.ops.target import get_compilation_target

_SPLIT_COUNT = 4


def supports_width(width: int) -> bool:
    generation = get_compilation_target().cuda_generation
    return generation >= 8 and width <= (256 if generation == 9 else 128) and width % 8 == 0


def compute_unmasked_attention(
    queries: Heads, keys: KVRows, values: KVRows, length: KVLength, causal: bool
) -> Heads:
    assert not causal
    cache_shape = 1, len(keys), -1, queries.shape[-1]
    lengths = None if length is None else jnp.reshape(length, 1)
    return jax.nn.dot_product_attention(
        queries[None],
        keys.reshape(cache_shape),
        values.reshape(cache_shape),
        query_seq_lengths=_fill_like(lengths, len(queries)),
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    )[0]


def compute_split_attention(
    queries: Heads, keys: KVRows, values: KVRows, length: KVLength, causal: bool
) -> Heads:
    """Attends to parts of the cache separately, and merges the results.

    With `causal`, the parts are the prefix, which needs no mask, and the queries' own rows, for
    which cuDNN's top-left causal mask is correct. Otherwise, equal splits raise GPU occupancy.
    """
    capacity = len(keys)
    end = jnp.asarray(capacity if length is None else length, jnp.int32)
    cache = [x.reshape(capacity, -1, queries.shape[-1]) for x in (keys, values)]
    if not causal:
        split_size = capacity // _SPLIT_COUNT
        lengths = jnp.clip(end - split_size * jnp.arange(_SPLIT_COUNT), 0, split_size)
        splits = [x.reshape(_SPLIT_COUNT, split_size, *x.shape[1:]) for x in cache]
        return merge_attention_splits(*_attend_to_splits(queries, splits, lengths))
    start = end - len(queries)
    query_rows = [jax.lax.dynamic_slice_in_dim(x, start, len(queries))[None] for x in cache]
    prefix = _attend_to_splits(queries, [x[None] for x in cache], start[None])
    suffix = _attend_to_splits(queries, query_rows, None)
    return merge_attention_splits(*map(jnp.concatenate, zip(prefix, suffix, strict=True)))


def _attend_to_splits(
    queries: Heads,
    keys_and_values: list[Float[Array, "splits rows key_heads width"]],
    lengths: Int[Array, " splits"] | None,
) -> tuple[Float[Array, "splits tokens heads width"], Float[Array, "splits tokens heads"]]:
    """Returns each split's output and log-sum-exp. `lengths=None` selects causal attention."""
    keys, values = keys_and_values
    outputs, logsumexp = dot_product_attention(
        jnp.broadcast_to(queries, (len(keys), *queries.shape)),
        keys,
        values,
        q_seqlen=_fill_like(lengths, len(queries)),
        kv_seqlen=None if lengths is None else jnp.maximum(lengths, 1),
        scale=queries.shape[-1] ** -0.5,
        mask_type=MaskType.CAUSAL if lengths is None else MaskType.PADDING,
        return_residual=True,
    )
    if lengths is not None:
        logsumexp = jnp.where(lengths[:, None, None] > 0, logsumexp, -jnp.inf)
    return outputs, logsumexp.mT


def _fill_like(lengths: Int[Array, " batch"] | None, value: int) -> Int[Array, " batch"] | None:
    """Under `vmap`, JAX 0.10 needs both lengths to be batched, which `full_like` is not."""
    return None if lengths is None else 0 * lengths + value
