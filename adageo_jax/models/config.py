"""The complete model's configuration. This module imports no JAX."""

from pydantic import NonNegativeInt, PositiveInt

from adageo_jax.core.schema import FrozenSchema
from adageo_jax.models.qwen.config import DecoderConfig, VisionConfig
from adageo_jax.models.vggt.config import VggtConfig

MERGE = 2  # an image token merges a group of MERGE x MERGE patches
PAPER_FUSION = ((11, 0), (17, 1), (23, 2))  # a VGGT level and a decoder layer for each branch


class BranchConfig(FrozenSchema):
    level: NonNegativeInt  # the VGGT aggregator level that the branch reads
    layer: NonNegativeInt  # the decoder layer after which the residual is added
    mlp_width: PositiveInt
    gate_width: PositiveInt

    @classmethod
    def from_paper_proportions(cls, level: int, layer: int, level_width: int) -> "BranchConfig":
        return cls(level=level, layer=layer, mlp_width=2 * level_width, gate_width=level_width)


class GeometryConfig(FrozenSchema):
    vggt: VggtConfig
    fusion: tuple[BranchConfig, ...]


class NavigatorConfig(FrozenSchema):
    vision: VisionConfig
    decoder: DecoderConfig
    geometry: GeometryConfig | None  # None disables VGGT and fusion
