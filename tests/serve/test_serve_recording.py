"""Tests of the server's recordings as inputs of `replay`, `report` and `collect`."""

import errno
import io
import itertools
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

import adageo_jax
from adageo_client import Client, ServeError, drive
from adageo_jax import Action
from adageo_jax.data.frames import read_image
from adageo_jax.data.served import ServedEpisode
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.eval.report.sources import open_source
from adageo_jax.serve.server import Server
from tests.support.serving import (
    SETTINGS,
    TOKEN,
    create_random_image,
    create_recording_directory,
    encode_test_image,
    start_test_server,
)

LEFT, FORWARD, STOP = Action.TURN_LEFT, Action.MOVE_FORWARD, Action.STOP
OPERATOR_ACTIONS = [None, LEFT, None, None, FORWARD, None, None, None]


@pytest.fixture(scope="module")
def recorded_episode(tmp_path_factory):
    """Records an episode with operator labels and one without. Returns the first and its moves."""
    directory, moves = tmp_path_factory.mktemp("served") / "recordings", []
    settings = SETTINGS.override({"max_steps": 8, "motion.turn": 90, "camera.hfov": 60})
    frames = (create_random_image(seed, (80, 45), "JPEG") for seed in range(99))
    recordings = create_recording_directory(directory, settings)
    with start_test_server(settings=settings, recordings=recordings) as server:
        client = Client(server.url)
        drive(
            client,
            " Go on.\n",
            camera=lambda: next(frames),
            move=lambda *move: moves.append(move),
            stop=lambda: None,
            hfov=69,
            operator=lambda step: getattr(OPERATOR_ACTIONS[step.number], "name", None),
        )
        [labeled_directory] = directory.iterdir()
        client.open("Never begun.")
        client.open("Wait.").step(create_random_image(0))
    return labeled_directory, moves


@pytest.fixture
def recording_copy(recorded_episode, tmp_path):
    return shutil.copytree(recorded_episode[0], tmp_path / "original")


def build_collect_arguments(source, out):
    return "collect", "--recordings", source, "--out", out, "--workers=1"


@pytest.fixture
def replica_device():
    """Uses the replica's device context, so that `replay` reuses the server's executables."""
    with jax.default_device(jax.devices()[0]):
        yield


def test_serve_command_records_and_matches_replay(
    cli, tmp_path, tiny_checkpoint, monkeypatch, replica_device
):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    flags = "--record", tmp_path / "recordings", "--token-file", tmp_path / "token"
    flags += "--checkpoint", tiny_checkpoint, "--config.camera.hfov=100"
    uploads = [
        create_random_image(0, (1280, 720), "JPEG"),
        create_random_image(1, (64, 32)),
        create_random_image(2, (90, 160)),
        create_random_image(3),
    ]
    # A wide frame and a portrait one, each with and without its field of view.
    image_paths = [tmp_path / "wide.png", tmp_path / "portrait.png"]
    for path, size in zip(image_paths, [(640, 360), (36, 64)], strict=True):
        path.write_bytes(create_random_image(4, size))
    steps, image_steps = [], {}

    def run_client(server):
        client = Client(server.url, TOKEN, timeout=60)
        with pytest.raises(ServeError, match=r"bad_instruction.*4096 tokens"):
            client.open("left " * 5000)
        for path, hfov in itertools.product(image_paths, [None, 120]):
            with client.open("Stop.", hfov) as episode:
                image_steps[path, hfov] = episode.step(path.read_bytes())
            shutil.rmtree(tmp_path / "recordings" / episode.recording)
        steps.extend(map(client.open("Turn left, then stop. ", hfov=69).step, uploads))
        signal.raise_signal(signal.SIGHUP)

    monkeypatch.setattr(Server, "wait_for_signal", run_client)
    assert cli.json("serve", "--port=0", *flags)["steps"] == 8
    assert "ready at http://127.0.0.1:" in cli.stderr and TOKEN not in cli.stderr

    [directory] = (tmp_path / "recordings").iterdir()
    replay_arguments = "replay", "--checkpoint", tiny_checkpoint, "--frames"
    result = cli.json(*replay_arguments, directory)
    assert result["logprobs"] == [step.logprobs for step in steps]
    assert result["recorded"] == {"steps": 4, "same_actions": 4, "largest_difference": 0}
    assert result["settings"]["camera"]["hfov"] == 100
    assert (
        cli.json(*replay_arguments, directory, "--instruction=Stop.")["recorded"][
            "largest_difference"
        ]
        > 0
    )
    assert "4 of 4 actions are the recording's" in cli.text(*replay_arguments, directory)
    assert f"give one, such as {directory}" in cli.error(*replay_arguments, directory.parent)
    assert "give --instruction" in cli.error(*replay_arguments, directory / "frames")
    assert "give no --hfov" in cli.error(*replay_arguments, directory, "--hfov=69")
    assert str(tiny_checkpoint.parent) not in (directory / "served.json").read_text()

    for (path, hfov), step in image_steps.items():
        flags = ["--instruction=Stop.", "--config.camera.hfov=100"] + ["--hfov=120"] * bool(hfov)
        assert cli.json(*replay_arguments, path, *flags)["logprobs"] == [step.logprobs]
        assert ("is cropped" in cli.stderr) == (step.cropped_fraction > 0) == bool(hfov)
    policy = adageo_jax.load(tiny_checkpoint, {"camera.hfov": 100})
    batch = policy.start_batch(["Go."], hfov=30)
    for (path, hfov), step in image_steps.items():
        assert policy.start("Stop.", hfov).step(read_image(path)).logprobs.tolist() == step.logprobs
        if hfov:
            batch.reset(0, "Stop.", hfov)
            batch.reset(0, "Stop.")
            assert batch.step([read_image(path)])[0].logprobs.tolist() == step.logprobs
    assert len({tuple(step.logprobs) for step in image_steps.values()}) == 4


