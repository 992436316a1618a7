"""Convert, replay, train and evaluate. CI also runs this at the lowest declared versions."""

import av
import numpy as np
import pytest

from adageo_jax.data.frames import read_frames
from tests.conftest import ROOT
from tests.support.generated import SPLIT, get_house_dataset
from tests.support.recordings import POLICY, VGGT, OracleCase

BT709 = 1  # FFmpeg's AVCOL_SPC_BT709


def write_video(path, frames, codec, pixel_format, colorspace=None):
    with av.open(path, "w") as container:
        size = {"width": frames[0].width, "height": frames[0].height}
        stream = container.add_stream(codec, rate=2, pix_fmt=pixel_format, **size)
        if colorspace:
            stream.codec_context.colorspace = colorspace
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def test_bt709_video_decodes_to_expected_colours(tmp_path):
    green = np.uint8([173, 42, 26])  # BT.709's Y, Cb and Cr; as BT.601 they are (20, 255, 9)
    planes = np.broadcast_to(green[:, None, None], (3, 16, 16)).copy()
    frame = av.VideoFrame.from_ndarray(planes, "yuv444p")
    frame.colorspace = BT709
    write_video(tmp_path / "green.mkv", [frame], "ffv1", "yuv444p", BT709)
    [(_, rgb)] = read_frames(tmp_path / "green.mkv")
    np.testing.assert_allclose(rgb[8, 8], [0, 255, 0], atol=2)


@pytest.mark.slow
def test_converted_checkpoint_replays_video_with_oracle_logprobs(cli, tmp_path):
    case, checkpoint, video = OracleCase("nav"), tmp_path / "checkpoint", tmp_path / "route.mov"
    cli.json("convert", "--policy", POLICY, "--vggt", VGGT, "--out", checkpoint)
    write_video(video, [*map(av.VideoFrame.from_ndarray, case.frames[:2])], "png", "rgb24")
    flags = [f"--config.{key}={value}" for key, value in case.overrides.items()]
    flags.append("--config.min_pixels=4096")  # as in the oracle's processor
    inputs = "--checkpoint", checkpoint, "--frames", video, "--instruction", case.instruction
    result = cli.json("replay", *inputs, *flags)
    np.testing.assert_allclose(result["logprobs"], case.expected["action_logprobs"][:2], atol=2e-4)


@pytest.mark.slow
def test_trained_policy_is_evaluated_and_reported(cli, tmp_path):
    data, run, scores = tmp_path / "data", tmp_path / "run", tmp_path / "scores"
    config = [f"--config={ROOT / 'tests/support/tiny_config.py'}"]
    config += ["--config.camera.width=32", "--config.camera.height=32"]
    episodes = "--data", get_house_dataset(), "--split", SPLIT, "--limit=2"
    cli.json("collect", *episodes, "--out", data, "--workers=1", *config)
    config += ["--config.train.steps=2", "--config.train.buckets=(96,)"]
    assert cli.json("train", "--data", data, "--out", run, *config)["finished"]
    result = cli.json(
        "eval", *episodes, "--checkpoint", run, "--out", scores, "--config.max_steps=3"
    )
    assert result["complete"] and result["episodes"] == 2
    [reported_run] = cli.json("report", scores, "--out", tmp_path / "report")["runs"]
    assert reported_run["ne"] == pytest.approx(result["ne"], abs=0.01)
