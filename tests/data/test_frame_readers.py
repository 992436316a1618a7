"""Reading frames from videos and directories of images."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from adageo_jax import InputError
from adageo_jax.data.frames import list_image_files, read_frames, read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)


def write_video(path, timestamps, rate=30, codec="png", configure_stream=None, options=None):
    """`timestamps` are in units of 1/`rate` seconds."""
    with av.open(path, "w", options=options) as video:
        pixel_format = "rgb24" if codec == "png" else "yuv420p"
        stream = video.add_stream(codec, rate, width=32, height=16, pix_fmt=pixel_format)
        if configure_stream:
            configure_stream(stream)
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(np.roll(PIXELS, index, axis=1), "rgb24")
            frame.pts, frame.time_base = timestamp, 1 / Fraction(rate)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


def read_indices(path, **options):
    return [int(name.split()[1]) for name, _ in read_frames(path, **options)]


@pytest.mark.parametrize(
    ("name", "rate", "timestamps", "options", "expected"),
    [
        ("a.mp4", 30, range(40), {}, [0, 15, 30]),
        ("a.mkv", Fraction(30_000, 1001), range(40), {}, [0, 15, 30]),
        ("a.ts", 30, range(40), {"fps": 3}, [0, 10, 20, 30]),
        ("a.h264", 30, range(40), {}, [0, 15, 30]),
        ("a.mp4", 30, range(5), {"fps": None}, [0, 1, 2, 3, 4]),
        ("a.mkv", 15, range(6), {}, [0, 1, 2, 3, 4, 5]),
        ("a.mkv", 30, [0, 1, 2, 3, 16, 17, 18, 60], {}, [0, 4, 7]),
    ],
)
def test_only_video_over_15_fps_is_sampled(tmp_path, name, rate, timestamps, options, expected):
    path = write_video(tmp_path / name, timestamps, rate, "libx264")
    assert read_indices(path, **options) == expected


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ((0, 1, -1, 0), np.rot90(PIXELS, -1)),
        ((0, -1, 1, 0), np.rot90(PIXELS)),
        ((-1, 0, 0, -1), PIXELS[::-1, ::-1]),
        ((-1, 0, 0, 1), PIXELS[:, ::-1]),
        ((1, 0, 0, -1), PIXELS[::-1]),
        ((0, 1, 1, 0), PIXELS.swapaxes(0, 1)),
    ],
)
def test_display_matrix_is_applied(tmp_path, matrix, expected):
    path = write_video(tmp_path / "a.mov", [0])
    content = bytearray(path.read_bytes())
    # The track header's 3x3 matrix, in 16.16 fixed point.
    struct.pack_into(">2i4x2i", content, content.rindex(b"tkhd") + 44, *(n << 16 for n in matrix))
    path.write_bytes(content)
    [(_, frame)] = read_frames(path)
    np.testing.assert_array_equal(frame, expected)


def test_non_square_pixels_are_resampled(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    [(_, frame)] = read_frames(write_video(tmp_path / "a.mp4", [0], 30, "mpeg4", set_aspect_ratio))
    assert frame.shape == (16, 48, 3)


def test_trimmed_mp4_and_variable_rate_avi_are_read(tmp_path):
    def set_keyframe_interval(stream):
        stream.codec_context.gop_size = 4

    # Negative timestamps become an edit list, as with `ffmpeg -ss ... -c copy`.
    path = write_video(tmp_path / "a.mp4", range(-10, 10), 10, "libx264", set_keyframe_interval)
    assert len(read_indices(path)) == 10
    assert len(read_indices(write_video(tmp_path / "a.avi", [0, 1, 5, 9], 10))) == 4


@pytest.mark.parametrize("suffix", ["avi", "flv", "mkv", "mp4", "ts", "webm"])
def test_truncated_video_is_rejected_before_first_frame(tmp_path, suffix):
    codec = "libvpx" if suffix == "webm" else "libx264"
    options = {"movflags": "faststart"} if suffix == "mp4" else None
    path = write_video(tmp_path / f"a.{suffix}", range(60), 10, codec, options=options)
    assert len(read_indices(path)) == 60
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 | 1])
    with pytest.raises(InputError, match=f"a.{suffix} is cut short"):
        next(read_frames(path))


def test_audio_longer_than_the_video_is_not_truncation(tmp_path):
    def add_audio(stream):
        audio_stream = stream.container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        stream.container.mux([*audio_stream.encode(frame), *audio_stream.encode()])

    path = write_video(tmp_path / "a.mkv", range(5), 10, "mpeg4", add_audio)
    assert len(read_indices(path)) == 5


@pytest.mark.parametrize(
    "stems",
    [
        ["frame_0", "frame_0.25", "frame_0.5", "frame_1.0", "frame_10"],
        ["0s", "0.25s", "0.5s", "1s", "1.5s"],
        ["t0.05", "t0.125", "t0.20", "t0.3"],
        ["1700000000.25_rgb", "1700000000.5_rgb", "1700000001_rgb"],
        ["1700000000.000000001", "1700000000.000000002", "1700000000.1"],
        ["ep1.9", "ep1.10", "ep1.11"],
        ["walk1_a", "walk1_b"],
        ["1700000000.33333333", "1700000000.100000000"],
        ["photo (1)", "photo (2)", "photo (10)"],
    ],
)
def test_image_files_are_sorted_by_time(tmp_path, stems):
    for stem in stems:
        (tmp_path / f"{stem}.png").touch()
    assert [path.stem for path in list_image_files(tmp_path)] == stems


@pytest.mark.parametrize(
    "stems, message",
    [
        (["ep1.1", "ep1.5", "ep1.9", "ep1.13"], "whether the dot is a decimal point"),
        (["t_0.1", "t_0.25", "t_0.30", "t_0.4"], "whether the dot is a decimal point"),
        (["rgb_1", "mask_1", "rgb_2", "mask_2"], "the same frame number"),
        (["f_1", "f_2", "f_2 (1)"], "a copy of f_2"),
    ],
)
def test_ambiguous_file_names_are_rejected(tmp_path, stems, message):
    for stem in stems:
        (tmp_path / f"{stem}.png").touch()
    with pytest.raises(InputError, match=message):
        list_image_files(tmp_path)


def test_avif_and_jfif_files_are_read(tmp_path):
    for name in ("0.jpg", "1.avif", "2.JFIF"):
        Image.fromarray(PIXELS).save(tmp_path / name)
    assert [frame.shape for _, frame in read_frames(tmp_path)] == [PIXELS.shape] * 3


@pytest.mark.parametrize(
    ("name", "mode", "message"),
    [
        ("3.HEIC", "RGB", "3.HEIC: .heic is unsupported"),
        ("3.png", "I;16", "3.png appears to be a depth image"),
        ("depth_1.png", "L", "depth_1.png have the same frame number"),
        ("depth_9.png", "L", "depth_9.png appears to be a depth image"),
        ("2_right.png", "RGB", "2_right.png have the same frame number"),
        ("2.png", "RGB", "2.png have the same frame number"),
    ],
)
def test_ambiguous_file_among_frames_is_reported(tmp_path, name, mode, message):
    for frame_name in ("1.jpg", "2.jpg"):
        Image.fromarray(PIXELS).save(tmp_path / frame_name)
    Image.new(mode, (32, 16)).save(tmp_path / name, "PNG")
    with pytest.raises(InputError, match=message):
        read_frames(tmp_path)


@pytest.mark.parametrize("pixel_format", ["gray16be", "rgb48be"])
def test_16_bit_images_must_use_their_range(tmp_path, pixel_format):
    def write_png(scale):
        values = PIXELS[..., 0] if pixel_format == "gray16be" else PIXELS
        encoder = av.CodecContext.create("png", "w")
        encoder.width, encoder.height, encoder.pix_fmt = 32, 16, pixel_format
        frame = av.VideoFrame.from_ndarray(values.astype(np.uint16) * scale, pixel_format)
        (tmp_path / "a.png").write_bytes(bytes([*encoder.encode(frame), *encoder.encode()][0]))
        return tmp_path / "a.png"

    np.testing.assert_array_equal(read_image(write_png(256))[..., 0], PIXELS[..., 0])
    for scale in 16, 64:  # 12-bit and 14-bit data
        with pytest.raises(InputError, match=r"a\.png has 16-bit samples"):
            read_image(write_png(scale))
