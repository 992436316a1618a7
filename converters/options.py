"""The config options that have only one supported value, and the conversion error message."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.models.config import MERGE

MAX_LISTED_ITEMS = 8  # problems listed per kind in an error message
QWEN = {
    "model_type": "qwen3_5",
    "text_config.attention_bias": False,
    "text_config.attn_output_gate": True,
    "text_config.hidden_act": "silu",
    "text_config.mlp_only_layers": [],
    "text_config.rope_parameters.mrope_interleaved": True,
    "text_config.rope_parameters.rope_type": "default",
    "vision_config.deepstack_visual_indexes": [],
    "vision_config.hidden_act": "gelu_pytorch_tanh",
    "vision_config.in_channels": 3,
    "vision_config.spatial_merge_size": MERGE,
}
# Qwen options that are validated on conversion, but not written on export.
QWEN_EXTRAS = {
    "text_config.rope_scaling.rope_type": "default",
    "text_config.rope_scaling.type": "default",
    "vision_config.rope_parameters.rope_theta": 10_000,
    "quantization_config.quant_method": None,
}
GEOMETRY = {
    "feature_fusion_method": "deepstack_language_add",
    "fusion_num_layers": 1,
    "geometry_encoder_streaming": True,
    "geometry_encoder_type": "vggt",
    "geometry_frame_strict": True,
    "geometry_importance_gate": True,
    "geometry_learnable_scale": True,
    "geometry_merger_type": "mlp",
    "geometry_spatial_bias": False,
    "include_camera_token": False,
    "pos_encoding_type": "none",
    "reference_frame": "first",
    "vision_language_fusion_layers": None,
}
# Options that the authors' code defaults to false, and that no tensor name or shape reveals.
FALSE_BY_DEFAULT = {"geometry_encoder_streaming": False, "geometry_frame_strict": False}
VGGT = {"aa_block_size": 1, "aa_order": ["frame", "global"], "qk_norm": True}
IMAGE_PROCESSOR = {
    "do_normalize": True,
    "do_rescale": True,
    "do_resize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "merge_size": MERGE,
    "resample": 3,  # bicubic
    "rescale_factor": 1 / 255,
}


def list_policy_problems(config: Mapping[str, Any]) -> list[str]:
    problems = list(list_unsupported_options(config, QWEN | QWEN_EXTRAS))
    if config.get("use_geometry_encoder"):
        problems += list_unsupported_options(FALSE_BY_DEFAULT | dict(config), GEOMETRY)
    return problems


def list_unsupported_options(
    config: Mapping[str, Any], supported_values: Mapping[str, Any]
) -> Iterator[str]:
    for key, value in flatten_mapping(config):
        is_unset = value is None and key not in FALSE_BY_DEFAULT
        if key in supported_values and not is_unset and value != supported_values[key]:
            expected = json.dumps(supported_values[key])
            yield f"option {key} is {json.dumps(value)}, but only {expected} is supported"


def truncate_list(items: Sequence[str]) -> list[str]:
    omitted_count = len(items) - MAX_LISTED_ITEMS
    summary = [f"and {omitted_count} more of this kind"] if omitted_count > 0 else []
    return [*items[:MAX_LISTED_ITEMS], *summary]


def create_conversion_error(directory: Path, problems: Sequence[str]) -> InputError:
    """Groups `problems` by their first word and truncates each group, so that all kinds appear."""
    problems_by_kind: dict[str, list[str]] = {}
    for problem in problems:
        problems_by_kind.setdefault(problem.partition(" ")[0], []).append(problem)
    lines = [line for group in problems_by_kind.values() for line in truncate_list(group)]
    separator = "\n  " if len(lines) > 1 else " "
    return InputError(separator.join([f"cannot convert {directory}:", *lines]))
