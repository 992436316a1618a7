"""The geometry part of a step: VGGT's forward pass with its KV cache, followed by eviction.

Arrays have a leading batch axis, and the rule's hooks run per slot. An `active_mask` of None
means that all slots are active. The cache of an inactive slot keeps its contents.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from adageo_jax.memory.frame import Frame, GeometryFeatures
from adageo_jax.memory.kv_cache import KVEntries, LayerKVCache
from adageo_jax.memory.rule import GeometryKVCache, Rule
from adageo_jax.models.config import GeometryConfig
from adageo_jax.models.navigator import Geometry
from adageo_jax.models.vggt.aggregator import embed_frame, run_aggregator, run_level
from adageo_jax.models.vggt.config import VggtConfig
from adageo_jax.ops.attention import compute_attention
from adageo_jax.ops.batching import map_slots, select_if_active
from adageo_jax.ops.compilation import FlatModule, compile_function, flatten_module
from adageo_jax.ops.rotary import Rotation

ActiveMask = Bool[ArrayLike, " batch"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GeometryParams:
    dino: FlatModule
    special_tokens: Float[Array, "2 special_tokens width"]
    levels: tuple[FlatModule, ...]  # the aggregator's pairs of blocks
    fusion: FlatModule
    signal_modules: FlatModule  # the rule's VGGT heads by name, and the first fusion branch
    config: GeometryConfig = dataclasses.field(metadata={"static": True})


class GeometryOutput(NamedTuple):
    """The outputs of VGGT's forward pass that fusion and eviction use."""

    pixels: UInt8[Array, "batch height width 3"]
    patches: Float[Array, "batch rows columns width"]
    fused_levels: dict[int, Float[Array, "batch rows columns level_width"]]
    features: GeometryFeatures
    new_entries: list[KVEntries]  # per layer; already appended to the cache


def create_geometry_params(model: Geometry, head_names: frozenset[str]) -> GeometryParams:
    heads = {name: getattr(model, name) for name in head_names}
    return GeometryParams(
        dino=flatten_module(model.dino),
        special_tokens=model.aggregator.get_special_tokens(),
        levels=tuple(map(flatten_module, model.aggregator.levels)),
        fusion=flatten_module(model.fusion),
        signal_modules=flatten_module((heads, model.fusion[0])),
        config=model.config,
    )


def encode_geometry(
    params: GeometryParams,
    cache: GeometryKVCache,
    pixels: UInt8[Array, "batch height width 3"],
    active_mask: ActiveMask,
    rule: Rule,
) -> tuple[GeometryOutput, GeometryKVCache]:
    """Adds the frame to the cache, which is donated. `update_geometry_cache` must follow."""
    patches = run_dino(params.dino, pixels, cache.layers[0].tokens.keys.dtype.name)
    # Buffers that grow per layer would recompile the aggregator for each combination of sizes.
    run = run_cached_aggregator.function if rule.compiled_by_layer else run_cached_aggregator
    aggregator = params.special_tokens, params.levels
    *outputs, cache = run(aggregator, cache, patches, active_mask, rule, params.config)
    return GeometryOutput(pixels, patches, *outputs), cache


def update_geometry_cache(
    params: GeometryParams,
    cache: GeometryKVCache,
    output: GeometryOutput,
    segment_directions: Float[Array, "batch segments width"] | None,
    active_mask: ActiveMask,
    observes: Sequence[bool],
    rule: Rule,
) -> tuple[GeometryKVCache, dict[str, Bool[Array, " batch"]]]:
    """Scores the frame and evicts. Also returns whether each signal is finite in each slot.

    `observes` is `rule.observes` for the frame of each slot.
    """
    signals, is_finite = {}, {}
    if any(observes):
        frame = cache.frame, output.pixels, output.patches, segment_directions, output.features
        signals, is_finite = compute_signals(params.signal_modules, cache.notes, frame, rule)
    # `after_frame` differs with and without signals, so a mixed batch runs it twice.
    for has_signals in sorted(set(observes)):
        mask = active_mask
        if len(set(observes)) > 1:
            mask = np.equal(observes, has_signals) & (True if mask is None else mask)
        entries = [] if rule.compiled_by_layer else output.new_entries
        inputs = entries, signals if has_signals else {}, mask, rule
        evicted_cache = evict_cache_entries(_remove_buffers(cache, rule), *inputs)
        cache = _restore_buffers(evicted_cache, cache, rule)
    return cache, is_finite


