from typing import Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from adageo_jax.core.schema import FrozenSchema
from adageo_jax.models.encoder_size import EncoderSize


class DenseHeadConfig(FrozenSchema):
    levels: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt]  # fine to coarse
    level_widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    width: PositiveInt


class VggtConfig(FrozenSchema):
    patch_size: PositiveInt
    position_side: PositiveInt  # the side length of the square position embedding table
    registers: PositiveInt
    rotary_base: PositiveFloat
    dino: EncoderSize
    aggregator: EncoderSize
    dense_heads: DenseHeadConfig
    camera_head: EncoderSize

    @model_validator(mode="after")
    def _validate_head_levels(self) -> Self:
        if max(levels := self.dense_heads.levels) >= self.aggregator.depth:
            raise ValueError(f"the dense heads read levels {levels} of {self.aggregator.depth}")
        return self

    @property
    def special_tokens(self) -> int:
        """The number of tokens before a frame's patches: the camera token and the registers."""
        return 1 + self.registers

    @property
    def level_width(self) -> int:
        """The width of a level's concatenated frame-block and global-block outputs."""
        return 2 * self.aggregator.width
