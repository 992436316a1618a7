"""One layer's KV cache: a fixed buffer whose valid rows come first, in no particular order."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from adageo_jax.ops.buffers import scatter_rows, write_rows
from adageo_jax.ops.target import get_compilation_target

# One value for each entry of each layer, padded to the largest capacity.
EntryIds = Int[Array, "layers rows"]
EntryMask = Bool[Array, "layers rows"]
EntryScores = Float[Array, "layers rows"]


class KVEntries(NamedTuple):
    keys: Float[Array, "rows width"]
    values: Float[Array, "rows width"]
    # frame index * tokens per frame + token index; one column per head if heads evict separately
    ids: Int[Array, " rows *heads"]


class LayerKVCache(NamedTuple):
    tokens: KVEntries
    filled: Int[Array, ""]  # the number of valid rows
    note: Any = None  # the rule's state for this layer


def initialize_layer_cache(capacity: int, width: int, dtype: DTypeLike) -> LayerKVCache:
    keys, values = (jnp.zeros((capacity, width), dtype) for _ in range(2))
    entries = KVEntries(keys, values, jnp.zeros(capacity, jnp.int32))
    return LayerKVCache(entries, jnp.zeros((), jnp.int32))


def expand_cache(layer: LayerKVCache, capacity: int) -> LayerKVCache:
    def pad_rows(x: Array) -> Array:
        return jnp.pad(x, [(0, capacity - len(x))] + [(0, 0)] * (x.ndim - 1))

    return layer._replace(tokens=jax.tree.map(pad_rows, layer.tokens))


def append_entries(layer: LayerKVCache, entries: KVEntries) -> LayerKVCache:
    start = layer.filled
    tokens = jax.tree.map(lambda old, new: write_rows(old, new, start), layer.tokens, entries)
    return layer._replace(tokens=tokens, filled=start + len(entries.ids))


def stack_entry_ids(layers: Sequence[LayerKVCache]) -> tuple[EntryIds, EntryMask]:
    """Returns the padded entry ids of all layers, and the mask of valid entries."""
    capacity = max(len(layer.tokens.ids) for layer in layers)
    ids = [jnp.pad(layer.tokens.ids, (0, capacity - len(layer.tokens.ids))) for layer in layers]
    lengths = jnp.stack([layer.filled for layer in layers])
    return jnp.stack(ids), jnp.arange(capacity) < lengths[:, None]


def evict_entries(
    layers: Sequence[LayerKVCache], new_entries: Sequence[KVEntries], retained_mask: EntryMask
) -> tuple[LayerKVCache, ...]:
    """Retains the rows in `retained_mask`, whose count is at least the length before the append.

    Earlier retained rows then stay in place. Only `new_entries` can lie past the new end, and they
    are written to the freed rows from their own arrays: moving rows within a buffer would copy it.
    """
    new_count, lengths = len(new_entries[0].ids), retained_mask.sum(axis=1)
    starts = jnp.stack([layer.filled for layer in layers]) - new_count
    rows = starts[:, None] + jnp.arange(new_count)
    moved_mask = jnp.take_along_axis(retained_mask, rows, axis=1) & (rows >= lengths[:, None])
    targets = find_free_indices(moved_mask, retained_mask)
    updates = zip(layers, new_entries, targets, lengths, strict=True)
    return tuple(
        layer._replace(tokens=scatter_entries(layer.tokens, entries, indices), filled=length)
        for layer, entries, indices, length in updates
    )


def find_free_indices(
    moved_mask: Bool[Array, "layers count"], occupied_mask: EntryMask
) -> Int[Array, "layers count"]:
    """The first free rows for the entries that move, and indices past the end for the others."""
    method = "scan" if get_compilation_target().platform == "cpu" else "scan_unrolled"
    free_counts, ranks = jnp.cumsum(~occupied_mask, axis=1), jnp.cumsum(moved_mask, axis=1)
    free_indices = jax.vmap(functools.partial(jnp.searchsorted, method=method))(free_counts, ranks)
    overflow_indices = occupied_mask.shape[1] + jnp.arange(moved_mask.shape[1])
    return jnp.where(moved_mask, free_indices, overflow_indices)


def scatter_entries(
    buffers: KVEntries, entries: KVEntries, indices: Int[Array, " count"]
) -> KVEntries:
    return jax.tree.map(lambda old, new: scatter_rows(old, new, indices), buffers, entries)


def pack_entries(entries: KVEntries, retained_mask: Bool[Array, "heads rows"]) -> KVEntries:
    """Compacts each head's retained rows. Supports any eviction count, but copies the buffer."""
    head_count, row_count = retained_mask.shape
    heads, rows = jnp.arange(head_count), jnp.arange(row_count)[:, None]
    targets = jnp.where(retained_mask, jnp.cumsum(retained_mask, axis=1) - 1, row_count).T
    sources = jnp.zeros((row_count, head_count), jnp.int32)
    sources = sources.at[targets, heads].set(rows, mode="drop")
    return jax.tree.map(
        lambda x: x.reshape(row_count, head_count, -1)[sources, heads].reshape(x.shape), entries
    )
