"""`adageo replay`, and the image and video formats that it reads."""

from unittest import mock

import av
import numpy as np
import pytest
from PIL import Image

from adageo_jax import InputError
from adageo_jax.cli.main import main
from adageo_jax.data.frames import read_frames, read_image
from adageo_jax.policy.policy import Policy
from tests.support.recordings import OracleCase

CASE = OracleCase("nav")
FRAME = CASE.frames[0]


@pytest.fixture(scope="module", autouse=True)
def reuse_policies():
    """Each newly loaded policy traces its step again, which takes seconds."""
    load_policy, policies = Policy.from_checkpoint, {}

    def get_policy(checkpoint, settings):
        key = str(checkpoint.directory), settings
        if key not in policies:
            policies[key] = load_policy(checkpoint, settings)
        return policies[key]

    with mock.patch.object(Policy, "from_checkpoint", get_policy):
        yield


def build_arguments(checkpoint, frames, *flags, instruction=CASE.instruction):
    config_flags = [f"--config.{key}={value}" for key, value in CASE.overrides.items()]
    inputs = "--checkpoint", checkpoint, "--frames", frames, "--instruction", instruction
    return "replay", *inputs, *config_flags, *flags


def write_video(path, frames, rotation=0, fps=5):
    with av.open(path, "w", options={"movflags": "faststart"}) as video:
        height, width, _ = frames[0].shape
        stream = video.add_stream("png", fps, width=width, height=height, pix_fmt="rgb24")
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*(av.VideoFrame.from_ndarray(frame) for frame in frames), None]:
            video.mux(stream.encode(frame))
    return path


def test_directory_and_video_give_oracle_logprobs(cli, checkpoint, tmp_path):
    for step, frame in enumerate(CASE.frames[:12]):
        Image.fromarray(frame).save(tmp_path / f"frame{step}.PNG")
    (tmp_path / "._frame0.png").write_text("left by macOS")
    video = write_video(tmp_path / "route.mov", CASE.frames[:12])
    for frames in (tmp_path, video):
        result = cli.json(*build_arguments(checkpoint, frames))
        expected = CASE.expected["action_logprobs"][:12]
        np.testing.assert_allclose(result["logprobs"], expected, atol=2e-4)
        assert len(result["actions"]) == 12 and set(result["actions"]) <= {0, 1, 2, 3}
        assert "settings: dtype=float32" in cli.stderr