@compile_function(static=["dtype"])
def run_dino(
    dino: FlatModule, pixels: UInt8[Array, "batch height width 3"], dtype: str
) -> Float[Array, "batch rows columns width"]:
    return map_slots(functools.partial(dino.to_module(), dtype=dtype), pixels)


@compile_function(static=["config"], donated=["cache"], by_layer_on_cpu=True)
def run_cached_aggregator(
    aggregator: tuple[Array, tuple[FlatModule, ...]],
    cache: GeometryKVCache,
    patches: Float[Array, "batch rows columns width"],
    active_mask: ActiveMask,
    rule: Rule,
    config: GeometryConfig,
) -> tuple[dict[int, Array], GeometryFeatures, list[KVEntries], GeometryKVCache]:
    special_tokens, levels = aggregator
    new_cache, x, rotation = _start_frame(
        special_tokens, _remove_buffers(cache, rule), patches, active_mask, rule, config.vggt
    )
    cache = _restore_buffers(new_cache, cache, rule)

    def apply_level(blocks: FlatModule, layer: LayerKVCache, *inputs: Any) -> Any:
        return _run_cached_level(blocks, layer, *inputs, cache.frame, active_mask, rule)

    outputs, results = run_aggregator(apply_level, levels, cache.layers, x, rotation)
    layers, new_entries = zip(*results, strict=True)
    fused_levels, features = _select_levels(outputs, rule, config)
    return fused_levels, features, list(new_entries), cache._replace(layers=layers)


@compile_function(autotune=True)
def compute_signals(
    signal_modules: FlatModule, rule_state: Any, frame_arrays: tuple[Any, ...], rule: Rule
) -> tuple[dict[str, Any], dict[str, Bool[Array, " batch"]]]:
    def observe_slot(frame_arrays: tuple[Any, ...], rule_state: Any) -> tuple[Any, Any]:
        signals = rule.observe(Frame(*frame_arrays, *signal_modules.to_module()), rule_state)
        return signals, {name: _is_finite(signal) for name, signal in signals.items()}

    return map_slots(observe_slot, frame_arrays, rule_state)


@compile_function(donated=["cache"])
def evict_cache_entries(
    cache: GeometryKVCache,
    new_entries: list[KVEntries],
    signals: dict[str, Any],
    active_mask: ActiveMask,
    rule: Rule,
) -> GeometryKVCache:
    def evict_slot(cache: GeometryKVCache, new_entries: Any, signals: Any, active: Any) -> Any:
        new_cache = rule.after_frame(cache, new_entries, signals)
        length = jnp.stack([layer.filled for layer in new_cache.layers]).sum()
        max_length = jnp.maximum(new_cache.most_filled, length)
        new_cache = new_cache._replace(frame=cache.frame + 1, most_filled=max_length)
        return _select_cache(active, new_cache, cache, rule)

    return map_slots(evict_slot, cache, new_entries, signals, active_mask)


@compile_function(static=["config"], donated=["cache"])
def _start_frame(
    special_tokens: Float[Array, "2 special_tokens width"],
    cache: GeometryKVCache,
    patches: Float[Array, "batch rows columns width"],
    active_mask: ActiveMask,
    rule: Rule,
    config: VggtConfig,
) -> tuple[GeometryKVCache, Float[Array, "batch tokens width"], Rotation]:
    def start_slot(cache: GeometryKVCache, patches: Array, active: Any) -> Any:
        new_cache = _select_cache(active, rule.before_frame(cache, patches), cache, rule)
        return new_cache, *embed_frame(config, special_tokens, patches, cache.frame == 0)

    return map_slots(start_slot, cache, patches, active_mask)


