"""The stream layout's forward pass over a chunk.

Every chunk recomputes the text, so that each action's gradient reaches it. The carry is an input,
and so has no gradient: the delta net's state, and the keys and values of the last few frames.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from adageo_jax.core.errors import InputError
from adageo_jax.memory import geometry_encoder, segments
from adageo_jax.memory.rule import GeometryKVCache, Rule
from adageo_jax.memory.rules import get_rule_class
from adageo_jax.models.navigator import Navigator
from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.qwen.decoder import DecoderLayer, initialize_layer_state
from adageo_jax.models.qwen.gated_attention import AttentionState
from adageo_jax.ops.batching import add_batch_axis, remove_batch_axis
from adageo_jax.ops.buffers import write_rows
from adageo_jax.ops.differentiable_attention import compute_masked_attention
from adageo_jax.policy.state import create_retention_rule
from adageo_jax.sequence.tokens import SlotOffsets, compute_position_ids
from adageo_jax.train.features import EncoderFeatures, encode_vision_patches, map_encoders
from adageo_jax.train.forward import ForwardOutput, ForwardPass, HiddenStates, create_metadata
from adageo_jax.train.input_pipeline.batch import Pixels, get_patch_grid
from adageo_jax.train.input_pipeline.stream import Chunk
from adageo_jax.train.parameters import Weights

_TRAINABLE_RULES = ("navigation", "window", "full")  # rules that compile once for all frames


class StreamForwardPass(ForwardPass):
    def __call__(
        self, model: Navigator, batch: Chunk, features: EncoderFeatures, carry: Any
    ) -> ForwardOutput:
        offsets = batch.start_step, batch.text_length
        frames, hidden, carry = self._run_model(model, batch, features, carry, offsets)
        slot_count, frame_count, answer_length = np.shape(batch.labels)
        frame_states = hidden.frames.reshape(slot_count, frame_count, -1, hidden.frames.shape[-1])
        return ForwardOutput(frame_states[:, :, -answer_length:], hidden.text, frames, carry)

    def compute_features(
        self, geometry_cache: Any, trained: Weights, frozen: Weights, batch: Chunk
    ) -> tuple[EncoderFeatures, Any]:
        """Encodes a chunk without gradients, evicting after each frame as inference does."""
        partition, weights = self.partition, trained | frozen

        def encode_slot(weights: Weights, slot: Any) -> tuple[EncoderFeatures, Any]:
            pixels, start_step, segment_mask, token_embeddings, cache = slot
            model = partition.create_model(partition.cast_parameters(weights))
            patches, levels = encode_vision_patches(partition, model, pixels), dict[int, Array]()
            if model.geometry:
                empty_cache = self._initialize_geometry_cache(pixels)
                reset_at_start = functools.partial(jnp.where, start_step == 0)
                cache = jax.tree.map(reset_at_start, empty_cache, cache)
                rule = self._create_rule(pixels)
                heads = rule.vggt_heads(rule.settings)
                params = geometry_encoder.create_geometry_params(model.geometry, heads)
                with jax.default_matmul_precision("highest"):
                    embeddings = segments.compute_segment_embeddings(segment_mask, token_embeddings)
                    directions = segments.compute_segment_directions(embeddings)
                encode_frame = functools.partial(_encode_frame, params, rule, directions)
                cache, levels = jax.lax.scan(encode_frame, cache, pixels.geometry)
            return EncoderFeatures(patches, levels), cache

        token_embeddings = weights["embedding"][batch.instruction_ids].astype(partition.dtype)
        slots = batch.pixels, batch.start_step, batch.segment_mask, token_embeddings, geometry_cache
        return map_encoders(partition, self.mesh, encode_slot, weights, slots)

    def initialize_slots(self, batch: Chunk) -> tuple[Any, Any]:
        partition, slot_count = self.partition, len(batch.pixels.vision)
        decoder = partition.config.decoder
        capacity = self._count_ring_rows(get_patch_grid(batch.pixels, partition.config).merged)
        states = [
            initialize_layer_state(decoder, kind, capacity, 1, partition.dtype)
            for kind in decoder.layers[: partition.pattern_length]
        ]
        carry = jax.tree.map(lambda x: jnp.stack([x] * partition.repeat_count), states)
        slot = self._initialize_geometry_cache(batch.pixels), carry
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (slot_count, *x.shape)), slot)

    def _get_vggt_heads(self) -> frozenset[str]:
        memory = self.partition.settings.memory
        if memory.kind not in _TRAINABLE_RULES:
            raise InputError(
                f"the stream layout trains with memory.kind {', '.join(_TRAINABLE_RULES)}, not "
                f"with {memory.kind}; the checkpoint can then run with any"
            )
        return get_rule_class(memory).vggt_heads(memory)

    def _run_layer(
        self, grid: PatchGrid, layer: DecoderLayer, hidden: HiddenStates, carry: Any, offsets: Any
    ) -> tuple[HiddenStates, Any]:
        """Runs one layer. Its KV cache holds the padded text, earlier frames, then the chunk."""
        (start_step, text_length), layout = offsets, self.sequence_layout
        span, ring_rows = layout.get_span(grid), self._count_ring_rows(grid)
        text_rows, frame_rows = len(hidden.text), len(hidden.frames)
        chunk_start, decoder = text_rows + ring_rows, self.partition.config.decoder
        capacity = chunk_start + frame_rows
        state = initialize_layer_state(decoder, layer.kind, capacity, 1, self.partition.dtype)
        text_positions = compute_position_ids(0, grid, text_rows)
        text, state = layer(hidden.text, state, create_metadata(text_positions, 0, text_length))

        def restore_carry(current: Array, previous: Array) -> Array:
            start = text_rows if isinstance(state, AttentionState) else 0
            return jnp.where(start_step, write_rows(current, previous, start), current)

        def is_visible(query: Int[Array, "_ 1"], key: Int[Array, " _"]) -> Bool[Array, "_ _"]:
            oldest = text_rows + jnp.maximum(query // span * span, ring_rows - start_step * span)
            return (key < text_length) | (key >= oldest) & (key <= chunk_start + query)

        def attend(queries: Array, keys: Array, values: Array, *_: Any, **__: Any) -> Array:
            return compute_masked_attention(queries, keys, values, is_visible)

        def compute_positions(step_index: Array) -> Array:
            return layout.compute_frame_positions(SlotOffsets(step_index, text_length), grid)

        positions = jax.vmap(compute_positions)(start_step + jnp.arange(frame_rows // span))
        metadata = create_metadata(positions.reshape(-1, 3), chunk_start, frame_rows, attend)
        frames, state = layer(hidden.frames, jax.tree.map(restore_carry, state, carry), metadata)
        next_carry = jax.tree.map(lambda new, old: new[len(new) - len(old) :], state, carry)
        return HiddenStates(frames, text), next_carry

    def _initialize_geometry_cache(self, pixels: Pixels) -> GeometryKVCache | None:
        """One slot's cache, with the capacity for an episode's last frame."""
        if (geometry := self.partition.config.geometry) is None:
            return None
        width, rule = geometry.vggt.aggregator.width, self._create_rule(pixels)
        return rule.empty_memory(width, self.partition.dtype, rule.max_frames - 1)

    def _create_rule(self, pixels: Pixels) -> Rule:
        config, settings = self.partition.config, self.partition.settings
        return create_retention_rule(config, settings, get_patch_grid(pixels, config))

    def _count_ring_rows(self, grid: PatchGrid) -> int:
        """The number of tokens from earlier frames that a frame attends to."""
        return (self.partition.training.stream.frames - 1) * self.sequence_layout.get_span(grid)


def _encode_frame(
    params: geometry_encoder.GeometryParams,
    rule: Rule,
    directions: Float[Array, "segments width"],
    cache: GeometryKVCache,
    rgb: UInt8[Array, "height width 3"],
) -> tuple[GeometryKVCache, dict[int, Array]]:
    """Runs inference's geometry step with batch size 1."""
    cache, rgb, directions = add_batch_axis((cache, rgb, directions))
    output, cache = geometry_encoder.encode_geometry(params, cache, rgb, None, rule)
    is_observed = [rule.observes(0)]
    cache, is_finite = geometry_encoder.update_geometry_cache(
        params, cache, output, directions, None, is_observed, rule
    )
    # Propagate NaN to the loss; otherwise the cache would silently retain arbitrary entries.
    all_finite = jnp.array(list(is_finite.values()), bool).all()
    levels = jax.tree.map(lambda level: jnp.where(all_finite, level, jnp.nan), output.fused_levels)
    return remove_batch_axis((cache, levels))