def test_camera_video_is_sampled_at_fps(cli, checkpoint, tmp_path):
    frames = [CASE.frames[index // 15] for index in range(45)]
    arguments = build_arguments(checkpoint, write_video(tmp_path / "route.mov", frames, fps=30))
    expected = CASE.expected["action_logprobs"][:3]
    np.testing.assert_allclose(cli.json(*arguments)["logprobs"], expected, atol=2e-4)
    assert "has 15 frames" in cli.error(*arguments, "--fps=10", "--config.max_steps=1")
    assert "has 45 frames" in cli.error(*arguments, "--fps=all", "--config.max_steps=1")


def test_text_output_lists_logprobs(capsys, checkpoint):
    first_frame = min((CASE.directory / "frames").iterdir())
    assert main(list(map(str, build_arguments(checkpoint, first_frame)))) == 0
    header, row = capsys.readouterr().out.splitlines()
    assert header.split()[2:] == ["STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT"]
    logprobs = [float(cell) for cell in row.split()[2:]]
    np.testing.assert_allclose(logprobs, CASE.expected["action_logprobs"][0], atol=3e-4)


def test_invalid_arguments_are_rejected(cli, checkpoint, tmp_path):
    def get_error(frames, *flags, **options):
        return cli.error(*build_arguments(checkpoint, frames, *flags, **options))

    frames = CASE.directory / "frames"
    assert "no directory or video" in get_error(tmp_path / "missing")
    assert "holds no images" in get_error(tmp_path)
    assert "instruction is empty" in get_error(frames, instruction=" ")
    assert "has 24 frames" in get_error(frames, "--config.max_steps=23")
    assert "unknown setting" in get_error(frames, "--config.steps=23")
    assert "hfov must be in degrees" in get_error(frames, "--hfov=1.2")
    assert "positive number or `all`" in get_error(frames, "--fps=nan")
    Image.fromarray(FRAME).save(tmp_path / "1.png")
    Image.fromarray(FRAME[1:]).save(tmp_path / "2.png")
    assert "2.png: the frame size changed" in get_error(tmp_path)
    (tmp_path / "2.png").write_bytes((tmp_path / "1.png").read_bytes()[:200])
    assert "cannot read" in get_error(tmp_path)
    (tmp_path / "route.mp4").write_text("not a video")
    assert "as a video" in get_error(tmp_path / "route.mp4")


@pytest.mark.parametrize(
    "names",
    [
        ["2", "10", "100"],
        ["frame-2", "Frame-10", "frame-011"],
        ["frame.2", "frame.9", "frame.10"],
        ["ep1.2", "ep1.5", "ep1.10"],
        ["1.1", "1.2", "1.10"],
        ["1700.25", "1700.5", "1701.0"],
        ["rgb_1700000000.25", "rgb_1700000000.5", "rgb_1700000001"],
        ["1700000000000000001", "1700000000000000002", "1700000000000000010"],
        ["2026-01-09_23.59.59", "2026-01-10_00.00.01", "2026-01-10_00.00.10"],
    ],
)
def test_frames_are_read_in_natural_order(tmp_path, names):
    for intensity, name in enumerate(names):
        Image.new("RGB", (2, 2), (intensity,) * 3).save(tmp_path / f"{name}.png")
    assert [frame[0, 0, 0] for _, frame in read_frames(tmp_path)] == [0, 1, 2]


def test_grey_transparent_and_rotated_images_decode_to_rgb(tmp_path):
    image, grey, path = Image.fromarray(FRAME), FRAME[..., :1].repeat(3, axis=2), tmp_path / "a.png"
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    for source_image, options, expected in [
        (Image.fromarray(FRAME[..., 0]), {}, grey),
        (Image.fromarray(FRAME[..., 0]).convert("LA"), {}, grey),
        (Image.fromarray(FRAME[..., 0].astype(np.uint16) * 257), {}, grey),
        (image.convert("RGBA"), {}, FRAME),
        (image.rotate(90, expand=True), {"exif": rotation_exif}, FRAME),
    ]:
        source_image.save(path, **options)
        np.testing.assert_array_equal(read_image(path), expected)


def test_rotated_video_decodes_upright(tmp_path):
    rotated_frame = np.rot90(FRAME, -1).copy()
    [(_, frame)] = read_frames(write_video(tmp_path / "route.mov", [rotated_frame], rotation=90))
    np.testing.assert_array_equal(frame, FRAME)


def test_oversized_image_is_rejected_before_decoding(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match="9000x9000; the limit is"):
        read_image(tmp_path / "huge.png")


def test_truncated_animated_and_non_video_files_are_rejected(tmp_path):
    video = write_video(tmp_path / "cut.mov", CASE.frames[:8])
    with av.open(video) as container:
        fifth_frame_offset = list(container.demux())[4].pos
    video.write_bytes(video.read_bytes()[:fifth_frame_offset])
    first_image, second_image = map(Image.fromarray, CASE.frames[:2])
    first_image.save(tmp_path / "moving.webp", save_all=True, append_images=[second_image])
    (tmp_path / "list.txt").write_text("frames/0001.png\n" * 300)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "header.ppm").write_text("P6 wide tall 255 ")
    for name, message in [
        ("cut.mov", "has 4 of its 8 frames"),
        ("moving.webp", "several frames"),
        ("list.txt", "not a video"),
        ("empty.mp4", "cannot read .*empty.mp4"),
        ("header.ppm", "cannot read .*header.ppm"),
    ]:
        with pytest.raises(InputError, match=message):
            list(read_frames(tmp_path / name))


def test_playlist_opens_no_other_file(tmp_path):
    write_video(tmp_path / "route.mov", [FRAME])
    (tmp_path / "list.txt").write_text("ffconcat version 1.0\nfile route.mov\n")
    with pytest.raises(InputError, match="as a video"):
        list(read_frames(tmp_path / "list.txt"))
