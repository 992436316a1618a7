"""Pure functions that create a batch's state and start an episode in one of its slots."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Int

from adageo_jax.memory.kv_cache import LayerKVCache, expand_cache
from adageo_jax.memory.rule import wrap_plugin_errors
from adageo_jax.models.qwen.decoder import LayerState, initialize_layer_state
from adageo_jax.ops.batching import map_slots
from adageo_jax.ops.buffers import write_rows
from adageo_jax.ops.compilation import compile_function
from adageo_jax.policy.prefill import prefill_prefix
from adageo_jax.policy.state import PolicyState, PromptInputs, StepConfig, StepParams
from adageo_jax.sequence.prompt import MAX_SEGMENTS
from adageo_jax.sequence.tokens import SlotOffsets


def initialize_state(config: StepConfig, batch_size: int, step_index: int = 0) -> PolicyState:
    """Creates empty slots, with the geometry cache capacities for `step_index`."""
    with wrap_plugin_errors(config.settings.memory):
        return _initialize_state(config, batch_size, step_index)


def prefill_slot(
    params: StepParams,
    state: PolicyState,
    prompt: PromptInputs,
    slot_index: Int[ArrayLike, ""],
    config: StepConfig,
) -> PolicyState:
    """Starts an episode in a slot that is new or that `reset_slot` has emptied."""
    batch_size, *answer_shape = state.answer_hidden.shape
    hidden: Any = np.zeros((1, *answer_shape), state.answer_hidden.dtype)
    if batch_size == 1:
        decoder = prefill_prefix(params, state.decoder, prompt.prefix, hidden)
    else:
        slot_decoder = prefill_prefix(params, _initialize_decoder(config), prompt.prefix, hidden)
        decoder = _write_slot(state.decoder, slot_decoder, slot_index)
    prefix_length, segment_directions = _write_slot(
        (state.offsets.prefix_length, state.segment_directions),
        (prompt.prefix_length, prompt.segment_directions),
        slot_index,
    )
    offsets = state.offsets._replace(prefix_length=prefix_length)
    return state._replace(decoder=decoder, offsets=offsets, segment_directions=segment_directions)


@compile_function(static=["config"], donated=["state"])
def reset_slot(
    state: PolicyState, slot_index: Int[ArrayLike, ""], config: StepConfig
) -> PolicyState:
    def pad_like(empty: jax.Array, buffer: jax.Array) -> jax.Array:
        """Pads `empty` to the shape of `buffer`, since the geometry cache may have grown."""
        padding = [(0, int(size)) for size in np.subtract(buffer.shape, empty.shape)]
        return jnp.pad(empty, [(0, 0), *padding[1:]]).astype(buffer.dtype)

    empty_slot = jax.tree.map(pad_like, initialize_state(config, 1), state)
    return _write_slot(state, empty_slot, slot_index)


@compile_function(static=["capacity"])
def expand_layer_cache(layer: LayerKVCache, capacity: int) -> LayerKVCache:
    return map_slots(functools.partial(expand_cache, capacity=capacity), layer)


@compile_function(static=["config", "batch_size", "step_index"])
def _initialize_state(config: StepConfig, batch_size: int, step_index: int) -> PolicyState:
    model, dtype, zero = config.model, config.settings.dtype, jnp.zeros((), jnp.int32)
    geometry_cache = segment_directions = None
    if model.geometry and config.rule:
        width = model.geometry.vggt.aggregator.width
        geometry_cache = config.rule.empty_memory(width, jnp.dtype(dtype), step_index)
        token_capacity, _ = config.layout.get_cache_shape(config.grid.merged)
        segment_capacity = min(MAX_SEGMENTS, token_capacity)
        segment_directions = jnp.zeros((segment_capacity, model.decoder.width), jnp.float32)
    slot = PolicyState(
        decoder=jax.tree.map(lambda x: x[0], _initialize_decoder(config)),
        offsets=SlotOffsets(zero, zero),
        answer_hidden=jnp.zeros((config.answer_length, model.decoder.width), dtype),
        geometry_cache=geometry_cache,
        segment_directions=segment_directions,
    )
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (batch_size, *jnp.shape(x))), slot)


@compile_function(static=["config"])
def _initialize_decoder(config: StepConfig) -> list[LayerState]:
    """Creates each decoder layer's empty state, with a batch axis of size 1."""
    decoder, shape = config.model.decoder, config.layout.get_cache_shape(config.grid.merged)
    dtype = config.settings.dtype
    states = [initialize_layer_state(decoder, kind, *shape, dtype) for kind in decoder.layers]
    return jax.tree.map(lambda x: x[None], states)


@compile_function(donated=["batch"])
def _write_slot(batch: Any, slot: Any, slot_index: Int[ArrayLike, ""]) -> Any:
    """Padding in `slot` that exceeds the capacity of `batch` is dropped."""

    def write_array(buffer: jax.Array, value: jax.Array) -> jax.Array:
        return write_rows(buffer, value[tuple(map(slice, buffer.shape))], slot_index)

    return jax.tree.map(write_array, batch, slot)