@pytest.mark.parametrize(
    "image_format, quarter_turns, suffix",
    [("JPEG", 0, ".jpg"), ("JPEG", 1, ".png"), ("PNG", 0, ".png"), ("PNG", 1, ".png")],
)
def test_recording_has_upright_pixels_and_no_metadata(
    tmp_path, image_format, quarter_turns, suffix
):
    secret, exif, text_chunks = b"private-location", Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Orientation] = 6 if quarter_turns else 1
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: secret.decode()}
    text_chunks.add_text("Comment", secret.decode())
    metadata = dict.fromkeys(["xmp", "comment", "icc_profile"], secret)
    image = Image.open(io.BytesIO(create_random_image(0, (48, 64) if quarter_turns else (64, 48))))
    upload = (
        encode_test_image(image, image_format, exif=exif, pnginfo=text_chunks, **metadata) + secret
    )
    with start_test_server(recordings=create_recording_directory(tmp_path)) as server:
        step = Client(server.url).open("Go.").step(upload)
    [path] = tmp_path.glob("*/frames/*")
    with Image.open(path) as recorded_image:
        expected_rgb = np.rot90(Image.open(io.BytesIO(upload)), -quarter_turns)
        np.testing.assert_array_equal(recorded_image, expected_rgb)
        assert not recorded_image.getexif() and "icc_profile" not in recorded_image.info
    assert path.suffix == suffix and secret not in path.read_bytes()
    assert server.policy.start("Go.").step(read_image(path)).logprobs.tolist() == step.logprobs


def test_recording_stores_size_of_small_frames(tmp_path):
    with start_test_server(recordings=create_recording_directory(tmp_path)) as server:
        (episode := Client(server.url).open("Go.")).step(create_random_image(0, (32, 24)))
    camera, _ = ServedEpisode.read(tmp_path / episode.recording).camera_and_motion
    assert (camera.width, camera.height) == (32, 24)


def test_collect_labels_only_operator_actions_and_keeps_earlier_frames(
    cli, recorded_episode, tmp_path
):
    labeled_directory, moves = recorded_episode
    result = cli.json(*build_collect_arguments(labeled_directory.parent, tmp_path / "data"))
    assert "left out: 1 of 2 episodes" in cli.stderr
    assert (result["frames"], result["samples"]) == (5, 2)
    data = Trajectories(tmp_path / "data")
    [route] = data.routes
    assert (route.actions, route.instructions) == (tuple(OPERATOR_ACTIONS[:5]), (" Go on.\n",))
    assert (data.camera.hfov, data.motion.turn, data.manifest.format_version) == (60, 90, 2)
    for step in range(5):
        recorded_rgb = read_image(labeled_directory / f"frames/0000{step}.png")
        np.testing.assert_array_equal(data.frame(0, step), recorded_rgb)
    assert (moves[1], moves[4]) == ((0, 90), (0.25, 0))

    [unlabeled_directory] = set(labeled_directory.parent.iterdir()) - {labeled_directory}
    assert "only those become labels" in cli.error(
        *build_collect_arguments(unlabeled_directory, tmp_path / "none")
    )


