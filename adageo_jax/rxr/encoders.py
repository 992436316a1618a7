"""Identifies the encoder of precomputed features by comparing its outputs on shared inputs.

Feature files do not name their encoder, and related encoders have nearly the same statistics.
An agent therefore stores sketches (random projections) of sampled features with its weights.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import Float

from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.rxr.features import decode_views, iterate_view_rows, read_text_features
from adageo_jax.rxr.files import format_name_preview, list_archives

Sketches = dict[str, tuple[float, ...]]  # by "SCAN/VIEWPOINT", or by file name

_SKETCH_SIZE = 16
_MAX_SKETCHED_ROWS = 36  # every view of a panorama, or the first tokens of an instruction
_TEXT_SAMPLE_COUNT = 32  # for each split and language
_RELATIVE_TOLERANCE = 0.05  # covers extraction on other hardware, or in half precision
_HINT = "if the encoder is the same, or the difference is intended, add --allow-other-features"


class EncoderSketches(FrozenSchema):
    views: Sketches
    text: Sketches


def compute_encoder_sketches(
    view_features: Path | None, text_features: Path | None
) -> EncoderSketches:
    """Sketches sampled features of every scan and split, and skips corrupt entries."""
    view_sketches, text_sketches, seen_scans = {}, {}, set()
    for row in iterate_view_rows(view_features) if view_features else ():
        if row.scan not in seen_scans:
            with contextlib.suppress(InputError):
                view_sketches[f"{row.scan}/{row.viewpoint}"] = _compute_sketch(decode_views(row))
                seen_scans.add(row.scan)
    for path in _sample_text_files(text_features) if text_features else ():
        with contextlib.suppress(InputError):
            text_sketches[path.name] = _compute_sketch(read_text_features(path))
    return EncoderSketches(views=view_sketches, text=text_sketches)


def validate_encoders(
    expected: EncoderSketches, view_features: Path | None, text_features: Path | None
) -> None:
    if view_features:
        sketches = {}
        for row in iterate_view_rows(view_features):
            if (key := f"{row.scan}/{row.viewpoint}") in expected.views:
                sketches[key] = _compute_sketch(decode_views(row))
        _compare_sketches(f"--view-features {view_features}", sketches, expected.views)
    if text_features:
        sketches = {}
        for name, path in list_archives(text_features).items():
            if name in expected.text:
                sketches[name] = _compute_sketch(read_text_features(path))
        _compare_sketches(f"--text-features {text_features}", sketches, expected.text)


def _compare_sketches(source: str, sketches: Sketches, expected: Sketches) -> None:
    if not sketches:
        raise InputError(
            f"cannot verify that {source} comes from the encoder that the agent was trained on: "
            f"it needs the features of one of {format_name_preview(sorted(expected))}; {_HINT}"
        )
    for key, sketch in sorted(sketches.items()):
        if math.dist(sketch, expected[key]) > _RELATIVE_TOLERANCE * math.hypot(*expected[key]):
            raise InputError(
                f"{source} does not come from the encoder that the agent was trained on: "
                f"its features of {key} differ; {_HINT}"
            )


def _sample_text_files(directory: Path) -> Iterable[Path]:
    groups = defaultdict(list)
    for name, path in sorted(list_archives(directory).items()):
        groups[path.parent, name.removesuffix("_text_features.npz").rpartition("_")[2]].append(path)
    for paths in groups.values():
        yield from paths[:: math.ceil(len(paths) / _TEXT_SAMPLE_COUNT)]


def _compute_sketch(features: Float[np.ndarray, "rows width"]) -> tuple[float, ...]:
    values = features[:_MAX_SKETCHED_ROWS].astype(np.float64).ravel()
    projection = _create_projection(features.shape[1])
    return tuple((values @ projection[: values.size]).tolist())


@functools.cache
def _create_projection(width: int) -> Float[np.ndarray, "values sketch"]:
    # Sketches are stored, and NumPy keeps only RandomState's stream the same in every version.
    return np.random.RandomState(0).standard_normal((_MAX_SKETCHED_ROWS * width, _SKETCH_SIZE))
