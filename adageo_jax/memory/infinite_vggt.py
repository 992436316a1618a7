"""InfiniteVGGT: each attention head retains the keys least similar to its mean key."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from adageo_jax.core.errors import InputError
from adageo_jax.memory import kv_cache
from adageo_jax.memory.kv_cache import KVEntries, LayerKVCache
from adageo_jax.memory.rule import GeometryKVCache, Rule
from adageo_jax.memory.signals import normalize_l2
from adageo_jax.ops.buffers import ROW_ALIGNMENT
from adageo_jax.ops.top_k import compute_top_k_mask


class LayerBudget(NamedTuple):
    """The rule's per-layer state, stored in `LayerKVCache.note`."""

    budget: Int[Array, ""]
    similarity: Float[Array, ""]  # the mean key similarity at the latest eviction


class InfiniteVggt(Rule):
    """Evicts before attention. Each frame reallocates budget to the layers with diverse keys.

    The rule state records the layer budgets of each frame.
    """

    compiled_by_layer = True
    TEMPERATURE = 0.5
    GROWTH = 1 / 8  # the fraction of a uniform layer budget by which a full buffer grows
    EXPECTED_GROWTHS = 2  # the mean growth count per layer, used only in memory estimates

    def capacities(self, frame: int) -> list[int]:
        """The capacities are exact until the first eviction, and estimates afterwards."""
        if self.settings.budget < (min_budget := self.layer_count * (self.frame_tokens + 1)):
            raise InputError(
                f"memory.budget={self.settings.budget} is too small for one frame; "
                f"use at least {min_budget}"
            )
        count = self.EXPECTED_GROWTHS if frame * self.frame_tokens > self._equal_budget else 0
        return [self._get_capacity_after(count)] * self.layer_count

    def first_notes(self) -> Int[Array, "frames layers"]:
        return jnp.zeros((self.max_frames, self.layer_count), jnp.int32)

    def empty_memory(self, width: int, dtype: DTypeLike, frame: int = 0) -> GeometryKVCache:
        memory = super().empty_memory(width, dtype, frame)
        layers = [x._replace(tokens=self._repeat_ids_by_head(x.tokens)) for x in memory.layers]
        return memory._replace(layers=self._allocate_budget(layers, jnp.zeros(self.layer_count)))

    def rows_needed(self, memory: GeometryKVCache, frame: int) -> list[int]:
        lengths = jax.device_get([layer.filled for layer in memory.layers])
        counts = (-((self._equal_budget - int(length)) // self._growth_rows) for length in lengths)
        return [
            max(self._get_capacity_after(count), len(layer.tokens.ids))
            for layer, count in zip(memory.layers, counts, strict=True)
        ]

    def before_attention(self, layer: LayerKVCache, newest: KVEntries) -> LayerKVCache:
        layer = kv_cache.append_entries(layer, self._repeat_ids_by_head(newest))
        is_over_budget = layer.filled > layer.note.budget
        return jax.lax.cond(is_over_budget, self._evict_similar, lambda x: x, layer)

    def after_frame(
        self, memory: GeometryKVCache, newest: Sequence[KVEntries], observed: dict[str, Any]
    ) -> GeometryKVCache:
        budgets, similarity = map(jnp.stack, zip(*(x.note for x in memory.layers), strict=True))
        return memory._replace(
            layers=self._allocate_budget(memory.layers, similarity),
            notes=memory.notes.at[memory.frame].set(budgets),
        )

    def signals(self, notes: Any, frames: int) -> dict[str, np.ndarray]:
        return {"layer_budgets": notes[:frames]}

    def _evict_similar(self, layer: LayerKVCache) -> LayerKVCache:
        ids, budget = layer.tokens.ids, layer.note.budget
        valid_mask = jnp.broadcast_to(jnp.arange(len(ids))[:, None] < layer.filled, ids.shape)
        is_evictable = valid_mask & (ids >= self.frame_tokens)
        keys = normalize_l2(layer.tokens.keys.reshape(*ids.shape, -1).astype(jnp.float32))
        similarity = (keys * keys.mean(axis=0, where=is_evictable[..., None])).sum(axis=-1)
        scores = jnp.where(is_evictable, -similarity, jnp.inf)
        head_budgets = jnp.full(self.attention_heads, budget)
        retained_mask = compute_top_k_mask(scores.T, ids.T, valid_mask.T, head_budgets)
        note = LayerBudget(budget, similarity.mean(where=is_evictable))
        return LayerKVCache(kv_cache.pack_entries(layer.tokens, retained_mask), budget, note)

    def _allocate_budget(
        self, layers: Sequence[LayerKVCache], similarity: Float[Array, " layers"]
    ) -> tuple[LayerKVCache, ...]:
        fractions = jax.nn.softmax((1 - similarity) / self.TEMPERATURE)
        notes = map(LayerBudget, (fractions * self.settings.budget).astype(jnp.int32), similarity)
        return tuple(layer._replace(note=note) for layer, note in zip(layers, notes, strict=True))

    def _repeat_ids_by_head(self, tokens: KVEntries) -> KVEntries:
        return tokens._replace(ids=jnp.tile(tokens.ids[:, None], self.attention_heads))

    def _get_capacity_after(self, growths: int) -> int:
        rows = self._equal_budget + growths * self._growth_rows + self.frame_tokens
        return -(-min(rows, self.episode_tokens) // ROW_ALIGNMENT) * ROW_ALIGNMENT

    @property
    def _equal_budget(self) -> int:
        return -(-self.settings.budget // self.layer_count)

    @property
    def _growth_rows(self) -> int:
        return max(int(self.GROWTH * self._equal_budget), self.frame_tokens)
