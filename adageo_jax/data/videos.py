"""Decoding a video into RGB frames, oriented as a player displays them."""

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from adageo_jax.core.errors import InputError
from adageo_jax.data.images import RgbArray, validate_image_size

MAX_UNSAMPLED_FPS = 15  # a video at or below this rate has one frame for each step
_TIMESTAMP_TOLERANCE_SECONDS = 0.001  # Matroska rounds to milliseconds
_DURATION_TOLERANCE_SECONDS = 0.05  # allows for an audio codec's padding
_TRANSPORT_PACKET_SIZES = (188, 192, 204)


def read_video_frames(path: Path, fps: float | None) -> Iterator[tuple[str, RgbArray]]:
    """Above `MAX_UNSAMPLED_FPS`, yields the first frame of each interval of 1/`fps` seconds."""
    frame_rate = _scan_packets(path)
    if round(frame_rate) <= MAX_UNSAMPLED_FPS:
        fps = None
    with _open_video(path) as video:
        stream = video.streams.video[0]
        previous_interval = None
        for index, frame in enumerate(video.decode(stream)):
            validate_image_size(path, frame.width, frame.height)
            seconds = index / frame_rate if frame.time is None else frame.time
            if index == 0:
                start_seconds, matrix = seconds, _get_display_matrix(frame)
            elapsed_seconds = seconds - start_seconds + _TIMESTAMP_TOLERANCE_SECONDS
            interval = index if fps is None else math.floor(elapsed_seconds * fps)
            if interval != previous_interval:
                previous_interval = interval
                width = round(frame.width * (stream.sample_aspect_ratio or 1))
                validate_image_size(path, width, frame.height)
                pixels = frame.to_ndarray(format="rgb24", width=width)
                yield f"frame {index} of {path}", _apply_display_matrix(pixels, matrix)


@contextlib.contextmanager
def _open_video(path: Path) -> Iterator[av.container.InputContainer]:
    try:
        # Given a file object and no protocols, a playlist cannot make FFmpeg open other URLs.
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options={"protocol_whitelist": "none"}) as video,
        ):
            if not video.streams.video or video.format.name == "tty":  # FFmpeg renders text files
                raise InputError(f"{path} is not a video")
            yield video
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot read {path} as a video: {error.strerror}") from None


def _scan_packets(path: Path) -> float:
    """Rejects a truncated file without decoding it, and returns the median frame rate.

    The rate in the header is wrong or absent when the frame rate is variable.
    """
    with _open_video(path) as video:
        stream = video.streams.video[0]
        timestamps, end_seconds = [], 0.0
        for packet in video.demux():
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None and packet.time_base:
                packet_end = (timestamp + (packet.duration or 0)) * packet.time_base
                end_seconds = max(end_seconds, float(packet_end))
                if packet.stream_index == stream.index:
                    timestamps.append(float(timestamp * packet.time_base))
        intervals = np.diff(np.unique(timestamps))
        end_seconds += intervals.max(initial=0)  # the last frame's duration may be unstated
        if truncation := _describe_truncation(video, path.stat().st_size, end_seconds):
            raise InputError(
                f"{path} is cut short: {truncation}; copy it again, or keep this part with "
                "`ffmpeg -i INPUT -c copy OUTPUT`"
            )
        if intervals.size:
            return 1 / float(np.median(intervals))
        return float(stream.guessed_rate or 1)


def _describe_truncation(
    video: av.container.InputContainer, file_size: int, end_seconds: float
) -> str | None:
    stream, container = video.streams.video[0], video.format.name.split(",")[0]
    duration = Fraction(0)  # for containers not named below, FFmpeg only estimates it
    if container == "mov":  # `stream.frames` includes frames that an edit list removes
        is_present = [entry.pos + entry.size <= file_size for entry in stream.index_entries]
        if not all(is_present):
            return f"it has {sum(is_present)} of its {len(is_present)} frames"
    elif container == "mpegts":  # MPEG-TS has no duration field
        if all(file_size % size for size in _TRANSPORT_PACKET_SIZES):
            return "it ends inside a packet"
    elif container == "avi":  # `stream.frames` includes empty entries for dropped frames
        duration = stream.frames * (stream.time_base or Fraction(0))
    elif container in ("matroska", "flv"):
        duration = Fraction(video.duration or 0, av.time_base)
    if duration > end_seconds + _DURATION_TOLERANCE_SECONDS:
        return f"it has {end_seconds:.1f} of its {float(duration):.1f} seconds"
    return None


def _get_display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Returns the 2x2 matrix that maps a stored row vector (x, y) to display coordinates."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2)
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]


def _apply_display_matrix(pixels: RgbArray, matrix: np.ndarray) -> RgbArray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    x_step, y_step = (-1 if scale < 0 else 1 for scale in matrix.diagonal())
    return pixels[::y_step, ::x_step]
