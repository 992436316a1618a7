"""An episode's recording: a video, and snapshots of the geometry KV cache's retention."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
from jaxtyping import Float, UInt8

from adageo_jax.core.file_io import write_file_atomically
from adageo_jax.eval.runs import wrap_write_errors

RECORDINGS_DIRECTORY = "recordings"
VIDEO_SUFFIX, MEMORY_SUFFIX = ".mp4", ".npz"
FRAME_RATE = 5  # frame i, the input of action i, starts at i / FRAME_RATE seconds
MAX_SNAPSHOTS = 128  # one for each step would be quadratic in the episode's length


def format_recording_name(episode_id: str) -> str:
    """Returns a run-relative path with no suffix. `episode_id` may contain any character."""
    digest = hashlib.sha256(episode_id.encode(errors="replace")).hexdigest()[:8]
    return f"{RECORDINGS_DIRECTORY}/{re.sub('[^0-9A-Za-z_]', '_', episode_id)[:40]}-{digest}"


class Recorder:
    def __init__(self, video: av.container.OutputContainer, width: int, height: int) -> None:
        self._video, self._stride = video, 1
        # H.264 in yuv420p plays in every browser, but needs even dimensions.
        width, height = width + width % 2, height + height % 2
        video_format: Any = {"pix_fmt": "yuv420p", "width": width, "height": height}
        options = {"preset": "veryfast", "g": "25"}
        self._stream = video.add_stream("libx264", FRAME_RATE, options, **video_format)
        self._snapshots: list[UInt8[np.ndarray, "frames rows columns"]] = []

    def add(
        self,
        rgb: UInt8[np.ndarray, "height width 3"],
        retained_fractions: Float[np.ndarray, "frames rows columns"] | None,
    ) -> None:
        self._video.mux(self._stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        if retained_fractions is not None:
            self._stride *= 2 if len(self._snapshots) >= MAX_SNAPSHOTS else 1
            self._snapshots = [s for s in self._snapshots if (len(s) - 1) % self._stride == 0]
            self._snapshots.append(np.rint(255 * retained_fractions).astype(np.uint8))

    def _finish(self, path: Path) -> None:
        """Flushes the video, and saves the subsampled snapshots, including the last, to `path`."""
        self._video.mux(self._stream.encode())
        if self._snapshots:
            # [snapshots, frames, rows, columns]: each image token's retained fraction, of 255.
            fractions = np.zeros((len(self._snapshots), *self._snapshots[-1].shape), np.uint8)
            for padded_snapshot, snapshot in zip(fractions, self._snapshots, strict=True):
                padded_snapshot[: len(snapshot)] = snapshot
            steps = [len(snapshot) - 1 for snapshot in self._snapshots]
            with wrap_write_errors(path), write_file_atomically(path) as temporary_path:
                np.savez_compressed(temporary_path, steps=steps, shares=fractions)


@contextmanager
def open_recorder(stem: Path, width: int, height: int) -> Iterator[Recorder]:
    """Yields a recorder whose files are created only if the block succeeds."""
    path = stem.with_suffix(VIDEO_SUFFIX)
    with wrap_write_errors(path):
        stem.parent.mkdir(exist_ok=True)
        with (
            write_file_atomically(path) as temporary_path,
            av.open(temporary_path, "w", options={"movflags": "faststart"}) as video,
        ):
            recorder = Recorder(video, width, height)
            yield recorder
            recorder._finish(stem.with_suffix(MEMORY_SUFFIX))
