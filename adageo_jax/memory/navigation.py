"""The paper's rule: scores tokens by confidence, instruction relevance and novelty."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from adageo_jax.memory import signals
from adageo_jax.memory.frame import Frame
from adageo_jax.memory.kv_cache import EntryIds, EntryMask, EntryScores, KVEntries
from adageo_jax.memory.rule import DENSE_HEADS, BudgetedRule, GeometryKVCache
from adageo_jax.memory.signals import SignalHistory
from adageo_jax.models.patches import MERGE
from adageo_jax.settings import MemorySettings

SIGNAL_FUNCTIONS = {
    "confidence": signals.compute_confidence,
    "relevance": signals.compute_relevance,
    "novelty": signals.compute_descriptor,
}


class Navigation(BudgetedRule):
    SPECIAL_BONUS = 0.3

    @property
    def weights(self) -> dict[str, float]:
        """The nonzero signal weights, by signal name."""
        return {name: weight for name, weight in self.settings.weights if weight}

    @classmethod
    def vggt_heads(cls, settings: MemorySettings) -> frozenset[str]:
        return DENSE_HEADS if settings.weights.confidence else super().vggt_heads(settings)

    def first_notes(self) -> SignalHistory:
        width, token_grid = self.descriptor_width, self.grid.merged
        rows = {name: (width,) if name == "novelty" else token_grid for name in self.weights}
        tables = {name: jnp.zeros((self.max_frames, *row)) for name, row in rows.items()}
        return SignalHistory(tables, jnp.zeros(self.max_frames))

    def observe(self, frame: Frame, notes: Any) -> dict[str, Any]:
        return {name: self._compute_signal(name, frame) for name in self.weights}

    def after_frame(
        self, memory: GeometryKVCache, newest: Sequence[KVEntries], observed: dict[str, Any]
    ) -> GeometryKVCache:
        notes = memory.notes.record(memory.frame, observed)
        return super().after_frame(memory._replace(notes=notes), newest, observed)

    def scores(self, memory: GeometryKVCache, ids: EntryIds, filled: EntryMask) -> EntryScores:
        history: SignalHistory = memory.notes
        frame, index = jnp.divmod(ids, self.frame_tokens)
        is_patch = filled & (index >= self.special_tokens)
        groups = np.arange(self.grid.merged.cells).reshape(self.grid.merged)
        group_of_patch = groups.repeat(MERGE, axis=0).repeat(MERGE, axis=1).ravel()
        group = jnp.asarray(np.pad(group_of_patch, (self.special_tokens, 0)))[index]

        def gather_signal(name: str) -> Array:
            if name == "novelty":
                return history.get_novelty(memory.frame)[frame]
            return history.tables[name].reshape(self.max_frames, -1)[frame, group]

        weights = self.weights.items()
        terms = (gain * _compute_z_scores(gather_signal(name), is_patch) for name, gain in weights)
        total_score = jnp.asarray(sum(terms))
        max_score = total_score.max(axis=1, keepdims=True, where=is_patch, initial=-jnp.inf)
        return jnp.where(is_patch, total_score, max_score + self.SPECIAL_BONUS)

    def signals(self, notes: Any, frames: int) -> dict[str, np.ndarray]:
        tables = {name: notes.tables[name][:frames] for name in self.weights}
        if "novelty" in tables:
            tables["novelty_by_step"] = by_step = signals.compute_novelty_by_step(tables["novelty"])
            tables["novelty"] = np.tile(by_step[-1][:, None, None], self.grid.merged)
        return tables

    def _compute_signal(self, name: str, frame: Frame) -> Float[Array, "*row"]:
        if name in SIGNAL_FUNCTIONS:
            return SIGNAL_FUNCTIONS[name](frame)
        plugin, expected_shape = dict(self.settings.signals)[name], tuple(frame.grid)
        with plugin.wrap_errors(f"the signal {name!r}"):
            values = plugin.code(frame)
            if values is None or np.shape(values) not in (expected_shape, ()):
                description = None if values is None else f"the shape {np.shape(values)}"
                raise ValueError(
                    f"it returned {description}, not the shape {expected_shape} or one number"
                )
            return jnp.broadcast_to(jnp.asarray(values, jnp.float32), expected_shape)


def _compute_z_scores(signal: EntryScores, mask: EntryMask) -> EntryScores:
    residual = signal - signal.mean(axis=1, keepdims=True, where=mask)
    deviation = jnp.sqrt(jnp.square(residual).mean(axis=1, keepdims=True, where=mask))
    return jnp.where(deviation > 1e-6, residual / deviation, 0)
