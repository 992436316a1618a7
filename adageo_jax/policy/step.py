"""The policy step as pure batched functions, which donate their `state` argument.

They only pass arrays between compiled functions, so each runs from Python, under `jax.jit` and
under `record_calls`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt8

from adageo_jax.memory import geometry_encoder
from adageo_jax.memory.geometry_encoder import ActiveMask, GeometryOutput
from adageo_jax.memory.rule import wrap_plugin_errors
from adageo_jax.models.fusion import compute_fusion_residuals
from adageo_jax.models.patches import PatchGrid
from adageo_jax.ops.batching import map_slots, select_if_active
from adageo_jax.ops.compilation import FlatModule, compile_function
from adageo_jax.ops.linear_algebra import compute_einsum
from adageo_jax.ops.resize import resize_bicubic
from adageo_jax.policy import prefill
from adageo_jax.policy.state import PolicyState, StepConfig, StepInputs, StepOutput, StepParams
from adageo_jax.sequence.action_codec import ActionCodec
from adageo_jax.sequence.tokens import EncodedFrame, SlotOffsets


def run_step(
    params: StepParams, state: PolicyState, inputs: StepInputs, config: StepConfig
) -> tuple[PolicyState, StepOutput]:
    """The two stages are separate executables, so that actions do not wait for cache updates."""
    state, output, geometry_output = compute_action_logits(params, state, inputs, config)
    state, signals_finite = prepare_next_step(params, state, inputs, geometry_output, config)
    return state, output._replace(signals_finite=signals_finite)


def compute_action_logits(
    params: StepParams, state: PolicyState, inputs: StepInputs, config: StepConfig
) -> tuple[PolicyState, StepOutput, GeometryOutput | None]:
    """Encodes the frames and runs the decoder on them. `prepare_next_step` must follow."""
    towers = config.model.vision, config.model.geometry and config.model.geometry.vggt
    patch_sizes = tuple(tower.patch_size for tower in towers if tower)
    pixels = resize_frames(inputs.frames, config.grid, patch_sizes)
    frame = EncodedFrame(run_vision_tower(params.vision, pixels[0], config.settings.dtype), {})

    geometry_cache, geometry_output = state.geometry_cache, None
    if params.geometry and geometry_cache and config.rule:
        with wrap_plugin_errors(config.settings.memory):
            geometry_output, geometry_cache = geometry_encoder.encode_geometry(
                params.geometry, geometry_cache, pixels[1], inputs.active_mask, config.rule
            )
        residuals = run_fusion(params.geometry.fusion, geometry_output.fused_levels)
        frame = frame._replace(residuals=residuals)

    answer_hidden, decoder = prefill.prefill_current_frame(params, state, frame, inputs, config)
    head = params.final_norm, params.action_rows
    actions, logprobs, logits = select_actions(head, answer_hidden, inputs.rng_key, config.codec)
    offsets, answer_hidden = _advance_offsets(
        state.offsets, state.answer_hidden, answer_hidden, inputs.active_mask
    )
    state = PolicyState(decoder, offsets, answer_hidden, geometry_cache, state.segment_directions)
    return state, StepOutput(actions, logprobs, logits, frame), geometry_output


def prepare_next_step(
    params: StepParams,
    state: PolicyState,
    inputs: StepInputs,
    geometry_output: GeometryOutput | None,
    config: StepConfig,
) -> tuple[PolicyState, dict[str, Bool[Array, " batch"]]]:
    """Evicts and prefills `inputs.history`. Also returns which signals are finite."""
    geometry_cache, signals_finite = state.geometry_cache, dict[str, Any]()
    if params.geometry and geometry_cache and geometry_output and config.rule:
        with wrap_plugin_errors(config.settings.memory):
            geometry_cache, signals_finite = geometry_encoder.update_geometry_cache(
                params.geometry,
                geometry_cache,
                geometry_output,
                state.segment_directions,
                inputs.active_mask,
                inputs.observes,
                config.rule,
            )
    decoder = prefill.prefill_history(params, state, inputs.history, config)
    return state._replace(decoder=decoder, geometry_cache=geometry_cache), signals_finite


@compile_function(static=["grid", "patch_sizes"])
def resize_frames(
    frames: UInt8[Array, "batch height width 3"], grid: PatchGrid, patch_sizes: tuple[int, ...]
) -> list[UInt8[Array, "batch _ _ 3"]]:
    """Resizes on the device, because the host would take about 3 ms per frame."""
    sizes = [(grid.rows * patch_size, grid.columns * patch_size) for patch_size in patch_sizes]
    return map_slots(lambda frame: [resize_bicubic(frame, size) for size in sizes], frames)


@compile_function(static=["dtype"])
def run_vision_tower(
    tower: FlatModule, pixels: UInt8[Array, "batch height width 3"], dtype: str
) -> Float[Array, "batch image_tokens width"]:
    return map_slots(functools.partial(tower.to_module(), dtype=dtype), pixels)


@compile_function()
def run_fusion(
    branches: FlatModule, levels: dict[int, Float[Array, "batch rows columns level_width"]]
) -> dict[int, Float[Array, "batch image_tokens width"]]:
    return map_slots(functools.partial(compute_fusion_residuals, branches.to_module()), levels)


@compile_function()
def normalize_answer(
    final_norm: FlatModule, hidden: Float[Array, "batch answer width"]
) -> Float[Array, "batch answer width"]:
    return final_norm.to_module()(hidden.astype(jnp.float32))


@compile_function(static=["codec"])
def select_actions(
    head: tuple[FlatModule, Float[Array, "logits width"]],
    answer_hidden: Float[Array, "batch answer width"],
    rng_key: Array | None,
    codec: ActionCodec,
) -> tuple[Array, Array, Array]:
    (final_norm, action_rows), (positions, _) = head, codec.get_logit_indices()
    hidden = normalize_answer(final_norm, answer_hidden)[:, positions]
    logits = compute_einsum("bld,ld->bl", hidden, action_rows)
    return codec.select_actions(logits, rng_key), codec.compute_logprobs(logits), logits


@compile_function()
def _advance_offsets(
    offsets: SlotOffsets, previous_hidden: Array, answer_hidden: Array, active_mask: ActiveMask
) -> tuple[SlotOffsets, Array]:
    new_values = offsets._replace(step_index=offsets.step_index + 1), answer_hidden
    return jax.vmap(select_if_active)(active_mask, new_values, (offsets, previous_hidden))
