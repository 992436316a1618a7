"""Validates the arguments of `convert` and `export`. This module imports no JAX."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from adageo_jax.converters.options import create_conversion_error, list_policy_problems
from adageo_jax.converters.qwen_sizes import parse_qwen_sizes
from adageo_jax.converters.sources import Source, download_source, find_local_source
from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import validate_output_directory
from adageo_jax.models.config import PAPER_FUSION
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.settings import Settings

FusionPair = tuple[int, int]  # a VGGT level and the decoder layer that receives its residual
_PAIRS_ADAPTER = pydantic.TypeAdapter(list[tuple[int, pydantic.NonNegativeInt]])


def locate_sources(
    policy: str | Path,
    vggt: str | Path | None,
    output_directory: Path,
    overrides: Mapping[str, Any],
    new_fusion: Sequence[FusionPair] | None,
) -> tuple[Path, Path | None]:
    """Returns the local paths of `policy` and `vggt`. VGGT is downloaded after validation."""
    validate_output_directory(output_directory)
    Settings().override(overrides).validate_storable()
    policy_path, vggt_path = find_local_source(policy), find_local_source(vggt) if vggt else None
    policy_path = policy_path or download_source(str(policy))
    source = Source(policy_path.parent if policy_path.is_file() else policy_path, {})
    config = source.read_config("config.json")
    if not config:
        raise InputError(f"{source.directory} has no config.json")
    try:
        parse_qwen_sizes(config, tied_head=True)
        select_fusion_pairs(config, new_fusion, has_vggt=bool(vggt))
    except InputError as error:
        problems = [str(error), *list_policy_problems(config)]
        raise create_conversion_error(source.directory, problems) from None
    return policy_path, (vggt_path or download_source(str(vggt))) if vggt else None


def open_exportable_checkpoint(directory: str | Path, output_directory: Path) -> Checkpoint:
    validate_output_directory(output_directory)
    checkpoint = Checkpoint(directory)
    if checkpoint.manifest.stream_frames:
        raise InputError(
            f"{directory} was trained in the stream layout, which the authors' code cannot run: it "
            "supports only the nine-frame window layout. To export, first fine-tune the checkpoint "
            "in the window layout, with `adageo train --config paper --init`"
        )
    return checkpoint


def select_fusion_pairs(
    config: Mapping[str, Any], new_fusion: Sequence[FusionPair] | None, has_vggt: bool
) -> Sequence[FusionPair]:
    """Returns the fusion pairs. `new_fusion` adds untrained branches to a policy without fusion."""
    pairs: Sequence[FusionPair] | None = read_trained_pairs(config)
    if new_fusion is not None:
        if pairs:
            raise InputError(f"its fusion {pairs} is already trained; remove --fusion")
        pairs = new_fusion
    elif pairs is None:
        pairs = PAPER_FUSION if has_vggt else ()
    if pairs and not has_vggt:
        raise InputError("fusion needs VGGT's checkpoint too: give --vggt facebook/VGGT-1B")
    return pairs


def read_trained_pairs(config: Mapping[str, Any]) -> list[FusionPair] | None:
    """Returns the fusion pairs in `config`, or None for a base model without geometry keys."""
    if "use_geometry_encoder" not in config:
        return None
    if not config["use_geometry_encoder"]:
        return []
    levels, layers = (config.get(f"geometry_{part}_layers") or [] for part in ("encoder", "fusion"))
    try:
        return _PAIRS_ADAPTER.validate_python(list(zip(levels, layers, strict=True)))
    except (TypeError, ValueError):
        raise InputError(
            f"geometry_encoder_layers={levels} and geometry_fusion_layers={layers} must be "
            "index lists of equal length"
        ) from None
