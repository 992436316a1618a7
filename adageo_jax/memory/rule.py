import abc
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from adageo_jax.core.plugins import Plugin
from adageo_jax.memory import kv_cache
from adageo_jax.memory.budgets import compute_layer_budgets, validate_budget
from adageo_jax.memory.frame import Frame
from adageo_jax.memory.kv_cache import EntryIds, EntryMask, EntryScores, KVEntries, LayerKVCache
from adageo_jax.models.array_types import Patches
from adageo_jax.models.encoder_size import EncoderSize
from adageo_jax.models.patches import PatchGrid
from adageo_jax.ops.buffers import round_up_capacity
from adageo_jax.ops.target import get_compilation_target
from adageo_jax.ops.top_k import compute_top_k_mask
from adageo_jax.settings import MemorySettings

DENSE_HEADS = frozenset({"depth_head", "point_head"})
VGGT_HEADS = DENSE_HEADS | {"camera_head"}


class GeometryKVCache(NamedTuple):
    layers: tuple[LayerKVCache, ...]
    frame: Int[Array, ""]  # the index of the current frame, or of the next one between steps
    notes: Any  # the rule's state
    most_filled: Int[Array, ""]  # the peak number of valid rows, summed over layers


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """A KV cache retention policy, defined by hooks that are traced into the step.

    A rule has no arrays: it is a static argument, and its state is `GeometryKVCache.notes`.
    The hooks run on one episode, and are listed in call order.
    """

    settings: MemorySettings
    max_frames: int
    grid: PatchGrid
    special_tokens: int
    layer_count: int
    descriptor_width: int
    attention_heads: int = 1
    camera_head: EncoderSize | None = None

    # Set if buffer sizes are data-dependent: layers of equal size then share one executable,
    # and `before_frame` and `after_frame` receive no KV entries.
    compiled_by_layer: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @property
    def frame_tokens(self) -> int:
        return self.special_tokens + self.grid.cells

    @property
    def episode_tokens(self) -> int:
        return self.max_frames * self.frame_tokens

    @property
    def appends_before_evicting(self) -> bool:
        """Whether valid rows change only when a layer is over its budget after a frame."""
        return self.settings.kind in ("navigation", "window", "full")

    @classmethod
    def vggt_heads(cls, settings: MemorySettings) -> frozenset[str]:
        """The VGGT heads that `observe` may use. Other heads are not loaded."""
        return DENSE_HEADS if settings.plugins else frozenset()

    @abc.abstractmethod
    def capacities(self, frame: int) -> list[int]:
        """Each layer's row capacity at index `frame`. A changed capacity recompiles the step."""

    def first_notes(self) -> Any:
        return None

    def empty_memory(self, width: int, dtype: DTypeLike, frame: int = 0) -> GeometryKVCache:
        """Returns an empty cache with the capacities for the frame at index `frame`."""
        capacities = self.capacities(frame)
        if len(capacities) != self.layer_count:
            raise ValueError(
                f"`capacities` has sizes for {len(capacities)} of {self.layer_count} layers"
            )
        layers = tuple(kv_cache.initialize_layer_cache(rows, width, dtype) for rows in capacities)
        frame_index, max_length = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return GeometryKVCache(layers, frame_index, self.first_notes(), max_length)

    def rows_needed(self, memory: GeometryKVCache, frame: int) -> list[int]:
        """Host-side capacities. Overriding forces a device sync; keys and values are abstract."""
        return self.capacities(frame)

    def before_frame(self, memory: GeometryKVCache, patches: Patches) -> GeometryKVCache:
        """Updates the cache before the aggregator runs. `patches` are DINOv2's output."""
        return memory

    def before_attention(self, layer: LayerKVCache, newest: KVEntries) -> LayerKVCache:
        """Returns the layer's KV cache that the frame attends to, given its `newest` entries."""
        return kv_cache.append_entries(layer, newest)

    def observes(self, frame: int) -> bool:
        """Runs on the host, and returns whether `observe` runs for `frame`."""
        return type(self).observe is not Rule.observe

    def observe(self, frame: Frame, notes: Any) -> dict[str, Any]:
        """Returns the named arrays that `after_frame` receives, which must be finite."""
        return {}

    def after_frame(
        self, memory: GeometryKVCache, newest: Sequence[KVEntries], observed: dict[str, Any]
    ) -> GeometryKVCache:
        return memory

    def signals(self, notes: Any, frames: int) -> dict[str, np.ndarray]:
        """Returns per-frame arrays for inspection, from the host copy of `notes`."""
        return {}


class BudgetedRule(Rule):
    """Retains each layer's highest-scoring tokens after every frame, in fixed buffers."""

    def budgets(self) -> list[int]:
        """The number of rows that each layer may retain."""
        validate_budget(self.settings.budget, self.layer_count, self.frame_tokens, "one frame")
        return compute_layer_budgets(self.settings.budget, self.layer_count)

    @abc.abstractmethod
    def scores(self, memory: GeometryKVCache, ids: EntryIds, filled: EntryMask) -> EntryScores:
        """Returns a score per entry in `ids`. The highest-scoring entries are retained."""

    def capacities(self, frame: int) -> list[int]:
        row_counts = (budget + self.frame_tokens for budget in self.budgets())
        return [round_up_capacity(min(count, self.episode_tokens)) for count in row_counts]

    def after_frame(
        self, memory: GeometryKVCache, newest: Sequence[KVEntries], observed: dict[str, Any]
    ) -> GeometryKVCache:
        ids, filled = kv_cache.stack_entry_ids(memory.layers)
        budgets = jnp.array([min(budget, ids.shape[1]) for budget in self.budgets()])

        def select_retained() -> Array:
            scores = self.scores(memory, ids, filled)
            if (shape := getattr(scores, "shape", scores)) != ids.shape:
                raise ValueError(f"`scores` returned {shape}, not the shape {ids.shape} of `ids`")
            return compute_top_k_mask(jnp.asarray(scores, jnp.float32), ids, filled, budgets)

        if get_compilation_target().platform == "cpu":
            is_over_budget = (filled.sum(axis=1) > budgets).any()
            retained_mask = jax.lax.cond(is_over_budget, select_retained, lambda: filled)
        else:  # a conditional would force a host sync on its predicate
            retained_mask = select_retained()
        return memory._replace(layers=kv_cache.evict_entries(memory.layers, newest, retained_mask))


def wrap_plugin_errors(settings: MemorySettings) -> contextlib.AbstractContextManager[None]:
    """Returns a context that attributes exceptions to `settings.kind`, if it is a plug-in."""
    kind = settings.kind
    return kind.wrap_errors("the rule") if isinstance(kind, Plugin) else contextlib.nullcontext()