def test_collect_rejects_mixed_motions(cli, recording_copy, tmp_path):
    header = shutil.copytree(recording_copy, tmp_path / "modified") / "served.json"
    header.write_text(header.read_text().replace('"turn": 90.0', '"turn": 30.0'))
    assert "turn=30.0, but original has" in cli.error(
        *build_collect_arguments(tmp_path, tmp_path / "data")
    )


def test_report_embeds_recordings_without_metrics(cli, recorded_episode, tmp_path):
    labeled_directory, moves = recorded_episode
    runs = cli.json("report", labeled_directory.parent, labeled_directory, "--out", tmp_path)[
        "runs"
    ]
    assert [(run["episodes"], run["recordings"]["embedded"]) for run in runs] == [(2, 2), (1, 1)]
    assert all(run["sr"] is None and "accuracy" not in run for run in runs)
    [row] = open_source(labeled_directory).rows
    assert (row.operated, row.actions[-1], row.forced_stop) == ([1, 4], STOP, True)
    position, heading = 0, -1j  # x + zi
    for forward_m, turn_left_deg in moves:
        position, heading = position + forward_m * heading, heading * (-1j) ** (turn_left_deg / 90)
    assert row.positions[-1] == pytest.approx((position.real, 0, position.imag))


def test_report_rejects_symlink_outside_recording(cli, recording_copy, tmp_path):
    (recording_copy / "frames/00003.png").rename(tmp_path / "private.png")
    (recording_copy / "frames/00003.png").symlink_to(tmp_path / "private.png")
    [run] = cli.json("report", recording_copy, "--out", tmp_path / "report")["runs"]
    assert run["recordings"]["unreadable"] == 1


def test_operator_action_is_idempotent_and_immutable(tmp_path):
    with start_test_server(recordings=create_recording_directory(tmp_path)) as server:
        episode = (client := Client(server.url)).open("Go.")
        episode.step(create_random_image(0))
        for _ in range(2):
            episode.operator_took("STOP")
        for action, code in ("TURN_LEFT", "conflict"), ("left", "bad_request"):
            with pytest.raises(ServeError, match=code):
                episode.operator_took(action)
        with pytest.raises(ServeError, match="out_of_order"):
            client.request(
                "POST", f"/v1/episodes/{episode.id}/steps/1/operator", {"action": "STOP"}
            )
        assert ServedEpisode.read(tmp_path / episode.recording).operator == [STOP]


def test_full_disk_ends_episode_and_keeps_earlier_steps(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/secret")

    with start_test_server(recordings=create_recording_directory(tmp_path)) as server:
        episode, other_episode = (Client(server.url).open("Go.") for _ in range(2))
        first_step = episode.step(create_random_image(0))
        monkeypatch.setattr(os, "fsync", raise_disk_full)
        for open_episode in episode, other_episode:
            with pytest.raises(ServeError, match=r"^recording_failed: .* left on device$"):
                open_episode.step(create_random_image(1))
        monkeypatch.undo()
        with pytest.raises(ServeError, match=r"episode_ended.*No space"):
            episode.step(create_random_image(1))
        assert not server.policy.episodes
    [directory] = tmp_path.iterdir()
    assert [list(step.logprobs) for step in ServedEpisode.read(directory).steps] == [
        first_step.logprobs
    ]
    assert [path.name for path in directory.glob("frames/*")] == ["00000.png"]


def test_truncated_last_line_drops_only_that_step(recording_copy):
    (recording_copy / "steps.jsonl").write_bytes(
        (recording_copy / "steps.jsonl").read_bytes()[:-20]
    )
    episode = ServedEpisode.read(recording_copy)
    assert episode.operator == OPERATOR_ACTIONS[:7] and len(episode.list_frame_paths()) == 7


@pytest.mark.parametrize(
    "name, old, new, expected_message",
    [
        ("frames/00002.png", None, None, "one frame for each of its 8 steps"),
        ("served.json", '"format_version": 1', '"format_version": 2', "another format version"),
        ("steps.jsonl", '{"step": 2,', '{"step" 2,', "line 4 is not JSON"),
        ("steps.jsonl", '{"step": 2,', '{"step": 3,', "line 4 should be step 2"),
        ("steps.jsonl", '1, "operator": 2', '6, "operator": 2', "no step 6 before it"),
        ("steps.jsonl", '"operator": 2', '"operator": 7', "line 3: operator"),
    ],
)
def test_corrupt_recording_reports_cause(
    cli, recording_copy, tmp_path, name, old, new, expected_message
):
    path = recording_copy / name
    if old is None:
        path.unlink()
    else:
        path.write_text(path.read_text().replace(old, new))
    assert expected_message in cli.error(
        *build_collect_arguments(recording_copy, tmp_path / "data")
    )
