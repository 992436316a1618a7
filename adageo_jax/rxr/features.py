"""Precomputed features: RxR's BERT files, and views in the Matterport3D simulator's TSV format."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adageo_jax.core.errors import InputError
from adageo_jax.core.progress import track_progress
from adageo_jax.rxr import files, views
from adageo_jax.rxr.annotations import Guide
from adageo_jax.rxr.graphs import Graph

_TSV_FIELD_COUNT = 6  # scan, viewpoint, width, height, vertical field of view, features


def find_text_feature_files(directory: Path, guides: Sequence[Guide]) -> list[Path]:
    template = "{0.instruction_id:0>6}_{0.base_language}_text_features.npz"
    names = list(map(template.format, guides))
    archives = files.list_archives(directory)
    if missing_names := [name for name in dict.fromkeys(names) if name not in archives]:
        preview = files.format_name_preview(missing_names)
        raise InputError(f"{directory} lacks the text features {preview}")
    return [archives[name] for name in names]


def read_text_features(path: Path, width: int | None = None) -> Float[np.ndarray, "tokens width"]:
    features = files.read_arrays(path, ["features"]).get("features", np.zeros(0))
    if features.ndim != 2 or not features.size or features.dtype.kind != "f":
        raise InputError(f"{path} has no float `features` array of shape [tokens, width]")
    if features.shape[1] != (width or features.shape[1]):
        raise InputError(f"{path} has feature width {features.shape[1]}, expected {width}")
    if not np.isfinite(features).all():
        raise InputError(f"{path} has features that are not finite")
    return features


def read_tokens(path: Path) -> list[str]:
    tokens = files.read_arrays(path, ["tokens"]).get("tokens", np.zeros(0))
    if not tokens.size or tokens.dtype.kind not in "SU":
        raise InputError(f"{path} has no `tokens` array of strings")
    return files.decode_strings(tokens)


class ViewRow(NamedTuple):
    scan: str
    viewpoint: str
    encoded_features: str
    location: str  # the file and line, for error messages


def iterate_view_rows(path: Path) -> Iterator[ViewRow]:
    with files.open_text(path) as file:
        for line_number, line in enumerate(track_progress(file, path.name, "viewpoint"), 1):
            fields, location = line.rstrip().split("\t"), f"{path}, line {line_number}"
            if len(fields) >= _TSV_FIELD_COUNT:
                yield ViewRow(fields[0], fields[1], fields[_TSV_FIELD_COUNT - 1], location)
            elif line.strip():
                raise InputError(f"{location} lacks {_TSV_FIELD_COUNT} tab-separated fields")


def decode_views(row: ViewRow) -> Float[np.ndarray, "36 width"]:
    """Returns float16 features, with each view scaled to a mean square of 1."""
    try:
        values = np.frombuffer(base64.b64decode(row.encoded_features), "<f4")
        features = values.reshape(views.VIEW_COUNT, -1)
    except ValueError:
        features = np.zeros((0, 0), np.float32)
    if not features.size or not np.isfinite(features).all():
        raise InputError(f"{row.location} does not hold 36 views of finite float32 in base64")
    scale = np.sqrt(np.mean(np.square(features, dtype=np.float64), axis=1, keepdims=True))
    return (features / np.maximum(scale, 1e-12)).astype(np.float16)


def read_views(path: Path, graphs: Sequence[Graph]) -> Float[np.ndarray, "nodes 36 width"]:
    keys = [(graph.scan, name) for graph in graphs for name in graph.names]
    row_indices = {key: index for index, key in enumerate(keys)}
    table, loaded_keys = None, set()
    for row in iterate_view_rows(path):
        if (key := (row.scan, row.viewpoint)) not in row_indices:
            continue
        features, location = decode_views(row), row.location
        if table is None:
            table = np.zeros((len(keys), *features.shape), np.float16)
        if features.shape != table.shape[1:]:
            raise InputError(f"{location} has shape {features.shape}, expected {table.shape[1:]}")
        if key in loaded_keys and not np.array_equal(table[row_indices[key]], features):
            raise InputError(
                f"{location} repeats {row.viewpoint} in {row.scan} with other features"
            )
        table[row_indices[key]] = features
        loaded_keys.add(key)
    missing_names = [f"{name} in {scan}" for scan, name in keys if (scan, name) not in loaded_keys]
    if missing_names or table is None:
        raise InputError(f"{path} has no views of {files.format_name_preview(missing_names)}")
    return table


def format_view_lines(graph: Graph, features: Float[np.ndarray, "nodes 36 width"]) -> Iterator[str]:
    """Yields one TSV line per entry of `features`, starting at node 0."""
    camera = f"{views.WIDTH}\t{views.HEIGHT}\t{views.VFOV}"
    for node, panorama in enumerate(features):
        encoded_features = base64.b64encode(panorama.astype("<f4").tobytes()).decode()
        yield f"{graph.scan}\t{graph.names[node]}\t{camera}\t{encoded_features}\n"
