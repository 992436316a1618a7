"""Estimates per-slot memory, and the batch sizes that fit in memory and raise throughput."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil

from adageo_jax.core.errors import InputError
from adageo_jax.ops.compilation import record_calls
from adageo_jax.ops.target import get_default_device
from adageo_jax.policy.slots import initialize_state
from adageo_jax.policy.state import PolicyState, StepConfig, StepParams
from adageo_jax.sequence.window import HISTORY_LENGTH

MAX_BATCH_SIZE = 32
MIN_BATCH_SIZE = 8  # a smaller batch gains less than `vmap` and empty slots cost
# The FLOPs at which a batched step takes several times as long as its dispatch.
_CPU_BATCH_FLOPS, _ACCELERATOR_BATCH_FLOPS = 1e9, 1e12
_FLOPS_PER_STATE_BYTE = 25  # FLOPs in the time to read one byte; a step reads entire caches
_RESERVED_BYTES = 2**29  # for executables and fragmentation


class SlotBytes(NamedTuple):
    state: int  # device bytes at the last step
    decoder_state: int  # the part of `state` that is duplicated while a slot is prefilled
    activations: int  # temporary device bytes during a step
    history: int  # host bytes of the frame history at the last step


@functools.lru_cache(16)
def estimate_slot_bytes(config: StepConfig) -> SlotBytes:
    """`activations` is a loose upper bound, since the exact size requires compilation."""
    with record_calls():
        state = initialize_state(config, 1, config.settings.max_steps - 1)
    model, item_size = config.model, jnp.dtype(config.settings.dtype).itemsize
    decoder, image_tokens = model.decoder, config.grid.merged.cells
    branch_count = len(model.geometry.fusion) if model.geometry else 0
    frame_bytes = (1 + branch_count) * image_tokens * decoder.width * item_size
    frame_count = HISTORY_LENGTH if config.layout.uses_history else 2

    # The delta rule's intermediates are float32.
    token_bytes = 3 * decoder.mlp_width * item_size + 4 * decoder.delta_net.channels * 4
    activations = frame_count * (2 * frame_bytes + image_tokens * token_bytes)
    if model.geometry and config.rule and state.geometry_cache:
        vggt = model.geometry.vggt
        level_bytes = config.rule.frame_tokens * vggt.level_width * item_size
        pixel_count = config.grid.cells * vggt.patch_size**2
        activations += 2 * vggt.aggregator.depth * level_bytes  # new entries and level outputs
        activations += pixel_count * vggt.dense_heads.width * 4
        if not config.rule.appends_before_evicting:
            activations += 2 * max(map(count_bytes, state.geometry_cache.layers))
    history = frame_bytes * config.settings.max_steps * config.layout.uses_history
    return SlotBytes(count_bytes(state), count_bytes(state.decoder), activations, history)


class MemoryPool(NamedTuple):
    name: str
    free_bytes: int
    slot_bytes: int
    slot_capacity: int


def find_limiting_pool(config: StepConfig, replica_count: int = 1) -> MemoryPool:
    """Returns the pool that fits fewer slots: device memory, or a replica's part of host memory."""
    slot = estimate_slot_bytes(config)

    def create_pool(name: str, free_bytes: int, slot_bytes: int) -> MemoryPool:
        slot_capacity = _count_fitting(free_bytes - slot.decoder_state, slot_bytes)
        return MemoryPool(name, free_bytes, slot_bytes, slot_capacity)

    host_bytes = psutil.virtual_memory().available // replica_count
    if (device_bytes := _get_free_bytes(get_default_device())) is None:
        return create_pool("host", host_bytes, slot.state + slot.activations + slot.history)
    device_pool = create_pool("device", device_bytes, slot.state + slot.activations)
    host_pool = create_pool("host", host_bytes, slot.history)
    return min(device_pool, host_pool, key=lambda pool: pool.slot_capacity)


def count_fitting_episodes(
    episode_bytes: int, device: jax.Device | None, replica_count: int
) -> int:
    """Counts unbatched episodes. Each, with its simulator, also needs `episode_bytes` of RAM."""
    free_bytes = psutil.virtual_memory().available // replica_count
    if (device_bytes := _get_free_bytes(device or get_default_device())) is not None:
        free_bytes = min(free_bytes, device_bytes)
    return _count_fitting(free_bytes, episode_bytes)


def validate_batch_size(config: StepConfig, batch_size: int) -> None:
    """Raises before anything is allocated if the batch does not fit the memory that is free now."""
    pool = find_limiting_pool(config)
    if batch_size > pool.slot_capacity:
        raise InputError(
            f"a batch of {batch_size} does not fit: each episode needs "
            f"{pool.slot_bytes / 2**20:,.0f} MiB of {pool.name} memory, and "
            f"{pool.free_bytes / 2**20:,.0f} MiB are free. The largest batch that fits is "
            f"{pool.slot_capacity}; a smaller memory.budget or max_steps allows more"
        )


def estimate_efficient_batch_size(params: StepParams, config: StepConfig) -> int:
    """The batch size above which a step's arithmetic outweighs its dispatch overhead."""
    is_cpu = get_default_device().platform == "cpu"
    batch_flops = _CPU_BATCH_FLOPS if is_cpu else _ACCELERATOR_BATCH_FLOPS
    state_flops = _FLOPS_PER_STATE_BYTE * estimate_slot_bytes(config).state
    batch_size = int(batch_flops // (state_flops + _estimate_step_flops(params, config)))
    return min(batch_size, MAX_BATCH_SIZE) if batch_size >= MIN_BATCH_SIZE else 1


def _estimate_step_flops(params: StepParams, config: StepConfig) -> int:
    """One slot's matmul FLOPs. In a window batch, every slot prefills its complete history."""
    frame_count = HISTORY_LENGTH if config.layout.uses_history else 1
    token_count = frame_count * config.grid.merged.cells + config.layout.suffix_chunk_size
    decoder_flops = 2 * token_count * _count_elements(params.decoder_layers)
    encoder_flops = 2 * config.grid.cells * _count_elements((params.vision, params.geometry))
    return decoder_flops + encoder_flops


def _count_elements(arrays: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(arrays))


def validate_fork_size(state: PolicyState) -> None:
    [device] = state.answer_hidden.devices()
    free_bytes = _get_free_bytes(device) or psutil.virtual_memory().available
    if (state_bytes := count_bytes(state)) > free_bytes:
        raise InputError(
            f"a fork does not fit: it needs {state_bytes / 2**20:,.0f} MiB, "
            f"and {free_bytes / 2**20:,.0f} MiB are free"
        )


def _count_fitting(free_bytes: int, item_bytes: int) -> int:
    return max(free_bytes - _RESERVED_BYTES, 0) // max(item_bytes, 1)


def _get_free_bytes(device: jax.Device) -> int | None:
    """Returns the device's free bytes, or None for a CPU, which uses host memory."""
    statistics = device.memory_stats()
    return statistics["bytes_limit"] - statistics["bytes_in_use"] if statistics else None


def count_bytes(arrays: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))