@compile_function(donated=["layer"])
def _run_cached_level(
    blocks: FlatModule,
    layer: LayerKVCache,
    x: Float[Array, "batch tokens width"],
    rotation: Rotation,
    frame_index: Int[Array, " batch"],
    active_mask: ActiveMask,
    rule: Rule,
) -> tuple[Array, Array, tuple[LayerKVCache, KVEntries]]:
    def run_slot(
        layer: LayerKVCache, x: Array, rotation: Rotation, frame_index: Array, active: Any
    ) -> Any:
        def attend(layer: LayerKVCache, queries: Array, keys: Array, values: Array) -> Any:
            entries = KVEntries(keys, values, frame_index * len(x) + jnp.arange(len(x)))
            new_layer = rule.before_attention(layer, entries)
            output = compute_attention(queries, *new_layer.tokens[:2], new_layer.filled)
            return output, (_select_layer(active, new_layer, layer, rule), entries)

        return run_level(attend, blocks.to_module(), layer, x, rotation)

    return map_slots(run_slot, layer, x, rotation, frame_index, active_mask)


@compile_function(static=["config"])
def _select_levels(
    outputs: list[Float[Array, "batch tokens level_width"]], rule: Rule, config: GeometryConfig
) -> tuple[dict[int, Array], GeometryFeatures]:
    def get_patch_tokens(level: int) -> Float[Array, "batch rows columns level_width"]:
        tokens = outputs[level][:, rule.special_tokens :]
        return tokens.reshape(len(tokens), *rule.grid, -1)

    fused_levels = {branch.level: get_patch_tokens(branch.level) for branch in config.fusion}
    head_levels = [get_patch_tokens(level) for level in config.vggt.dense_heads.levels]
    first_fused_level = fused_levels[config.fusion[0].level]
    return fused_levels, GeometryFeatures(head_levels, first_fused_level, outputs[-1][:, 0])


def _is_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _select_cache(
    active: Any, updated: GeometryKVCache, previous: GeometryKVCache, rule: Rule
) -> GeometryKVCache:
    pairs = zip(updated.layers, previous.layers, strict=True)
    layers = tuple(_select_layer(active, *pair, rule) for pair in pairs)
    cache = select_if_active(active, updated._replace(layers=()), previous._replace(layers=()))
    return cache._replace(layers=layers)


def _select_layer(
    active: Any, updated: LayerKVCache, previous: LayerKVCache, rule: Rule
) -> LayerKVCache:
    if rule.appends_before_evicting:  # selecting the keys and values would copy them
        previous = previous._replace(tokens=updated.tokens._replace(ids=previous.tokens.ids))
    if len({jax.tree.structure(layer.note) for layer in (updated, previous)}) > 1:
        previous = previous._replace(note=updated.note)  # per-frame temporary state
    return select_if_active(active, updated, previous)


def _remove_buffers(cache: GeometryKVCache, rule: Rule) -> GeometryKVCache:
    """With `compiled_by_layer`, removes the KV buffers, which leaves only static shapes."""
    if not rule.compiled_by_layer:
        return cache
    no_entries: Any = None
    return cache._replace(layers=tuple(layer._replace(tokens=no_entries) for layer in cache.layers))


def _restore_buffers(
    cache: GeometryKVCache, source: GeometryKVCache, rule: Rule
) -> GeometryKVCache:
    if not rule.compiled_by_layer:
        return cache
    pairs = zip(cache.layers, source.layers, strict=True)
    return cache._replace(layers=tuple(x._replace(tokens=old.tokens) for x, old in pairs))
