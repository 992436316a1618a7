"""Flash attention for Hopper in Mosaic GPU, over a KV cache whose length is a run-time value.

One warpgroup copies keys and values to shared memory; each other one processes 64 query rows.
A frame has too few queries for full occupancy, so the cache is also split across thread blocks.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from adageo_jax.ops.buffers import ROW_ALIGNMENT
from adageo_jax.ops.gpu import mosaic
from adageo_jax.ops.gpu.mosaic import WARPGROUP_ROWS, WGMMA, Ref
from adageo_jax.ops.gpu.split_attention import merge_attention_splits
from adageo_jax.ops.reference.attention import Heads, KVLength, KVRows

HEAD_WIDTHS = (64, 128, 256)
_MULTIPROCESSOR_COUNT = 132
_PRODUCER_REGISTERS = 32
# The initial maximum is finite, so that a fully masked row of a split does not become NaN.
_INITIAL_MAX = -1e30


@dataclasses.dataclass(frozen=True)
class AttentionTiling:
    consumer_count: int  # consumer warpgroups per thread block
    block_size: int  # keys in a pipeline stage
    stage_count: int
    split_count: int  # parts of the cache, each with its own thread blocks

    @property
    def query_rows(self) -> int:
        return self.consumer_count * WARPGROUP_ROWS

    @property
    def consumer_registers(self) -> int:
        """Registers per consumer thread: the block's allocation minus the producer's."""
        return {2: 232, 3: 160}[self.consumer_count]


def select_tiling(token_count: int, head_count: int, width: int) -> AttentionTiling:
    if width == 64:  # five splits give VGGT's 1,205 queries about four waves of thread blocks
        return AttentionTiling(consumer_count=3, block_size=128, stage_count=3, split_count=5)
    block_count = head_count * pl.cdiv(token_count, 2 * WARPGROUP_ROWS)
    split_count = min(max(_MULTIPROCESSOR_COUNT // block_count, 1), 4)
    return AttentionTiling(2, block_size=64, stage_count=2, split_count=split_count)


class _Buffers(NamedTuple):
    queries: Ref  # each consumer reuses its part for the output
    keys: Ref
    values: Ref
    queries_loaded: Ref
    keys_loaded: Ref
    values_loaded: Ref
    keys_consumed: Ref
    values_consumed: Ref


def compute_mosaic_attention(
    queries: Heads, keys: KVRows, values: KVRows, length: KVLength, causal: bool
) -> Heads:
    token_count, head_count, width = queries.shape
    tiling = select_tiling(token_count, head_count, width)
    padded_queries = jnp.pad(queries, ((0, -token_count % ROW_ALIGNMENT), (0, 0), (0, 0)))
    tile_count = pl.cdiv(token_count, tiling.query_rows)
    consumer_count, stage_count = tiling.consumer_count, tiling.stage_count
    stages = mosaic.allocate_operand((stage_count, tiling.block_size, width))
    load_barrier = plgpu.Barrier(num_barriers=stage_count)
    release_barrier = plgpu.Barrier(num_arrivals=consumer_count, num_barriers=stage_count)
    buffers = _Buffers(
        mosaic.allocate_operand((consumer_count, WARPGROUP_ROWS, width)),
        stages,
        stages,
        plgpu.Barrier(num_barriers=consumer_count),
        load_barrier,
        load_barrier,
        release_barrier,
        release_barrier,
    )
    # A wgmma result has at least 8 columns, so each value is stored 8 times.
    logsumexp_shape = tiling.split_count, tile_count * tiling.query_rows, head_count, 8
    outputs, logsumexp = plgpu.kernel(
        functools.partial(_run_kernel, token_count=token_count, causal=causal, tiling=tiling),
        out_type=[
            jax.ShapeDtypeStruct((tiling.split_count, *padded_queries.shape), queries.dtype),
            jax.ShapeDtypeStruct(logsumexp_shape, jnp.float32),
        ],
        scratch_types=[buffers],
        # The tiles of one head and split run together, and share its keys through the L2 cache.
        grid=(tiling.split_count, head_count, tile_count),
        grid_names=("split", "head", "tile"),
        num_threads=consumer_count + 1,
        thread_name="warpgroup",
        kernel_name="mosaic_attention",
        compiler_params=mosaic.create_compiler_params(),
    )(
        jnp.full(1, len(keys) if length is None else length, jnp.int32),
        padded_queries,
        keys.reshape(len(keys), -1, width),
        values.reshape(len(values), -1, width),
    )
    return merge_attention_splits(outputs[:, :token_count], logsumexp[:, :token_count, :, 0])


def _run_kernel(
    length_ref: Ref,
    queries_ref: Ref,
    keys_ref: Ref,
    values_ref: Ref,
    outputs_ref: Ref,
    logsumexp_ref: Ref,
    buffers: _Buffers,
    *,
    token_count: int,
    causal: bool,
    tiling: AttentionTiling,
) -> None:
    split, head, tile, warpgroup = map(lax.axis_index, ("split", "head", "tile", "warpgroup"))
    block_size, stage_count = tiling.block_size, tiling.stage_count
    width, length = queries_ref.shape[-1], length_ref[0]

    def count_visible_keys(row: Array) -> Array:
        return length - (token_count - 1 - row) if causal else length

    last_row = jnp.minimum((tile + 1) * tiling.query_rows, token_count) - 1
    block_count = lax.div(count_visible_keys(last_row) + block_size - 1, block_size)
    first_block = lax.div(block_count * split, tiling.split_count)
    step_count = lax.div(block_count * (split + 1), tiling.split_count) - first_block
    first_row = tile * tiling.query_rows + warpgroup * WARPGROUP_ROWS
    is_consumer = warpgroup < tiling.consumer_count

    def load_block(step: Array, _: None) -> None:
        stage, rows = (
            lax.rem(step, stage_count),
            pl.ds((first_block + step) * block_size, block_size),
        )
        key_head = lax.div(head, queries_ref.shape[1] // keys_ref.shape[1])
        for source, target, loaded, consumed in (
            (keys_ref, buffers.keys, buffers.keys_loaded, buffers.keys_consumed),
            (values_ref, buffers.values, buffers.values_loaded, buffers.values_consumed),
        ):
            pl.when(step >= stage_count)(functools.partial(plgpu.barrier_wait, consumed.at[stage]))
            plgpu.copy_gmem_to_smem(source.at[rows, key_head], target.at[stage], loaded.at[stage])

    def skip_block(step: Array, _: None) -> None:
        stage = lax.rem(step, stage_count)
        plgpu.barrier_wait(buffers.keys_loaded.at[stage])
        plgpu.barrier_arrive(buffers.keys_consumed.at[stage])
        plgpu.barrier_wait(buffers.values_loaded.at[stage])
        plgpu.barrier_arrive(buffers.values_consumed.at[stage])

    def attend_to_block(step: Array, carry: tuple[Array, ...], masked: bool) -> tuple[Array, ...]:
        accumulator, row_max, row_sum = carry
        stage = lax.rem(step, stage_count)
        plgpu.barrier_wait(buffers.keys_loaded.at[stage])
        scores = mosaic.compute_matmul(
            buffers.queries.at[warpgroup], mosaic.transpose_ref(buffers.keys.at[stage])
        )
        plgpu.barrier_arrive(buffers.keys_consumed.at[stage])
        if masked:
            rows = first_row + mosaic.create_indices(scores.shape, 0)
            columns = (first_block + step) * block_size + mosaic.create_indices(scores.shape, 1)
            scores = jnp.where(columns < count_visible_keys(rows), scores, -jnp.inf)
        scale = math.log2(math.e) / math.sqrt(width)
        new_max = jnp.maximum(row_max, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - mosaic.broadcast_vector(new_max, scores.shape, 0))
        correction = jnp.exp2(row_max - new_max)
        accumulator *= mosaic.broadcast_vector(correction, accumulator.shape, 0)
        row_sum = row_sum * correction + weights.sum(axis=1)
        weights = weights.astype(jnp.bfloat16)
        plgpu.barrier_wait(buffers.values_loaded.at[stage])
        accumulator = mosaic.add_matmul(accumulator, weights, buffers.values.at[stage])
        plgpu.barrier_arrive(buffers.values_consumed.at[stage])
        return accumulator, new_max, row_sum

    def attend_to_split() -> None:
        rows, queries = pl.ds(first_row, WARPGROUP_ROWS), buffers.queries.at[warpgroup]
        load_barrier = buffers.queries_loaded.at[warpgroup]
        plgpu.copy_gmem_to_smem(queries_ref.at[rows, head], queries, load_barrier)
        plgpu.barrier_wait(load_barrier)
        carry = (
            plgpu.layout_cast(jnp.zeros(queries.shape, jnp.float32), WGMMA),
            plgpu.layout_cast(jnp.full(WARPGROUP_ROWS, _INITIAL_MAX, jnp.float32), WGMMA.reduce(1)),
            plgpu.layout_cast(jnp.zeros(WARPGROUP_ROWS, jnp.float32), WGMMA.reduce(1)),
        )
        unmasked_count = lax.div(count_visible_keys(first_row), block_size) - first_block
        unmasked_count = jnp.clip(unmasked_count, 0, step_count)
        for start, stop, masked in (0, unmasked_count, False), (unmasked_count, step_count, True):
            attend = functools.partial(attend_to_block, masked=masked)
            carry = lax.fori_loop(start, stop, attend, carry)
        accumulator, row_max, row_sum = carry
        row_sum = jnp.maximum(row_sum, 1e-30)
        normalizer = mosaic.broadcast_vector(1 / row_sum, accumulator.shape, 0)
        queries[...] = (accumulator * normalizer).astype(jnp.bfloat16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(queries, outputs_ref.at[split, rows, head])
        logsumexp = row_max * math.log(2) + jnp.log(row_sum)
        logsumexp_ref[split, rows, head] = mosaic.broadcast_vector(
            logsumexp, (WARPGROUP_ROWS, 8), 0
        )
        plgpu.wait_smem_to_gmem(0)

    @pl.when(is_consumer)
    def consume_blocks() -> None:
        plgpu.set_max_registers(tiling.consumer_registers, action="increase")
        # A warpgroup that has only padding rows must still release each stage.
        lax.cond(
            first_row < token_count,
            attend_to_split,
            lambda: lax.fori_loop(0, step_count, skip_block, None),
        )

    @pl.when(~is_consumer)
    def prefetch_blocks() -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        lax.fori_loop(0, step_count, load_block, None)

        @pl.loop(0, jnp.minimum(step_count, stage_count))
        def wait_for_stage(stage: Array) -> None:
            plgpu.barrier_wait(buffers.keys_consumed.at[stage])
            plgpu.barrier_wait(buffers.values_consumed.at[stage])
