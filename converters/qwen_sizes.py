"""Converts the sizes of a Qwen3.5 model from and to its `config.json`."""

from collections.abc import Iterable, Mapping
from typing import Any

from adageo_jax.converters.options import truncate_list
from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.models.qwen.config import DecoderConfig, VisionConfig

# Maps a field of `NavigatorConfig` to its key in config.json.
_CONFIG_KEYS = {
    "vision.width": "vision_config.hidden_size",
    "vision.depth": "vision_config.depth",
    "vision.heads": "vision_config.num_heads",
    "vision.mlp_width": "vision_config.intermediate_size",
    "vision.patch_size": "vision_config.patch_size",
    "vision.temporal_patch_size": "vision_config.temporal_patch_size",
    "vision.position_count": "vision_config.num_position_embeddings",
    "decoder.width": "text_config.hidden_size",
    "decoder.mlp_width": "text_config.intermediate_size",
    "decoder.vocabulary": "text_config.vocab_size",
    "decoder.epsilon": "text_config.rms_norm_eps",
    "decoder.layers": "text_config.layer_types",
    "decoder.delta_net.key_heads": "text_config.linear_num_key_heads",
    "decoder.delta_net.key_width": "text_config.linear_key_head_dim",
    "decoder.delta_net.value_heads": "text_config.linear_num_value_heads",
    "decoder.delta_net.value_width": "text_config.linear_value_head_dim",
    "decoder.delta_net.conv_taps": "text_config.linear_conv_kernel_dim",
    "decoder.attention.heads": "text_config.num_attention_heads",
    "decoder.attention.key_heads": "text_config.num_key_value_heads",
    "decoder.attention.head_width": "text_config.head_dim",
    "decoder.attention.rotary_share": "text_config.rope_parameters.partial_rotary_factor",
    "decoder.attention.rotary_base": "text_config.rope_parameters.rope_theta",
    "decoder.attention.rotary_sections": "text_config.rope_parameters.mrope_section",
}


def parse_qwen_sizes(
    config: Mapping[str, Any], tied_head: bool
) -> tuple[VisionConfig, DecoderConfig]:
    values = dict(flatten_mapping(config))
    # transformers applies this default when it builds the model, so a saved config may omit it.
    values.setdefault(_CONFIG_KEYS["decoder.attention.rotary_sections"], (11, 11, 10))
    if missing_keys := [key for key in _CONFIG_KEYS.values() if key not in values]:
        keys = ", ".join(truncate_list(missing_keys))
        raise InputError(f"config.json is not a Qwen3.5 config: it lacks {keys}")
    sizes = unflatten_mapping((field, values[key]) for field, key in _CONFIG_KEYS.items())
    sizes["decoder"]["tied_head"] = tied_head
    vision = VisionConfig.parse(sizes["vision"], "vision_config in config.json")
    return vision, DecoderConfig.parse(sizes["decoder"], "text_config in config.json")


def create_qwen_config(vision: VisionConfig, decoder: DecoderConfig) -> dict[str, Any]:
    """Returns dotted keys, including the redundant ones that transformers requires."""
    sizes = dict(flatten_mapping({"vision": vision.model_dump(), "decoder": decoder.model_dump()}))
    return {key: sizes[field] for field, key in _CONFIG_KEYS.items()} | {
        "tie_word_embeddings": decoder.tied_head,
        "text_config.tie_word_embeddings": decoder.tied_head,
        "text_config.num_hidden_layers": len(decoder.layers),
        "text_config.partial_rotary_factor": decoder.attention.rotary_share,
        "vision_config.out_hidden_size": decoder.width,
    }


def unflatten_mapping(leaves: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in leaves:
        *groups, name = key.split(".")
        subtree = tree
        for group in groups:
            subtree = subtree.setdefault(group, {})
        subtree[name] = value
    return tree
