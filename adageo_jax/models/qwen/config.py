from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from adageo_jax.core.schema import FrozenSchema
from adageo_jax.models.encoder_size import EncoderSize


class VisionConfig(EncoderSize):
    patch_size: PositiveInt
    temporal_patch_size: PositiveInt
    position_count: PositiveInt  # entries in the square position embedding table


class DeltaNetConfig(FrozenSchema):
    key_heads: PositiveInt
    key_width: PositiveInt
    value_heads: PositiveInt
    value_width: PositiveInt
    conv_taps: PositiveInt

    @property
    def channels(self) -> int:
        """The width of the concatenated queries, keys and values."""
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width


class AttentionConfig(FrozenSchema):
    heads: PositiveInt
    key_heads: PositiveInt
    head_width: PositiveInt
    rotary_share: PositiveFloat
    rotary_base: PositiveFloat
    rotary_sections: tuple[int, int, int]


class DecoderConfig(FrozenSchema):
    width: PositiveInt
    mlp_width: PositiveInt
    vocabulary: PositiveInt
    epsilon: PositiveFloat
    layers: tuple[Literal["linear_attention", "full_attention"], ...]
    delta_net: DeltaNetConfig
    attention: AttentionConfig
    tied_head: bool
