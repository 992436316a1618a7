"""Sets an episode's state to that of a late step, with a full KV cache and a full window."""

from typing import Any

import jax
import numpy as np

from adageo_jax.bench.random_checkpoint import create_random_array
from adageo_jax.core.errors import InputError
from adageo_jax.memory.ghost import Ghost
from adageo_jax.memory.infinite_vggt import InfiniteVggt
from adageo_jax.memory.inspection import fetch_slot_metadata
from adageo_jax.memory.kv_cache import KVEntries
from adageo_jax.memory.rule import BudgetedRule, GeometryKVCache, Rule
from adageo_jax.memory.rules import Full
from adageo_jax.policy.episode import PolicyEpisode
from adageo_jax.policy.prefill import prefill_history
from adageo_jax.policy.runner import BatchRunner
from adageo_jax.sequence.window import HISTORY_LENGTH

MIN_FRAME_COUNT = 8 * HISTORY_LENGTH + 1


def count_frames_to_fill(rule: Rule | None) -> int:
    """Returns a frame count after which every layer has evicted, equal to 1 modulo the cycle."""
    if rule is None or isinstance(rule, Full):
        return MIN_FRAME_COUNT
    frame_count = max(count_retained_entries(rule, rule.max_frames)) // rule.frame_tokens + 1
    return max(MIN_FRAME_COUNT, -(-frame_count // HISTORY_LENGTH) * HISTORY_LENGTH + 1)


def count_retained_entries(rule: Rule, frame_count: int) -> list[int]:
    """Returns each layer's cache length after `frame_count` frames."""
    if isinstance(rule, BudgetedRule):
        max_lengths = rule.budgets()
    elif isinstance(rule, InfiniteVggt):
        max_lengths = [rule.settings.budget // rule.layer_count] * rule.layer_count
    elif isinstance(rule, Ghost):
        max_lengths = rule.capacities(frame_count)
    elif isinstance(rule, Full):
        max_lengths = [rule.episode_tokens] * rule.layer_count
    else:
        raise InputError(
            f"cannot compute the full cache size of memory.kind={rule.settings.kind}, which is "
            "not a BudgetedRule; time it with `adageo replay`"
        )
    return [min(length, frame_count * rule.frame_tokens) for length in max_lengths]


def count_attended_entries(rule: Rule, frame_index: int) -> list[int]:
    """Returns the keys attended per layer. GHOST and InfiniteVGGT evict before attention."""
    if isinstance(rule, Ghost | InfiniteVggt):
        return count_retained_entries(rule, frame_index + 1)
    return [length + rule.frame_tokens for length in count_retained_entries(rule, frame_index)]


def fill_episode(episode: PolicyEpisode, frame_count: int) -> None:
    """Repeats the frame of a one-step `episode`, to reach the state after `frame_count` steps."""
    runner = _get_runner(episode)
    state, rule = runner.state, runner.config.rule
    runner.step_counts[0] = frame_count
    runner.history.frames[0] *= frame_count
    offsets = state.offsets._replace(step_index=_put_on_device(np.array([frame_count], np.int32)))
    cache = state.geometry_cache
    if rule and cache:
        slot = fetch_slot_metadata(cache, 0)
        jax.tree.map(lambda buffer: buffer.delete(), cache)  # two caches may not fit
        full_slot = create_full_cache(rule, slot, frame_count)
        cache = _put_on_device(jax.tree.map(lambda x: x[None], full_slot))
    runner.state = state = state._replace(offsets=offsets, geometry_cache=cache)
    # Matmuls on the zeros of an empty cache would run faster than on real values.
    if indices := runner.config.layout.select_history_frames(frame_count, HISTORY_LENGTH - 1):
        history = runner.history.gather_frames([indices])
        decoder = prefill_history(runner.engine.params, state, history, runner.config)
        runner.state = state._replace(decoder=decoder)
    wait_for_step(episode)


def create_full_cache(rule: Rule, cache: GeometryKVCache, frame_count: int) -> GeometryKVCache:
    """Returns host arrays with random keys and values. Each frame has frame 0's rule state.

    Of the entries in `cache`, only the shapes are used.
    """
    layers, lengths = [], count_retained_entries(rule, frame_count)
    for index, (layer, length) in enumerate(zip(cache.layers, lengths, strict=True)):
        keys, _, ids = layer.tokens
        key_rows, id_rows = keys.shape[0], ids.shape[0]
        if isinstance(rule, Full):
            key_rows = id_rows = rule.capacities(frame_count)[index]
        shape = key_rows, keys.shape[1]
        entries: Any = (
            create_random_array(shape, keys.dtype, 1, index),
            create_random_array(shape, keys.dtype, 1, ~index),
            np.broadcast_to(np.arange(id_rows, dtype=np.int32), (*ids.shape[1:], id_rows)).T.copy(),
        )
        cache_length: Any = np.asarray(length, np.int32)
        layers.append(layer._replace(tokens=KVEntries(*entries), filled=cache_length))

    def repeat_first_frame(leaf: Any) -> Any:
        values = np.array(leaf)
        if values.shape[:1] == (rule.max_frames,):
            values[:frame_count] = values[0]
        return values

    frame_index: Any = np.asarray(frame_count, np.int32)
    notes = jax.tree.map(repeat_first_frame, cache.notes)
    return cache._replace(layers=tuple(layers), frame=frame_index, notes=notes)


def wait_for_step(episode: PolicyEpisode) -> None:
    """Blocks until the device has also finished `prepare_next_step`."""
    state = _get_runner(episode).state
    # Wait on one output of each of the last two executables; waiting on all buffers is slower.
    jax.block_until_ready((state.geometry_cache and state.geometry_cache.frame, state.decoder[-1]))


def _get_runner(episode: PolicyEpisode) -> BatchRunner:
    runner = episode._batch._runner
    assert runner is not None
    return runner


def _put_on_device(arrays: Any) -> Any:
    return jax.block_until_ready(jax.device_put(arrays, may_alias=False))
