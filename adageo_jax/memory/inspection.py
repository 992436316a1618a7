"""Fetches the contents of one slot's geometry KV cache as NumPy arrays."""

import math

import jax
import numpy as np
from einops import reduce
from jaxtyping import Float, Int

from adageo_jax.memory.kv_cache import LayerKVCache
from adageo_jax.memory.rule import GeometryKVCache, Rule, wrap_plugin_errors
from adageo_jax.models.patches import MERGE


def fetch_slot_metadata(
    cache: GeometryKVCache, slot_index: int, with_ids: bool = False
) -> GeometryKVCache:
    """Copies one slot to the host. Keys, values and, without `with_ids`, ids are abstract."""

    def get_shape(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)

    small_layers = [(x.tokens.ids if with_ids else None, x.filled, x.note) for x in cache.layers]
    host_arrays = jax.device_get((cache._replace(layers=()), small_layers))
    slot, slot_layers = jax.tree.map(lambda x: np.array(x[slot_index]), host_arrays)
    layers = []
    for layer, (ids, length, note) in zip(cache.layers, slot_layers, strict=True):
        entries = jax.tree.map(get_shape, layer.tokens)
        layers.append(
            LayerKVCache(entries._replace(ids=ids) if with_ids else entries, length, note)
        )
    return slot._replace(layers=tuple(layers))


def fetch_retained_ids(
    cache: GeometryKVCache, slot_index: int
) -> list[Int[np.ndarray, "*heads retained"]]:
    layers = jax.device_get([(layer.tokens.ids, layer.filled) for layer in cache.layers])
    return [np.sort(ids[slot_index, : lengths[slot_index]].T) for ids, lengths in layers]


def compute_retained_fractions(
    retained_ids: list[Int[np.ndarray, "*heads retained"]], frame_count: int, rule: Rule
) -> Float[np.ndarray, "frames token_rows token_columns"]:
    """The cached fraction of each image token's patches, averaged over layers and heads."""
    ids = np.concatenate(retained_ids, axis=-1)
    counts = np.bincount(ids.ravel(), minlength=frame_count * rule.frame_tokens)
    fractions = counts.astype(np.float32) / (len(retained_ids) * math.prod(ids.shape[:-1]))
    patches = fractions.reshape(frame_count, rule.frame_tokens)[:, rule.special_tokens :]
    patch_grid = patches.reshape(frame_count, *rule.grid)
    return reduce(patch_grid, "f (r y) (c x) -> f r c", "mean", y=MERGE, x=MERGE)


def fetch_signals(cache: GeometryKVCache, slot_index: int, rule: Rule) -> dict[str, np.ndarray]:
    """Returns the rule's scoring signals. The first axis of each array is the frame."""
    slot = fetch_slot_metadata(cache, slot_index)
    with wrap_plugin_errors(rule.settings):
        return rule.signals(slot.notes, int(slot.frame))


def fetch_peak_bytes(cache: GeometryKVCache, slot_index: int) -> int:
    """The maximum size of the retained keys and values after any step so far."""
    keys = cache.layers[0].tokens.keys
    return int(np.asarray(cache.most_filled)[slot_index]) * 2 * keys.shape[-1] * keys.dtype.itemsize
