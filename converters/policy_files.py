"""The config files that transformers and the authors' loader read with a policy's weights."""

from typing import Any

from tokenizers import Tokenizer

from adageo_jax.converters import options, processor
from adageo_jax.converters.qwen_sizes import create_qwen_config, unflatten_mapping
from adageo_jax.core.errors import InputError
from adageo_jax.models.config import GeometryConfig
from adageo_jax.policy.checkpoint import CheckpointMetadata
from adageo_jax.settings import MAX_PIXELS

# A chat template for text and images only. Thinking is disabled, as in the policy's training.
CHAT_TEMPLATE = r"""{% set answer = '<|im_start|>assistant\n<think>\n\n</think>\n\n' -%}
{% for message in messages -%}
  {{ answer if message.role == 'assistant' else '<|im_start|>%s\n' % message.role -}}
  {% for item in ([{'text': message.content}] if message.content is string else message.content) -%}
    {{ item.text | default('<|vision_start|><|image_pad|><|vision_end|>') -}}
  {% endfor -%}
  {{ '<|im_end|>\n' -}}
{% endfor -%}
{{ answer if add_generation_prompt else '' -}}
"""
# VGGT's path in the export. The `./` keeps a loader from downloading it as a model id.
VGGT_PATH = "./vggt"
_EOS_TOKEN, _PAD_TOKEN = "<|im_end|>", "<|endoftext|>"
_SPECIAL_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "text_config.eos_token_id": _PAD_TOKEN,
}


def create_policy_files(metadata: CheckpointMetadata, tokenizer: str) -> dict[str, Any]:
    """Returns the contents of each JSON file, by filename."""
    ids, model = Tokenizer.from_str(tokenizer).get_vocab(), metadata.model
    if missing := [token for token in (*_SPECIAL_TOKENS.values(), _EOS_TOKEN) if token not in ids]:
        raise InputError(f"the tokenizer lacks {', '.join(missing)}, which transformers needs")
    min_pixels = metadata.settings.min_pixels or metadata.min_pixels
    settings = metadata.settings.override({"min_pixels": min_pixels})
    config = {
        **options.QWEN,
        **create_qwen_config(model.vision, model.decoder),
        **{key: ids[token] for key, token in _SPECIAL_TOKENS.items()},
        **_create_geometry_config(model.geometry),
        **processor.create_settings_entry(settings),
        "dtype": settings.dtype,
    }
    image_config = options.IMAGE_PROCESSOR | {
        "do_convert_rgb": True,
        "patch_size": model.vision.patch_size,
        "temporal_patch_size": model.vision.temporal_patch_size,
        "size": {"shortest_edge": min_pixels, "longest_edge": MAX_PIXELS},
    }
    return {
        "config.json": unflatten_mapping(config.items()),
        "generation_config.json": {
            "eos_token_id": [ids[_EOS_TOKEN], ids[_PAD_TOKEN]],
            "pad_token_id": ids[_PAD_TOKEN],
        },
        "processor_config.json": {
            "processor_class": "Qwen3VLProcessor",
            "image_processor": image_config | {"image_processor_type": "Qwen2VLImageProcessorFast"},
            "video_processor": image_config | {"video_processor_type": "Qwen3VLVideoProcessor"},
        },
        # This class loads `tokenizer.json` as stored. `Qwen2Tokenizer` tokenizes Hindi differently.
        "tokenizer_config.json": {
            "tokenizer_class": "TokenizersBackend",
            "eos_token": _EOS_TOKEN,
            "pad_token": _PAD_TOKEN,
        },
    }


def _create_geometry_config(geometry: GeometryConfig | None) -> dict[str, Any]:
    if geometry is None:
        return {"architectures": ["Qwen3_5ForConditionalGeneration"], "use_geometry_encoder": False}
    return options.GEOMETRY | {
        "architectures": ["Qwen3_5ForConditionalGenerationWithGeometry"],
        "use_geometry_encoder": True,
        "geometry_encoder_path": VGGT_PATH,
        "geometry_encoder_layers": [branch.level for branch in geometry.fusion],
        "geometry_fusion_layers": [branch.layer for branch in geometry.fusion],
    }
