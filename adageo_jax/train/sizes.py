"""Model sizes, and the selection of fusion branches."""

from collections.abc import Sequence

from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.models.config import PAPER_FUSION, BranchConfig, GeometryConfig, NavigatorConfig
from adageo_jax.models.encoder_size import EncoderSize
from adageo_jax.models.qwen import config as qwen
from adageo_jax.models.qwen.config import DecoderConfig, VisionConfig
from adageo_jax.models.vggt.config import DenseHeadConfig, VggtConfig


class ModelSizes(FrozenSchema):
    vision: VisionConfig
    decoder: DecoderConfig
    vggt: VggtConfig

    def create_navigator_config(self, vocabulary_size: int) -> NavigatorConfig:
        """Returns a model config without fusion branches, which `with_fusion` adds."""
        decoder = self.decoder.model_copy(update={"vocabulary": vocabulary_size})
        geometry = GeometryConfig(vggt=self.vggt, fusion=())
        return NavigatorConfig(vision=self.vision, decoder=decoder, geometry=geometry)


def with_fusion(model: NavigatorConfig, pairs: Sequence[tuple[int, int]] | None) -> NavigatorConfig:
    """`model` with a branch for each (level, layer) pair. Existing branches keep their sizes.

    `None` selects the existing branches, or the paper's if there are none.
    """
    existing = {(b.level, b.layer): b for b in model.geometry.fusion} if model.geometry else {}
    if pairs is None:
        if existing or model.geometry is None:
            return model
        pairs = PAPER_FUSION
    if not pairs:
        return model.model_copy(update={"geometry": None})
    if model.geometry is None:
        raise InputError(
            f"train.fusion={pairs}, but the checkpoint has no VGGT: convert it with --vggt, "
            'or give --config.train.fusion="()"'
        )
    vggt, layer_count = model.geometry.vggt, len(model.decoder.layers)
    for level, layer in pairs:
        if level >= vggt.aggregator.depth or layer >= layer_count:
            raise InputError(
                f"train.fusion has VGGT level {level} after decoder layer {layer}, but there are "
                f"{vggt.aggregator.depth} levels and {layer_count} layers, counted from 0"
            )
    branches = tuple(
        existing.get(pair) or BranchConfig.from_paper_proportions(*pair, vggt.level_width)
        for pair in pairs
    )
    return model.model_copy(update={"geometry": GeometryConfig(vggt=vggt, fusion=branches)})


_VIT_L = EncoderSize(width=1024, depth=24, heads=16, mlp_width=4096)

# Qwen3.5-4B and VGGT-1B.
PAPER_SIZES = ModelSizes(
    vision=VisionConfig(**dict(_VIT_L), patch_size=16, temporal_patch_size=2, position_count=48**2),
    decoder=DecoderConfig(
        width=2560,
        mlp_width=9216,
        vocabulary=248_320,
        epsilon=1e-6,
        layers=("linear_attention", "linear_attention", "linear_attention", "full_attention") * 8,
        delta_net=qwen.DeltaNetConfig(
            key_heads=16, key_width=128, value_heads=32, value_width=128, conv_taps=4
        ),
        attention=qwen.AttentionConfig(
            heads=16,
            key_heads=4,
            head_width=256,
            rotary_share=0.25,
            rotary_base=1e7,
            rotary_sections=(11, 11, 10),
        ),
        tied_head=True,
    ),
    vggt=VggtConfig(
        patch_size=14,
        position_side=37,
        registers=4,
        rotary_base=100,
        dino=_VIT_L,
        aggregator=_VIT_L,
        dense_heads=DenseHeadConfig(
            levels=(4, 11, 17, 23), level_widths=(256, 512, 1024, 1024), width=256
        ),
        camera_head=EncoderSize(width=2048, depth=4, heads=16, mlp_width=8192),
    ),
)
