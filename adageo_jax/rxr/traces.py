"""Pose traces: an annotator's camera poses over time."""

import dataclasses
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float
from pydantic import Field

from adageo_jax.core.errors import InputError
from adageo_jax.data.episodes import ExternalSchema
from adageo_jax.rxr.files import decode_strings, read_arrays, read_json_records

PANORAMA_SHAPE = 128, 256  # rows and columns of a mask
_REQUIRED_KEYS = ("pano", "time", "extrinsic_matrix", "intrinsic_matrix")
_TEXT_MASK_KEYS = ("text_mask", "text_masks")  # the README and the files use different keys
_Y_UP_TO_Z_UP = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


@dataclasses.dataclass(frozen=True)
class PoseTrace:
    path: Path
    viewpoints: list[str]  # the viewpoint of each snapshot
    is_follower: bool
    audio_times: Float[np.ndarray, " snapshots"]  # seconds into the guide's recording
    rotations: Float[np.ndarray, "snapshots 3 3"]  # from OpenGL's camera axes to the graph's
    projections: Float[np.ndarray, "snapshots 4 4"]  # OpenGL projection matrices
    # The released masks, with one row per step of the path.
    image_mask: Bool[np.ndarray, "steps 128 256"] | None
    text_mask: Bool[np.ndarray, "steps tokens"] | None


class _Snapshot(ExternalSchema):
    id: str
    time: float
    exmat: list[float] = Field(min_length=16, max_length=16)
    inmat: list[float] = Field(min_length=16, max_length=16)


def format_trace_name(annotation_id: str, role: str) -> str:
    """Returns the trace file name for a guide's instruction_id or a follower's demonstration_id."""
    return f"{annotation_id:0>6}_{role}_pose_trace.npz"


def read_trace(path: Path) -> PoseTrace:
    """Reads a released .npz file, or JSON lines of snapshots."""
    if path.suffix == ".npz":
        arrays = read_arrays(path, [*_REQUIRED_KEYS, "audio_time", "image_mask", *_TEXT_MASK_KEYS])
    else:
        records = read_json_records(path)
        snapshots = [_Snapshot.parse(values, location) for location, values in records]
        columns = zip(*(vars(snapshot).values() for snapshot in snapshots), strict=True)
        arrays = dict(zip(_REQUIRED_KEYS, map(np.array, columns), strict=True))
    if missing_keys := [name for name in _REQUIRED_KEYS if name not in arrays]:
        raise InputError(f"{path} is not a pose trace: it has no {', '.join(missing_keys)}")
    if not (count := arrays["pano"].size) or arrays["pano"].dtype.kind not in "SU":
        raise InputError(f"{path} has no viewpoint names in `pano`")

    def get_floats(name: str, *shape: int) -> np.ndarray:
        array = arrays[name]
        if array.dtype.kind not in "fiu" or array.size != np.prod([count, *shape]):
            raise InputError(f"{path}: {name} is {array.shape} of {array.dtype} for {count} poses")
        if not np.isfinite(array).all():
            raise InputError(f"{path}: {name} is not finite")
        return array.reshape(count, *shape).astype(float)

    def get_mask(name: str, ndim: int) -> np.ndarray | None:
        array = arrays.get(name)
        if array is not None and (array.ndim != ndim or array.dtype.kind not in "bfiu"):
            raise InputError(f"{path}: {name} is {array.shape} of {array.dtype}, not a mask")
        return None if array is None else array > 0

    rotations = _Y_UP_TO_Z_UP @ get_floats("extrinsic_matrix", 4, 4)[:, :3, :3]
    projections = get_floats("intrinsic_matrix", 4, 4)
    if not np.allclose(rotations @ rotations.mT, np.eye(3), atol=0.01):
        raise InputError(f"{path}: extrinsic_matrix is not a row-major camera pose")
    if not np.allclose(projections[:, 3], (0, 0, -1, 0), atol=1e-4):
        raise InputError(f"{path}: intrinsic_matrix is not a row-major OpenGL projection")
    return PoseTrace(
        path=path,
        viewpoints=decode_strings(arrays["pano"]),
        is_follower="audio_time" in arrays,
        audio_times=get_floats("audio_time" if "audio_time" in arrays else "time"),
        rotations=rotations,
        projections=projections,
        image_mask=get_mask("image_mask", 3),
        text_mask=get_mask(_TEXT_MASK_KEYS[_TEXT_MASK_KEYS[1] in arrays], 2),
    )
