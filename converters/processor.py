"""Reads a PyTorch policy's tokenizer, image processor settings and exported `Settings`."""

from typing import Any, Literal

from adageo_jax.converters.sources import Source
from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import FrozenSchema, flatten_mapping
from adageo_jax.settings import Settings

AUTHORS_MIN_PIXELS = 200_704  # the authors' evaluation overrides the processor's value with this
SETTINGS_KEY = "adageo_jax"  # in an export's config.json; PyTorch code ignores it


class _Entry(FrozenSchema):
    format_version: Literal[1, 2]  # version 2 added `settings.min_pixels`
    settings: Settings


def create_settings_entry(settings: Settings) -> dict[str, Any]:
    return {SETTINGS_KEY: _Entry(format_version=2, settings=settings).model_dump()}


def read_stored_settings(policy: Source) -> Settings:
    """Returns the settings that `adageo export` stored, or the defaults."""
    entry = policy.read_config("config.json").get(SETTINGS_KEY)
    source = f"{SETTINGS_KEY} in config.json"
    return Settings() if entry is None else _Entry.parse(entry, source).settings


def read_image_settings(policy: Source) -> dict[str, Any]:
    """Reads the image settings: transformers 5 nests them; base models have a separate file."""
    nested = policy.read_config("processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else policy.read_config("preprocessor_config.json")


def read_min_pixels(policy: Source) -> Any:
    """Returns the minimum image area. The authors' processor stores only their training value."""
    config = policy.read_config("config.json")
    if "use_geometry_encoder" in config and SETTINGS_KEY not in config:
        return AUTHORS_MIN_PIXELS
    values = dict(flatten_mapping(read_image_settings(policy)))
    return values.get("min_pixels") or values.get("size.shortest_edge") or AUTHORS_MIN_PIXELS


def read_tokenizer_json(policy: Source) -> str:
    """Reads tokenizer.json if present, since `AutoTokenizer` tokenizes Hindi differently."""
    if policy.read_config("tokenizer.json"):
        return (policy.directory / "tokenizer.json").read_text("utf-8-sig", errors="replace")
    vocab, merges = policy.directory / "vocab.json", policy.directory / "merges.txt"
    if not (vocab.exists() and merges.exists()):
        raise InputError(
            f"{policy.directory} has no tokenizer.json; copy the one from the Qwen3.5 base model"
        )
    from transformers import Qwen3_5Tokenizer  # slow to import

    tokenizer = Qwen3_5Tokenizer.from_pretrained(
        policy.directory, vocab=str(vocab), merges=str(merges)
    )
    return tokenizer.backend_tokenizer.to_str()
