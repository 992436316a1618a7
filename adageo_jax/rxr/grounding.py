"""Masks of the words heard and the directions seen by an annotator at each step of a path."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from adageo_jax.core.errors import InputError
from adageo_jax.rxr import views
from adageo_jax.rxr.alignment import compute_start_times
from adageo_jax.rxr.annotations import Guide, TimedWord
from adageo_jax.rxr.traces import PANORAMA_SHAPE, PoseTrace, format_trace_name

PanoramaMasks = Bool[np.ndarray, "steps rows columns"]  # equirectangular, centred on heading 0
_VIEW_SAMPLE_HEIGHT = 24  # pixels
_POSE_TOLERANCE = 0.005  # closer poses are merged; a mask pixel is 0.025 radians
_POSE_BATCH_SIZE = 16


def get_trace_path(trace: PoseTrace, guide: Guide) -> list[str]:
    """Returns the guide's path if the trace visits exactly its viewpoints, else the trace's."""
    visited = [name for name, _ in itertools.groupby(trace.viewpoints)]
    subject = f"instruction {guide.instruction_id}"
    if visited[0] != guide.path[0]:
        raise InputError(f"{trace.path} starts at {visited[0]}, and {subject} at {guide.path[0]}")
    expected_name = format_trace_name(guide.instruction_id, "guide")
    is_guide_file = trace.path.name.endswith("_guide_pose_trace.npz")
    is_other_guide = is_guide_file and trace.path.name != expected_name
    is_released_guide = trace.path.suffix == ".npz" and not trace.is_follower
    if is_other_guide or (is_released_guide and not set(guide.path) <= set(visited)):
        raise InputError(f"{trace.path} is not the guide trace of {subject}")
    is_on_path = not trace.is_follower and set(visited) == set(guide.path)
    return list(guide.path) if is_on_path else visited


def _group_snapshots(trace: PoseTrace, path: Sequence[str]) -> list[Int[np.ndarray, " snapshots"]]:
    """Returns each step's snapshot indices; after backtracking, all those at its viewpoint."""
    runs = [(name, len(list(run))) for name, run in itertools.groupby(trace.viewpoints)]
    if [name for name, _ in runs] == list(path):
        return np.split(np.arange(len(trace.viewpoints)), np.cumsum([n for _, n in runs])[:-1])
    for name in path:
        if name not in trace.viewpoints:
            raise InputError(f"{trace.path} never visits {name}, so it is not a trace of this path")
    return [np.flatnonzero(np.equal(trace.viewpoints, name)) for name in path]


def compute_text_mask(
    trace: PoseTrace, path: Sequence[str], words: Sequence[TimedWord]
) -> Bool[np.ndarray, "steps words"]:
    """Masks the words started by the end of each step, even if a follower rewinds the audio."""
    if all(word.start_time is None for word in words):
        raise InputError("the instruction has no word with a start_time")
    arrivals = [0]  # a step ends at the first arrival at the next viewpoint
    for name in path[1:]:
        if name not in trace.viewpoints[arrivals[-1] :]:
            raise InputError(f"{trace.path} does not reach {name} in the order of the path")
        arrivals.append(trace.viewpoints.index(name, arrivals[-1]))
    last_snapshots = np.subtract([*arrivals[1:], len(trace.audio_times)], 1)
    end_times = np.maximum.accumulate(trace.audio_times)[last_snapshots]
    return compute_start_times(words) <= end_times[:, None]


def compute_panorama_masks(trace: PoseTrace, path: Sequence[str]) -> PanoramaMasks:
    """Masks the directions that were inside the camera frustum at any time during each step."""
    # Maps a direction to OpenGL's clip coordinates x, y and w.
    clip_matrices = trace.projections[:, [0, 1, 3], :3] @ trace.rotations.mT
    groups = _group_snapshots(trace, path)
    return np.array([_compute_visibility_mask(clip_matrices[indices]) for indices in groups])


def compute_view_weights(masks: PanoramaMasks) -> Float[np.ndarray, "steps 36"]:
    """Returns the fraction of each view's pixels that lie inside `masks`."""
    pixel_indices = _compute_view_pixel_indices(*masks.shape[1:])
    return masks.reshape(len(masks), -1)[:, pixel_indices].mean(-1, np.float32)


def _compute_visibility_mask(to_clip: Float[np.ndarray, "poses 3 3"]) -> np.ndarray:
    _, pose_indices = np.unique(np.rint(to_clip / _POSE_TOLERANCE), axis=0, return_index=True)
    rays = _compute_panorama_rays().reshape(-1, 3)
    hidden_indices = np.arange(len(rays))
    for poses in np.array_split(pose_indices, math.ceil(len(pose_indices) / _POSE_BATCH_SIZE)):
        x, y, w = (to_clip[poses].astype(np.float32) @ rays[hidden_indices].T).swapaxes(0, 1)
        hidden_indices = hidden_indices[(np.maximum(np.abs(x), np.abs(y)) > w).all(axis=0)]
    return np.isin(np.arange(len(rays)), hidden_indices, invert=True).reshape(PANORAMA_SHAPE)


@functools.cache
def _compute_panorama_rays() -> Float[np.ndarray, "rows columns 3"]:
    v, u = ((np.arange(count) + 0.5) / count - 0.5 for count in PANORAMA_SHAPE)
    return views.compute_direction(math.tau * u, -math.pi * v[:, None]).astype(np.float32)


@functools.cache
def _compute_view_pixel_indices(row_count: int, column_count: int) -> Int[np.ndarray, "36 pixels"]:
    heading, elevation = views.compute_angles(views.compute_view_rays(_VIEW_SAMPLE_HEIGHT))
    rows = (row_count * (0.5 - elevation / math.pi)).astype(int)
    columns = (column_count * (0.5 + heading / math.tau)).astype(int)
    return np.ravel_multi_index((rows, columns), (row_count, column_count), mode="wrap")
