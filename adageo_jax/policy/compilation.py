"""Compiles an episode's executables ahead of time, and enables the persistent cache."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from adageo_jax.memory.rule import wrap_plugin_errors
from adageo_jax.ops.compilation import RecordedCall, record_calls
from adageo_jax.policy.slots import initialize_state, prefill_slot, reset_slot
from adageo_jax.policy.state import PromptInputs, StepConfig, StepInputs, StepParams
from adageo_jax.policy.step import run_step
from adageo_jax.sequence.prompt import MAX_SEGMENTS
from adageo_jax.sequence.tokens import TEXT_CHUNK_SIZE, EncodedFrame, TextChunk


def compile_episode(params: StepParams, config: StepConfig, frames_shape: tuple[int, ...]) -> None:
    """Compiles for every history size and instruction length, so that no later step compiles."""
    layout, batch_size = config.layout, frames_shape[0]
    history_sizes = set(map(layout.count_uncached_frames, range(1, config.settings.max_steps)))
    suffix_length = layout.max_suffix_length
    with record_calls() as calls:
        state = initialize_state(config, batch_size)
        if batch_size > 1:
            state = reset_slot(state, np.int32(0), config)
        state = prefill_slot(params, state, _create_abstract_prompt(config), np.int32(0), config)
        for history_size in sorted(history_sizes | {0}):
            inputs = create_abstract_inputs(config, frames_shape, history_size, suffix_length)
            state, _ = run_step(params, state, inputs._replace(suffix=inputs.suffix[:2]), config)
    compile_calls(calls)


def compile_calls(calls: Iterable[RecordedCall]) -> list[jax.stages.Compiled]:
    """Compiles `calls` in parallel. Later calls with the same signatures hit jit's cache."""
    device = jax.config.values["jax_default_device"]

    def compile_lowered(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        # JAX caches the result under this thread's settings, which must equal the caller's.
        with jax.default_device(device), jax.enable_x64(False):
            return lowered.compile()

    # The modules share an MLIR context. Lowering one while another compiles can crash.
    modules = [call.traced.lower() for call in calls]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_lowered, modules))


def create_abstract_inputs(
    config: StepConfig, frames_shape: tuple[int, ...], history_size: int, suffix_length: int
) -> StepInputs:
    """The shapes of a first step's inputs, with `history_size` frames to prefill after it."""
    batch_size, chunk_size = frames_shape[0], config.layout.suffix_chunk_size
    image_shape = batch_size, config.grid.merged.cells, config.model.decoder.width
    image: Any = jax.ShapeDtypeStruct(image_shape, config.settings.dtype)
    branches = config.model.geometry.fusion if config.model.geometry else ()
    with wrap_plugin_errors(config.settings.memory):
        observes = bool(config.rule and config.rule.observes(0))
    frames: Any = jax.ShapeDtypeStruct(frames_shape, np.uint8)
    return StepInputs(
        frames,
        [_create_abstract_chunk(config, batch_size, chunk_size)] * -(-suffix_length // chunk_size),
        active_mask=np.ones(batch_size, bool) if batch_size > 1 else None,
        observes=[observes],
        history=[EncodedFrame(image, {branch.layer: image for branch in branches})] * history_size,
    )


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has already chosen its directory.

    Multi-process runs skip the cache. Only process 0 writes it, so hosts without a shared home
    directory would compile different programs, and could deadlock in autotuning.
    """
    is_multiprocess = jax.distributed.is_initialized() and jax.process_count() > 1
    if is_multiprocess or jax.config.values["jax_compilation_cache_dir"]:
        return
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    compilation_cache.set_cache_dir(str(root / "adageo"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX may have already initialized without a cache


def _create_abstract_prompt(config: StepConfig) -> PromptInputs:
    shape = 1, MAX_SEGMENTS, config.model.decoder.width
    directions: Any = jax.ShapeDtypeStruct(shape, np.float32)
    prefix = [_create_abstract_chunk(config, 1, TEXT_CHUNK_SIZE)]
    return PromptInputs(prefix, np.zeros(1, np.int32), directions if config.rule else None)


def _create_abstract_chunk(config: StepConfig, batch_size: int, size: int) -> TextChunk:
    shape = batch_size, size, config.model.decoder.width
    embeddings: Any = jax.ShapeDtypeStruct(shape, config.settings.dtype)
    return TextChunk(embeddings, *np.zeros((2, batch_size), np.int32))
