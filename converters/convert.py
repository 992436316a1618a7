"""Converts PyTorch checkpoints to an adageo-jax checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from adageo_jax.converters import options, processor
from adageo_jax.converters.arguments import FusionPair, locate_sources
from adageo_jax.converters.plan import ConversionPlan
from adageo_jax.converters.sources import open_source
from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import write_directory_atomically
from adageo_jax.core.progress import track_progress
from adageo_jax.models.config import GeometryConfig
from adageo_jax.models.fusion import FusionBranch
from adageo_jax.models.navigator import get_parameters
from adageo_jax.policy.checkpoint import CheckpointMetadata, write_checkpoint
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.settings import Settings


def convert_checkpoint(
    policy: str | Path,
    vggt: str | Path | None,
    output_directory: Path,
    overrides: Mapping[str, Any],
    new_fusion: Sequence[FusionPair] | None = None,
    skip_patterns: Sequence[str] = (),
) -> tuple[ConversionPlan, Settings]:
    """Converts the sources, keeping their dtypes, and writes `output_directory` atomically."""
    policy_path, vggt_path = locate_sources(policy, vggt, output_directory, overrides, new_fusion)
    source = open_source(policy_path)
    settings = processor.read_stored_settings(source).override(overrides)
    plan = ConversionPlan(
        source, open_source(vggt_path) if vggt_path else None, new_fusion, skip_patterns
    )
    image_settings = processor.read_image_settings(source)
    supported_values = options.IMAGE_PROCESSOR | {"patch_size": plan.config.vision.patch_size}
    problems = [*options.list_unsupported_options(image_settings, supported_values), *plan.problems]
    try:
        tokenizer = processor.read_tokenizer_json(source)
        token_count = PromptTokenizer(tokenizer).vocabulary_size
        if token_count > (row_count := plan.config.decoder.vocabulary):
            problems.append(f"the tokenizer has {token_count} tokens, but vocab_size={row_count}")
    except InputError as error:
        problems.append(str(error))
    if problems:
        raise options.create_conversion_error(source.directory, problems)

    min_pixels = processor.read_min_pixels(source)
    fields = {"model": plan.config, "settings": settings, "min_pixels": min_pixels}
    metadata = CheckpointMetadata.parse(fields, "the image processor's settings")
    with write_directory_atomically(output_directory) as directory:
        progress = track_progress(plan.weights.items(), "convert", "tensor")
        weights = {name: mapping.to_jax(tensor.read()) for name, (tensor, mapping) in progress}
        if plan.fusion_is_new and (geometry := plan.config.geometry):
            weights.update(_initialize_fusion_weights(geometry, plan.config.decoder.width))
        write_checkpoint(directory, metadata, tokenizer, weights)
    return plan, settings


def _initialize_fusion_weights(geometry: GeometryConfig, decoder_width: int) -> dict[str, Any]:
    rngs, weights = nnx.Rngs(0), {}
    for index, config in enumerate(geometry.fusion):
        branch = FusionBranch(config, geometry.vggt.level_width, decoder_width, rngs)
        for name, weight in get_parameters(branch).items():
            weights[f"geometry.fusion.{index}.{name}"] = np.asarray(weight)
    return weights
