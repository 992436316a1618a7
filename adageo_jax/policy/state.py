"""The step's arguments and results. Arrays have a leading batch axis, indexed by slot."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from adageo_jax.core.plugins import Plugin
from adageo_jax.memory.geometry_encoder import ActiveMask, GeometryParams
from adageo_jax.memory.rule import GeometryKVCache, Rule, wrap_plugin_errors
from adageo_jax.memory.rules import get_rule_class
from adageo_jax.models.config import NavigatorConfig
from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.qwen.decoder import LayerState
from adageo_jax.ops.compilation import FlatModule
from adageo_jax.sequence.action_codec import ActionCodec
from adageo_jax.sequence.layout import SequenceLayout
from adageo_jax.sequence.tokens import EncodedFrame, SlotOffsets, TextChunk
from adageo_jax.settings import Settings


@dataclasses.dataclass(frozen=True)
class StepConfig:
    model: NavigatorConfig
    settings: Settings
    grid: PatchGrid
    layout: SequenceLayout
    codec: ActionCodec
    rule: Rule | None = dataclasses.field(init=False)  # None without geometry

    def __post_init__(self) -> None:
        rule = self.model.geometry and create_retention_rule(self.model, self.settings, self.grid)
        object.__setattr__(self, "rule", rule)

    @property
    def answer_length(self) -> int:
        """The answer position count: the prompt's last token plus the codec's query tokens."""
        return 1 + len(self.codec.get_query_token_ids())

    @functools.cached_property
    def has_growing_cache(self) -> bool:
        return (rule := self.rule) is not None and (
            isinstance(self.settings.memory.kind, Plugin)
            or type(rule).rows_needed is not Rule.rows_needed
            or rule.capacities(0) != rule.capacities(rule.max_frames - 1)
        )


class StepParams(NamedTuple):
    """The parameters on the device. A step needs only a few rows of the vocabulary tables."""

    vision: FlatModule
    geometry: GeometryParams | None
    decoder_layers: tuple[FlatModule, ...]
    final_norm: FlatModule
    frame_markers: Float[Array, "2 width"]  # embeddings of the vision start and end tokens
    action_rows: Float[Array, "logits width"]  # the output-head rows of the codec's logits


class PolicyState(NamedTuple):
    decoder: list[LayerState]  # KV caches and recurrent states
    offsets: SlotOffsets
    answer_hidden: Float[Array, "batch answer width"]  # from the last step, before final_norm
    geometry_cache: GeometryKVCache | None
    segment_directions: Float[Array, "batch segments width"] | None  # per instruction segment


class PromptInputs(NamedTuple):
    """The prompt of one slot, with a batch axis of size 1."""

    prefix: Sequence[TextChunk]
    prefix_length: Int[ArrayLike, " 1"]
    segment_directions: Float[ArrayLike, "1 segments width"] | None


class StepInputs(NamedTuple):
    frames: UInt8[ArrayLike, "batch height width 3"]
    suffix: Sequence[TextChunk]  # a slot with fewer chunks has a length of 0 in the last ones
    active_mask: ActiveMask = None  # an inactive slot does not advance
    observes: Sequence[bool] = (True,)  # `rule.observes` for each slot's step, or one for all
    history: Sequence[EncodedFrame] = ()  # `layout.select_history_frames` of the next step
    rng_key: Array | None = None  # the key for action sampling; None decodes greedily


class StepOutput(NamedTuple):
    actions: Int[Array, "batch horizon"]
    logprobs: Float[Array, "batch horizon 4"]
    logits: Float[Array, "batch logits"]
    frame: EncodedFrame  # for the history of later steps
    signals_finite: dict[str, Bool[Array, " batch"]] | None = None  # set by `run_step`


def create_retention_rule(model: NavigatorConfig, settings: Settings, grid: PatchGrid) -> Rule:
    assert model.geometry is not None
    vggt = model.geometry.vggt
    with wrap_plugin_errors(settings.memory):
        return get_rule_class(settings.memory)(
            settings.memory,
            settings.max_steps,
            grid,
            vggt.special_tokens,
            vggt.aggregator.depth,
            model.decoder.width,
            vggt.aggregator.heads,
            vggt.camera_head,
        )
