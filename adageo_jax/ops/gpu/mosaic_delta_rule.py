"""The forward gated delta rule for Hopper, in two Mosaic GPU kernels.

With c the cumulative log decay in a chunk, the first kernel computes, for all chunks in parallel:

    solution = inverse(I + tril(strength * K K^T * exp(c_i - c_j), -1)) * strength^T
    scores = tril(Q K^T * exp(c_i - c_j))

The second scans the chunks. It keeps the state S, which is [value width, key width], in registers:

    corrections = (V^T - S K^T * exp(c)) solution^T
    outputs^T = S Q^T * exp(c) + corrections scores^T
    S <- S * exp(c_last) + (corrections * exp(c_last - c)) K

Q and K are never normalized in memory. Their inverse norms scale the products, with the decays.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from adageo_jax.ops.chunks import CHUNK_SIZE, ChunkLayout
from adageo_jax.ops.gpu import mosaic
from adageo_jax.ops.gpu.mosaic import WARPGROUP_ROWS, WGMMA, Ref, transpose_ref
from adageo_jax.ops.reference.delta_rule import NORM_EPSILON, OutputsAndStates

_STAGE_COUNT = 3
_SQUARE = (CHUNK_SIZE, CHUNK_SIZE)
# Shapes of the intermediates that the solve kernel passes to the scan, per chunk and head.
_MATRICES_SHAPE, _SCALES_SHAPE = (2, *_SQUARE), (4, CHUNK_SIZE)
_SOLUTION, _SCORES = range(2)
_DECAY, _QUERY_SCALE, _KEY_SCALE, _UPDATE_SCALE = range(4)


class _Channels(NamedTuple):
    """Computes a head's channel slices in rows of concatenated queries, keys and values."""

    key_head_count: int
    key_width: int
    head_count: int
    value_width: int

    def slice_queries(self, head: Array) -> pl.Slice:
        key_head = lax.div(head, self.head_count // self.key_head_count)
        return pl.ds(key_head * self.key_width, self.key_width)

    def slice_keys(self, head: Array) -> pl.Slice:
        start = self.key_head_count * self.key_width + self.slice_queries(head).start
        return pl.ds(start, self.key_width)

    def slice_values(self, head: Array, offset: Array) -> pl.Slice:
        start = 2 * self.key_head_count * self.key_width + head * self.value_width
        return pl.ds(start + offset, WARPGROUP_ROWS)


class _SolveBuffers(NamedTuple):
    queries: Ref
    keys: Ref
    gates: Ref  # log decay, strength
    columns: Ref  # scratch for transposing the cumulative log decay and the inverse key norm
    inverse: Ref
    product: Ref
    matrices: Ref
    scales: Ref
    loaded: Ref


class _ScanBuffers(NamedTuple):
    """The scan's shared memory. All fields but `outputs` have one entry per pipeline stage."""

    queries: Ref
    keys: Ref
    values: Ref
    matrices: Ref
    scales: Ref
    outputs: Ref
    loaded: Ref


def compute_mosaic_delta_rule(
    queries: Float[Array, "tokens key_heads key_width"],
    keys: Float[Array, "tokens key_heads key_width"],
    values: Float[Array, "tokens heads value_width"],
    log_decay: Float[Array, "tokens heads"],
    strength: Float[Array, "tokens heads"],
    state: Float[Array, "heads value_width key_width"],
    spans: tuple[int, ...],
) -> OutputsAndStates:
    layout, channels = ChunkLayout(spans), _Channels(*keys.shape[1:], *values.shape[1:])
    # Concatenating cancels the caller's split, so one XLA kernel produces Q, K and V.
    qkv = jnp.concatenate([x.reshape(len(x), -1) for x in (queries, keys, values)], axis=1)
    qkv = layout.split_chunks(qkv)
    gates = layout.split_chunks(jnp.stack([log_decay, strength], axis=-1))
    grid, key_shape = (len(gates), channels.head_count), (CHUNK_SIZE, channels.key_width)

    solve_buffers = _SolveBuffers(
        queries=mosaic.allocate_operand(key_shape),
        keys=mosaic.allocate_operand(key_shape),
        gates=plgpu.SMEM((2, CHUNK_SIZE), jnp.float32),
        columns=plgpu.SMEM((2, CHUNK_SIZE), jnp.float32),
        inverse=mosaic.allocate_operand(_SQUARE, jnp.float16),
        product=mosaic.allocate_operand(_SQUARE, jnp.float16),
        matrices=mosaic.allocate_operand(_MATRICES_SHAPE),
        scales=plgpu.SMEM(_SCALES_SHAPE, jnp.float32),
        loaded=plgpu.Barrier(num_arrivals=3),
    )
    matrices, scales = plgpu.kernel(
        functools.partial(_solve_chunk, channels=channels),
        out_type=[
            jax.ShapeDtypeStruct((*grid, *_MATRICES_SHAPE), jnp.bfloat16),
            jax.ShapeDtypeStruct((*grid, *_SCALES_SHAPE), jnp.float32),
        ],
        scratch_types=[solve_buffers],
        grid=grid,
        grid_names=("chunk", "head"),
        kernel_name="mosaic_delta_rule_solve",
        compiler_params=mosaic.create_compiler_params(),
    )(qkv, rearrange(gates, "n c h g -> n h g c"))

    scan_buffers = _ScanBuffers(
        queries=mosaic.allocate_operand((_STAGE_COUNT, *key_shape)),
        keys=mosaic.allocate_operand((_STAGE_COUNT, *key_shape)),
        values=mosaic.allocate_operand((_STAGE_COUNT, CHUNK_SIZE, WARPGROUP_ROWS)),
        matrices=mosaic.allocate_operand((_STAGE_COUNT, *_MATRICES_SHAPE)),
        scales=plgpu.SMEM((_STAGE_COUNT, *_SCALES_SHAPE), jnp.float32),
        outputs=mosaic.allocate_operand((CHUNK_SIZE, WARPGROUP_ROWS)),
        loaded=plgpu.Barrier(num_arrivals=5, num_barriers=_STAGE_COUNT),
    )
    outputs, states = plgpu.kernel(
        functools.partial(_scan_chunks, channels=channels, span_ends=layout.span_ends.tolist()),
        out_type=[
            jax.ShapeDtypeStruct((len(gates), CHUNK_SIZE, *values.shape[1:]), jnp.bfloat16),
            jax.ShapeDtypeStruct((len(spans), *state.shape), jnp.float32),
        ],
        scratch_types=[scan_buffers],
        grid=(channels.head_count, channels.value_width // WARPGROUP_ROWS),
        grid_names=("head", "value_block"),
        kernel_name="mosaic_delta_rule_scan",
        compiler_params=mosaic.create_compiler_params(),
    )(qkv, matrices, scales, state)
    return layout.join_chunks(outputs), states


def _load_square(ref: Ref, axis: int) -> Float[Array, "size size"]:
    return mosaic.broadcast_vector(mosaic.load_vector(ref, axis), _SQUARE, axis)


def _compute_inverse_norms(ref: Ref) -> Float[Array, " size"]:
    rows = plgpu.load(ref, layout=WGMMA).astype(jnp.float32)
    return lax.rsqrt((rows * rows).sum(axis=1) + NORM_EPSILON)


def _solve_chunk(
    qkv_ref: Ref,
    gates_ref: Ref,
    matrices_ref: Ref,
    scales_ref: Ref,
    buffers: _SolveBuffers,
    *,
    channels: _Channels,
) -> None:
    chunk, head = lax.axis_index("chunk"), lax.axis_index("head")
    for source, target in (
        (qkv_ref.at[chunk, :, channels.slice_queries(head)], buffers.queries),
        (qkv_ref.at[chunk, :, channels.slice_keys(head)], buffers.keys),
        (gates_ref.at[chunk, head], buffers.gates),
    ):
        plgpu.copy_gmem_to_smem(source, target, buffers.loaded)
    plgpu.barrier_wait(buffers.loaded)

    rows, columns = (mosaic.create_indices(_SQUARE, axis) for axis in (0, 1))
    log_decay = _load_square(buffers.gates.at[0], 1)
    prefix_sum = jnp.where(columns <= rows, log_decay, 0.0).sum(axis=1)
    suffix_sum = jnp.where(columns > rows, log_decay, 0.0).sum(axis=1)
    query_scale = _compute_inverse_norms(buffers.queries) * channels.key_width**-0.5
    key_scale = _compute_inverse_norms(buffers.keys)
    buffers.scales[_DECAY] = decay = jnp.exp(prefix_sum)
    buffers.scales[_QUERY_SCALE] = decay * query_scale
    buffers.scales[_KEY_SCALE] = decay * key_scale
    buffers.scales[_UPDATE_SCALE] = jnp.exp(suffix_sum) * key_scale
    buffers.columns[0], buffers.columns[1] = prefix_sum, key_scale
    plgpu.commit_smem()

    def broadcast_rows(vector: Array) -> Array:
        return mosaic.broadcast_vector(vector, _SQUARE, 0)

    difference = broadcast_rows(prefix_sum) - _load_square(buffers.columns.at[0], 1)
    weights = jnp.exp(jnp.where(columns <= rows, difference, -jnp.inf))
    weights *= _load_square(buffers.columns.at[1], 1)
    scores = mosaic.compute_matmul(buffers.queries, transpose_ref(buffers.keys)) * weights
    buffers.matrices[_SCORES] = (scores * broadcast_rows(query_scale)).astype(jnp.bfloat16)
    overlap = mosaic.compute_matmul(buffers.keys, transpose_ref(buffers.keys)) * weights
    overlap *= broadcast_rows(key_scale * mosaic.load_vector(buffers.gates.at[1], 0))
    lower_triangle = jnp.where(columns < rows, overlap, 0.0)

    solution = _invert_unit_triangular(lower_triangle, rows ^ columns, buffers)
    solution *= _load_square(buffers.gates.at[1], 1)
    buffers.matrices[_SOLUTION] = solution.astype(jnp.bfloat16)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffers.matrices, matrices_ref.at[chunk, head])
    plgpu.copy_smem_to_gmem(buffers.scales, scales_ref.at[chunk, head])
    plgpu.wait_smem_to_gmem(0)


def _invert_unit_triangular(lower: Array, index_xor: Array, buffers: _SolveBuffers) -> Array:
    """Block substitution: each iteration joins pairs of inverted diagonal blocks.

    float16 has the mantissa of TF32, and its range suffices because no entry exceeds 1.
    """

    def join_blocks(level: Array, inverse: Array) -> Array:
        buffers.inverse[...] = inverse_fp16 = inverse.astype(jnp.float16)
        plgpu.commit_smem()
        block_size = lax.shift_left(1, level)
        corners = jnp.where((index_xor >= block_size) & (index_xor < 2 * block_size), -lower, 0.0)
        product = mosaic.compute_matmul(corners.astype(jnp.float16), buffers.inverse)
        buffers.product[...] = product.astype(jnp.float16)
        plgpu.commit_smem()
        return mosaic.add_matmul(inverse, inverse_fp16, buffers.product)

    pairs = jnp.where(index_xor == 0, 1.0, jnp.where(index_xor == 1, -lower, 0.0))
    return lax.fori_loop(1, CHUNK_SIZE.bit_length() - 1, join_blocks, pairs)


def _scan_chunks(
    qkv_ref: Ref,
    matrices_ref: Ref,
    scales_ref: Ref,
    state_ref: Ref,
    outputs_ref: Ref,
    states_ref: Ref,
    buffers: _ScanBuffers,
    *,
    channels: _Channels,
    span_ends: list[int],
) -> None:
    head, chunk_count = lax.axis_index("head"), span_ends[-1]
    value_offset = lax.axis_index("value_block") * WARPGROUP_ROWS
    value_block = pl.ds(value_offset, WARPGROUP_ROWS)

    def load_chunk(chunk: Array) -> None:
        stage = lax.rem(chunk, _STAGE_COUNT)
        for source, target in (
            (qkv_ref.at[chunk, :, channels.slice_queries(head)], buffers.queries),
            (qkv_ref.at[chunk, :, channels.slice_keys(head)], buffers.keys),
            (qkv_ref.at[chunk, :, channels.slice_values(head, value_offset)], buffers.values),
            (matrices_ref.at[chunk, head], buffers.matrices),
            (scales_ref.at[chunk, head], buffers.scales),
        ):
            plgpu.copy_gmem_to_smem(source, target.at[stage], buffers.loaded.at[stage])

    def scan_chunk(chunk: Array, state: Array) -> Array:
        stage = lax.rem(chunk, _STAGE_COUNT)
        plgpu.barrier_wait(buffers.loaded.at[stage])
        queries, keys, values, matrices, scales = (ref.at[stage] for ref in buffers[:5])
        solution, scores = (
            transpose_ref(matrices.at[_SOLUTION]),
            transpose_ref(matrices.at[_SCORES]),
        )

        state_bf16 = state.astype(jnp.bfloat16)
        readout = mosaic.compute_matmul(state_bf16, transpose_ref(keys))
        erasure = (0.0 - readout * _load_square(scales.at[_KEY_SCALE], 1)).astype(jnp.bfloat16)
        corrections = mosaic.compute_matmul(transpose_ref(values), solution)
        corrections = mosaic.add_matmul(corrections, erasure, solution)
        outputs = mosaic.compute_matmul(state_bf16, transpose_ref(queries))
        outputs *= _load_square(scales.at[_QUERY_SCALE], 1)
        outputs = mosaic.add_matmul(outputs, corrections.astype(jnp.bfloat16), scores)
        updates = (corrections * _load_square(scales.at[_UPDATE_SCALE], 1)).astype(jnp.bfloat16)
        state = mosaic.add_matmul(state * scales[_DECAY, CHUNK_SIZE - 1], updates, keys)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        outputs_t = plgpu.layout_cast(outputs.astype(jnp.bfloat16), plgpu.Layout.WGMMA_TRANSPOSED)
        transpose_ref(buffers.outputs)[...] = outputs_t
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffers.outputs, outputs_ref.at[chunk, :, head, value_block])
        pl.when(chunk + _STAGE_COUNT < chunk_count)(lambda: load_chunk(chunk + _STAGE_COUNT))

        @pl.when(functools.reduce(jnp.logical_or, [chunk + 1 == end for end in span_ends]))
        def save_state() -> None:
            span_index = sum((chunk >= end).astype(jnp.int32) for end in span_ends)
            states_ref[span_index, head, value_block] = state

        return state

    pl.loop(0, min(_STAGE_COUNT, chunk_count))(load_chunk)
    state = plgpu.load(state_ref.at[head, value_block], layout=WGMMA, optimized=False)
    lax.fori_loop(0, chunk_count, scan_chunk, state)
    plgpu.wait_smem_to_gmem(0)
