"""Infers the sizes of VGGT and of the fusion branches from tensor shapes.

VGGT's config.json may omit any size. A size that no tensor determines defaults to that of VGGT-1B,
so that conversion can go on to report every missing tensor and shape mismatch.
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from adageo_jax.converters.arguments import FusionPair
from adageo_jax.converters.names import list_branch_names
from adageo_jax.converters.sources import Tensor
from adageo_jax.models.config import BranchConfig
from adageo_jax.models.vggt.config import VggtConfig

# The keys of each encoder's depth and head count in VGGT's config.json.
_ENCODER_KEYS = {
    "dino": ("dino_depth", "dino_num_heads"),
    "aggregator": ("depth", "num_heads"),
    "camera_head": ("camera_trunk_depth", "camera_num_heads"),
}


def infer_vggt_sizes(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> VggtConfig:
    def infer_size(pattern: str, default: int, axis: int = 0) -> int:
        return _find_modal_size(tensors, {pattern: axis}, default)

    def infer_encoder(blocks: str, width: int, depth: int, part: str) -> dict[str, Any]:
        depth_key, heads_key = _ENCODER_KEYS[part]
        matches = (re.match(rf"{blocks}\.(\d+)\.", name) for name in tensors)
        counts = Counter(int(match[1]) for match in matches if match)
        # An index with at most two tensors is not a block; those tensors are reported as unknown.
        inferred_depth = max((index + 1 for index in counts if counts[index] > 2), default=depth)
        return {
            "width": width,
            "depth": config.get(depth_key, inferred_depth),
            "heads": config.get(heads_key, head_count),
            "mlp_width": infer_size(rf"{blocks}\.\d+\.mlp\.fc1\.\w+", 4 * width),
        }

    blocks, dino = r"aggregator\.(?:frame|global)_blocks", r"aggregator\.patch_embed"
    width = infer_size(rf"{blocks}\.\d+\.norm[12]\.\w+", 1024)
    # Only the aggregator's tensors determine a head count. In VGGT-1B, all encoders share it.
    head_count = width // infer_size(rf"{blocks}\.\d+\.attn\.[qk]_norm\.\w+", 64)
    head_pattern = r"(?:depth|point)_head"
    sizes = {
        "patch_size": infer_size(rf"{dino}\.patch_embed\.proj\.weight", 14, axis=2),
        "position_side": math.isqrt(infer_size(rf"{dino}\.pos_embed", 37**2 + 1, axis=1)),
        "registers": infer_size(rf"aggregator\.register_token|{dino}\.register_tokens", 4, axis=-2),
        "rotary_base": config.get("rope_freq", 100),
        "dino": infer_encoder(rf"{dino}\.blocks", width, 24, "dino"),
        "aggregator": infer_encoder(blocks, width, 24, "aggregator"),
        "camera_head": infer_encoder(r"camera_head\.trunk", 2 * width, 4, "camera_head"),
        "dense_heads": {
            "levels": config.get("dpt_layers", (4, 11, 17, 23)),
            "level_widths": [
                infer_size(rf"{head_pattern}\.projects\.{index}\.\w+", default)
                for index, default in enumerate((256, 512, 1024, 1024))
            ],
            "width": infer_size(rf"{head_pattern}\.scratch\.refinenet.*", 256),
        },
    }
    return VggtConfig.parse(sizes, "VGGT's config.json")


def create_vggt_config(sizes: VggtConfig) -> dict[str, Any]:
    """Returns VGGT's config.json: constructor arguments and the keys of `infer_vggt_sizes`."""
    config = {
        "img_size": sizes.position_side * sizes.patch_size,
        "patch_size": sizes.patch_size,
        "embed_dim": sizes.aggregator.width,
        "rope_freq": sizes.rotary_base,
        "dpt_layers": sizes.dense_heads.levels,
    }
    for part, (depth_key, heads_key) in _ENCODER_KEYS.items():
        encoder = getattr(sizes, part)
        config |= {depth_key: encoder.depth, heads_key: encoder.heads}
    return config


def infer_branch_sizes(
    pairs: Sequence[FusionPair], vggt: VggtConfig, tensors: Mapping[str, Tensor]
) -> tuple[BranchConfig, ...]:
    """Infers each fusion branch's widths. A branch without tensors gets the paper's ratios."""

    def infer_hidden_width(mlp: str, default: int) -> int:
        axes = {f"{mlp}.0.weight": 0, f"{mlp}.0.bias": 0, f"{mlp}.2.weight": 1}
        return _find_modal_size(tensors, axes, default)

    branches, prefixes = [], list_branch_names([layer for _, layer in pairs])
    for (level, layer), prefix in zip(pairs, prefixes, strict=True):
        mlp = infer_hidden_width(f"{prefix}geo_mlp", 2 * vggt.level_width)
        gate = infer_hidden_width(f"{prefix}geo_gate", vggt.level_width)
        branches.append(BranchConfig(level=level, layer=layer, mlp_width=mlp, gate_width=gate))
    return tuple(branches)


def _find_modal_size(tensors: Mapping[str, Tensor], axes: Mapping[str, int], default: int) -> int:
    """Returns the most common size along `axes` (name pattern to axis), so outliers are ignored."""
    sizes: list[int] = []
    for pattern, axis in axes.items():
        for name, tensor in tensors.items():
            if re.fullmatch(pattern, name):
                sizes += tensor.shape[axis:][:1]  # empty if the tensor has too few axes
    return statistics.mode([size for size in sizes if size] or [default])
