"""Fused attention for TPU, in Pallas.

JAX's own TPU kernels need heads first, which would copy the cache at every step, and cannot skip
the rows past a run-time length. Only training, which has no KV cache, uses those kernels.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float

from adageo_jax.ops.reference.attention import Heads, KVLength, KVRows
from adageo_jax.ops.reference.online_softmax import RunningSoftmax

_VECTOR_WIDTH = 128
_QUERY_BLOCK = 256
_KEY_BLOCK = 1024
_TRAINING_BLOCK = 512


def supports_shape(head_count: int, key_head_count: int, width: int) -> bool:
    """A block must fill complete vector registers, with one head or two half-width heads."""
    return width % _VECTOR_WIDTH == 0 or (
        2 * width == _VECTOR_WIDTH and head_count == key_head_count and head_count % 2 == 0
    )


def compute_tpu_attention(
    queries: Heads, keys: KVRows, values: KVRows, length: KVLength, causal: bool
) -> Heads:
    token_count, head_count, width = queries.shape
    capacity, group_size = len(keys), head_count * width // keys.shape[1]
    block_width = max(width, _VECTOR_WIDTH)
    query_block, key_block = min(token_count, _QUERY_BLOCK), min(capacity, _KEY_BLOCK)

    def get_last_key_block(row: Array, end: Array) -> Array:
        later_queries = jnp.maximum(token_count - (row + 1) * query_block, 0) if causal else 0
        return jax.lax.div(end - 1 - later_queries, key_block)

    def get_key_block_index(
        head: Array, row: Array, column: Array, end: Any
    ) -> tuple[Array, Array]:
        # A block whose index does not change is not fetched again.
        return jnp.minimum(column, get_last_key_block(row, end[0])), jax.lax.div(head, group_size)

    query_spec = pl.BlockSpec(
        (query_block, block_width), lambda head, row, column, end: (row, head)
    )
    key_spec = pl.BlockSpec((key_block, block_width), get_key_block_index)
    scratch_buffers = [
        pltpu.VMEM((block_width // width, query_block, size), jnp.float32) for size in (1, 1, width)
    ]
    end = jnp.full(1, capacity if length is None else length, jnp.int32)
    outputs = pl.pallas_call(
        functools.partial(
            _run_kernel,
            token_count=token_count,
            causal=causal,
            get_last_key_block=get_last_key_block,
        ),
        out_shape=jax.ShapeDtypeStruct((token_count, head_count * width), queries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(
                head_count * width // block_width,
                pl.cdiv(token_count, query_block),
                pl.cdiv(capacity, key_block),
            ),
            in_specs=[query_spec, key_spec, key_spec],
            out_specs=query_spec,
            scratch_shapes=scratch_buffers,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        name="attention",
    )(end, queries.reshape(token_count, -1), keys, values)
    return outputs.reshape(queries.shape)


def compute_tpu_causal_attention(
    queries: Heads,
    keys: Float[Array, "tokens key_heads width"],
    values: Float[Array, "tokens key_heads width"],
) -> Heads:
    """Causal self-attention with fused forward and backward passes."""
    token_count, head_count, width = queries.shape
    padding = -token_count % _TRAINING_BLOCK  # the causal mask hides trailing padding
    mask = splash.MultiHeadMask([splash.CausalMask((token_count + padding,) * 2)] * head_count)
    blocks = splash.BlockSizes(*(_TRAINING_BLOCK,) * 8)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks)
    padded_qkv = (
        jnp.pad(x.swapaxes(0, 1), ((0, 0), (0, padding), (0, 0)))
        for x in (queries * width**-0.5, keys, values)
    )
    return kernel(*padded_qkv).swapaxes(0, 1)[:token_count]


def _run_kernel(
    end_ref: Any,
    query_ref: Any,
    key_ref: Any,
    value_ref: Any,
    out_ref: Any,
    *running_refs: Any,
    token_count: int,
    causal: bool,
    get_last_key_block: Any,
) -> None:
    row, column, end = pl.program_id(1), pl.program_id(2), end_ref[0]
    head_count, query_block, width = running_refs[-1].shape
    key_block = key_ref.shape[0]

    def load_softmax(head: int) -> RunningSoftmax:
        return RunningSoftmax(*(ref[head] for ref in running_refs))

    def store_softmax(head: int, softmax: RunningSoftmax) -> None:
        for ref, part in zip(running_refs, softmax, strict=True):
            ref[head] = part

    def create_indices(first: Array, shape: tuple[int, int], axis: int) -> Array:
        return first + jax.lax.broadcasted_iota(jnp.int32, shape, axis)

    @pl.when(column == 0)
    def initialize_softmax() -> None:
        for head in range(head_count):
            store_softmax(head, RunningSoftmax.initialize((query_block, width)))

    @pl.when(column <= get_last_key_block(row, end))
    def add_block() -> None:
        tile = (query_block, key_block)
        last_visible = (
            create_indices(end - token_count + row * query_block, tile, 0) if causal else end - 1
        )
        mask = create_indices(column * key_block, tile, 1) <= last_visible
        # Rows past the array's end are undefined, and zero times NaN is NaN.
        valid_mask = create_indices(column * key_block, value_ref.shape, 0) < end
        values = jnp.where(valid_mask, value_ref[...].astype(jnp.float32), 0).astype(
            value_ref.dtype
        )
        for head in range(head_count):
            columns = slice(head * width, (head + 1) * width)
            store_softmax(
                head,
                load_softmax(head).add_block(
                    query_ref[:, columns], key_ref[:, columns], values[:, columns], mask
                ),
            )

    @pl.when(column == pl.num_programs(2) - 1)
    def write_output() -> None:
        results = [load_softmax(head).compute_output() for head in range(head_count)]
        out_ref[...] = jnp.concatenate(results, axis=1).astype(out_ref.dtype)
