"""The retention rules, by the names that `memory.kind` takes."""

import jax.numpy as jnp

from adageo_jax.core.errors import InputError
from adageo_jax.core.plugins import Plugin
from adageo_jax.memory.ghost import Ghost
from adageo_jax.memory.infinite_vggt import InfiniteVggt
from adageo_jax.memory.kv_cache import EntryIds, EntryMask, EntryScores
from adageo_jax.memory.navigation import Navigation
from adageo_jax.memory.rule import BudgetedRule, GeometryKVCache, Rule
from adageo_jax.ops.buffers import round_up_capacity
from adageo_jax.settings import MemorySettings


class Window(BudgetedRule):
    """Retains all tokens of the first `start_frames` and the last `recent_frames`."""

    def budgets(self) -> list[int]:
        frame_count = self.settings.start_frames + self.settings.recent_frames
        if frame_count == 0:
            raise InputError(
                "memory.start_frames and memory.recent_frames are both 0, which retains no frame"
            )
        return [frame_count * self.frame_tokens] * self.layer_count

    def scores(self, memory: GeometryKVCache, ids: EntryIds, filled: EntryMask) -> EntryScores:
        frame = ids // self.frame_tokens
        return jnp.where(frame < min(self.settings.start_frames, self.max_frames), jnp.inf, frame)


class Full(Rule):
    """Retains all tokens. A full buffer doubles its capacity."""

    INITIAL_FRAME_CAPACITY = 16

    def capacities(self, frame: int) -> list[int]:
        unlimited_count = max(self.INITIAL_FRAME_CAPACITY, 2 ** frame.bit_length())
        frame_count = min(unlimited_count, self.max_frames)
        return [round_up_capacity(frame_count * self.frame_tokens)] * self.layer_count


RULES: dict[str, type[Rule]] = {
    "navigation": Navigation,
    "window": Window,
    "full": Full,
    "ghost": Ghost,
    "infinitevggt": InfiniteVggt,
}


def get_rule_class(settings: MemorySettings) -> type[Rule]:
    kind = settings.kind
    if not isinstance(kind, Plugin):
        return RULES[kind]
    if not (isinstance(kind.code, type) and issubclass(kind.code, Rule)):
        raise InputError(f"memory.kind={kind} is not a subclass of adageo_jax.memory.rule.Rule")
    return kind.code
