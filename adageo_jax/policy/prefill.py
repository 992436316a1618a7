"""The decoder's passes over a batch: text, the current frame, and history frames."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from adageo_jax.memory.geometry_encoder import ActiveMask
from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.qwen.decoder import LayerState, run_decoder
from adageo_jax.models.qwen.prefill import PrefillMetadata
from adageo_jax.ops.batching import map_slots
from adageo_jax.ops.compilation import FlatModule, compile_function
from adageo_jax.policy.state import PolicyState, StepConfig, StepInputs, StepParams
from adageo_jax.sequence.layout import SequenceLayout
from adageo_jax.sequence.tokens import (
    DecoderInputs,
    EncodedFrame,
    SlotOffsets,
    TextChunk,
    build_text_inputs,
)
from adageo_jax.sequence.window import WindowLayout

AnswerHidden = Float[Array, "batch answer width"]


def prefill_prefix(
    params: StepParams, decoder: list[LayerState], prefix: Sequence[TextChunk], hidden: AnswerHidden
) -> list[LayerState]:
    """`hidden` gives only a shape, so that prefixes and suffixes share an executable."""
    for chunk in prefix:
        inputs = _build_prefix_inputs(chunk)
        _, decoder = run_prefill(params.decoder_layers, decoder, inputs, hidden)
    return decoder


def prefill_current_frame(
    params: StepParams,
    state: PolicyState,
    frame: EncodedFrame,
    inputs: StepInputs,
    config: StepConfig,
) -> tuple[AnswerHidden, list[LayerState]]:
    """Prefills `frame` and the prompt suffix. Returns the answer's hidden states and the cache."""
    layout, grid, offsets = config.layout, config.grid.merged, state.offsets
    markers, (chunk, *later_chunks) = params.frame_markers, inputs.suffix
    passes = [_build_step_inputs(frame, markers, chunk, offsets, inputs.active_mask, layout, grid)]
    passes += [_build_suffix_inputs(chunk, offsets, layout, grid) for chunk in later_chunks]
    hidden, decoder = state.answer_hidden, state.decoder
    for decoder_inputs in passes:
        hidden, decoder = run_prefill(params.decoder_layers, decoder, decoder_inputs, hidden)
    return hidden, decoder


def prefill_history(
    params: StepParams, state: PolicyState, frames: Sequence[EncodedFrame], config: StepConfig
) -> list[LayerState]:
    if not frames:
        return state.decoder
    layout, grid = config.layout, config.grid.merged
    inputs = _build_history_inputs(list(frames), params.frame_markers, state.offsets, layout, grid)
    return run_prefill(params.decoder_layers, state.decoder, inputs, None)[1]


@compile_function(donated=["decoder"], by_layer_on_cpu=True)
def run_prefill(
    layers: tuple[FlatModule, ...],
    decoder: list[LayerState],
    inputs: DecoderInputs,
    previous_hidden: AnswerHidden | None,
) -> tuple[AnswerHidden | None, list[LayerState]]:
    """Returns the hidden states of the last tokens, or `previous_hidden` in a slot with none."""

    def run_layer(layer: FlatModule, hidden: Array, state: LayerState) -> tuple[Array, LayerState]:
        return _run_decoder_layer(layer, hidden, state, inputs.metadata)

    embeddings, residuals = inputs.tokens
    hidden, decoder = run_decoder(run_layer, layers, embeddings, decoder, residuals)
    if previous_hidden is None:
        return None, decoder
    return _slice_last_tokens(hidden, inputs.metadata.length, previous_hidden), decoder


@compile_function(donated=["state"])
def _run_decoder_layer(
    layer: FlatModule,
    hidden: Float[Array, "batch tokens width"],
    state: LayerState,
    metadata: PrefillMetadata,
) -> tuple[Float[Array, "batch tokens width"], LayerState]:
    return map_slots(layer.to_module(), hidden, state, metadata)


@compile_function()
def _slice_last_tokens(
    hidden: Float[Array, "batch tokens width"], length: Int[Array, " batch"], previous: AnswerHidden
) -> AnswerHidden:
    def slice_slot(hidden: Array, length: Array, previous: Array) -> Array:
        last_tokens = jax.lax.dynamic_slice_in_dim(hidden, length - len(previous), len(previous))
        return jnp.where(length > 0, last_tokens, previous)

    return map_slots(slice_slot, hidden, length, previous)


@compile_function()
def _build_prefix_inputs(chunk: TextChunk) -> DecoderInputs:
    return _build_for_slots(lambda chunk: build_text_inputs(chunk, 0, 0, 0), chunk)


@compile_function(static=["layout", "token_grid"])
def _build_step_inputs(
    frame: EncodedFrame,
    markers: Float[Array, "2 width"],
    suffix: TextChunk,
    offsets: SlotOffsets,
    active_mask: ActiveMask,
    layout: SequenceLayout,
    token_grid: PatchGrid,
) -> DecoderInputs:
    def build_slot(
        frame: EncodedFrame, suffix: TextChunk, offsets: SlotOffsets, active: Any
    ) -> DecoderInputs:
        return layout.build_step_inputs(frame, markers, suffix, offsets, active, token_grid)

    return _build_for_slots(build_slot, frame, suffix, offsets, active_mask)


@compile_function(static=["layout", "token_grid"])
def _build_suffix_inputs(
    chunk: TextChunk, offsets: SlotOffsets, layout: WindowLayout, token_grid: PatchGrid
) -> DecoderInputs:
    def build_slot(chunk: TextChunk, offsets: SlotOffsets) -> DecoderInputs:
        return build_text_inputs(chunk, *layout.locate_suffix(offsets, token_grid))

    return _build_for_slots(build_slot, chunk, offsets)


@compile_function(static=["layout", "token_grid"])
def _build_history_inputs(
    frames: list[EncodedFrame],
    markers: Float[Array, "2 width"],
    offsets: SlotOffsets,
    layout: WindowLayout,
    token_grid: PatchGrid,
) -> DecoderInputs:
    def build_slot(frames: list[EncodedFrame], offsets: SlotOffsets) -> DecoderInputs:
        return layout.build_history_inputs(frames, markers, offsets, token_grid)

    return _build_for_slots(build_slot, frames, offsets)


def _build_for_slots(build_slot: Callable[..., DecoderInputs], *batched: Any) -> DecoderInputs:
    """Casts metadata to int32: weakly typed Python integers would recompile the decoder."""
    tokens, metadata = map_slots(build_slot, *batched)
    return DecoderInputs(tokens, jax.tree.map(lambda x: jnp.asarray(x, jnp.int32), metadata))
