"""Encodes a run's recordings for embedding in the page."""

import collections
import gzip
import io
import itertools
import math
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from adageo_jax.data.frames import read_image
from adageo_jax.data.served import ServedEpisode, is_served
from adageo_jax.eval.recording import MEMORY_SUFFIX, VIDEO_SUFFIX, open_recorder
from adageo_jax.eval.report.page import encode_base64

_THUMBNAIL_PIXELS = 128 * 96
_SHEET_COLUMN_COUNT = 16
_CODEC_ERRORS = (av.FFmpegError, zipfile.BadZipFile, zlib.error)
_READ_ERRORS = (*_CODEC_ERRORS, OSError, EOFError, LookupError, StopIteration, ValueError)


class RecordingLoader:
    """Loads recordings until their total size reaches `max_bytes`, and counts the others."""

    def __init__(self, directory: Path, max_bytes: float) -> None:
        self._directory, self._is_full = directory.resolve(), False
        self.remaining_bytes = max_bytes
        self.counts = collections.Counter(embedded=0, over_limit=0, unreadable=0)

    def load_recording(self, stem: str) -> dict[str, Any] | None:
        try:
            media = None if self._is_full else self._read_recording(stem)
        except _READ_ERRORS:
            self.counts["unreadable"] += 1
            return None
        byte_count = sum(len(part) for part in (media or {}).values() if isinstance(part, str))
        if media is None or byte_count > self.remaining_bytes:
            self._is_full = True  # avoids decoding later videos only to discard them
            self.counts["over_limit"] += 1
            return None
        self.remaining_bytes -= byte_count
        self.counts["embedded"] += 1
        return media

    def _read_recording(self, stem: str) -> dict[str, Any]:
        if is_served(directory := self._resolve_path(stem)):
            episode = ServedEpisode.read(directory)
            frame_paths = [self._resolve_path(path) for path in episode.list_frame_paths()]
            return {"video": encode_base64(_encode_video(frame_paths)), "frames": len(frame_paths)}
        video = self._resolve_path(stem + VIDEO_SUFFIX).read_bytes()
        snapshot_path = self._resolve_path(stem + MEMORY_SUFFIX)
        # Forcing the MP4 demuxer prevents a playlist from opening other files.
        with av.open(io.BytesIO(video), "r", format="mp4") as container:
            stream = container.streams.video[0]
            media: dict[str, Any] = {"video": encode_base64(video), "frames": stream.frames}
            if snapshot_path.exists():
                media |= _encode_snapshots(snapshot_path)
                media |= _encode_thumbnails(container)
        return media

    def _resolve_path(self, name: str | Path) -> Path:
        """Rejects path traversal: a run may be untrusted, and its page may be published."""
        path = (self._directory / name).resolve()
        path.relative_to(self._directory)  # raises ValueError for a path outside
        return path


def _encode_video(frame_paths: list[Path]) -> bytes:
    """Encodes an MP4 as evaluation does. The server stores only images, to keep steps fast."""
    height, width, _ = read_image(frame_paths[0]).shape
    with tempfile.TemporaryDirectory() as directory:
        with open_recorder(stem := Path(directory, "video"), width, height) as recorder:
            for frame_path in frame_paths:
                recorder.add(read_image(frame_path), None)
        return stem.with_suffix(VIDEO_SUFFIX).read_bytes()


def _encode_snapshots(path: Path) -> dict[str, Any]:
    with np.load(path) as archive:
        steps, fractions = archive["steps"], archive["shares"]
    content = gzip.compress(fractions.astype(np.uint8).tobytes(), 6, mtime=0)
    return {
        "snapshots": steps.tolist(),
        "grid": fractions.shape[1:],  # frames, rows, columns
        "retained_fractions": encode_base64(content),
    }


def _encode_thumbnails(container: av.container.InputContainer) -> dict[str, Any]:
    """Packs all frames into one sprite sheet, because seeking to each takes a browser seconds."""
    stream = container.streams.video[0]
    first_frame = next(frames := container.decode(stream))
    scale = min(1, math.sqrt(_THUMBNAIL_PIXELS / (first_frame.width * first_frame.height)))
    width, height = math.ceil(scale * first_frame.width), math.ceil(scale * first_frame.height)
    row_count = math.ceil(stream.frames / _SHEET_COLUMN_COUNT)
    sheet = Image.new("RGB", (_SHEET_COLUMN_COUNT * width, row_count * height))
    for frame_index, frame in enumerate(itertools.chain([first_frame], frames)):
        row, column = divmod(frame_index, _SHEET_COLUMN_COUNT)
        thumbnail = frame.to_image(width=width, height=height, interpolation="AREA")
        sheet.paste(thumbnail, (column * width, row * height))
    sheet.save(jpeg := io.BytesIO(), "JPEG", quality=70)
    return {"sheet": encode_base64(jpeg.getvalue()), "thumbnail": [width, height]}
