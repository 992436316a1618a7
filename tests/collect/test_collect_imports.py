"""Importing JanusVLN's and StreamVLN's frame directories, and users' recordings."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordReader
from PIL import Image, PngImagePlugin

from adageo_jax import Action
from adageo_jax.data.camera_fit import fit_frame
from adageo_jax.data.frames import read_image
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.settings import Camera
from tests.support.generated import SPLIT, get_house_dataset, iterate_episode_cases


def write_random_images(directory, names, seed=0, size=(16, 24)):
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for name in names:
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(directory / name)
    return [directory / name for name in names]


def read_records(out):
    return ArrayRecordReader(str(out / "00000.array_record")).read_all()


def summarize_routes(out):
    return [(route.actions, route.instructions) for route in Trajectories(out).routes]


@pytest.fixture
def janusvln_arguments(tmp_path):
    """Episodes 1 and 2 share their frames."""
    for _, episode, truth in list(iterate_episode_cases())[:3]:
        names = [f"step_{step:04}_{action.name}.png" for step, action in enumerate(truth.actions)]
        write_random_images(
            tmp_path / "images" / episode.episode_id, names, int(episode.trajectory_id)
        )
    source = "--janusvln", tmp_path / "images", "--data", get_house_dataset(), "--split", SPLIT
    return "collect", "--out", tmp_path / "out", *source, "--limit=3", "--workers=1"


def test_janusvln_is_copied_once_and_unchanged(cli, tmp_path, janusvln_arguments):
    result = cli.json(*janusvln_arguments, "--config.camera.hfov=90")
    _, episodes, truths = zip(*iterate_episode_cases(), strict=True)
    texts = tuple(episode.instruction.instruction_text for episode in episodes)
    expected = [(truths[0].actions, texts[:2]), (truths[2].actions, texts[2:3])]
    assert summarize_routes(tmp_path / "out") == expected
    files = [*sorted(tmp_path.glob("images/1/*")), *sorted(tmp_path.glob("images/3/*"))]
    assert read_records(tmp_path / "out") == [file.read_bytes() for file in files]
    assert result["camera"] == {"width": 24, "height": 16, "hfov": 90, "elevation": 1.25}
    assert "camera.hfov=90" in cli.stderr and "motion.turn=15" in cli.stderr


def test_invalid_janusvln_input_is_rejected(cli, tmp_path, janusvln_arguments):
    assert "turns 15 degrees, not 0.25 and 30" in cli.error(
        *janusvln_arguments, "--config.motion.turn=30"
    )
    assert "1 with no directory of frames" in cli.error(*janusvln_arguments, "--limit=4")
    [frame] = tmp_path.glob("images/3/step_0002_*")
    frame = frame.rename(frame.with_name("step_0002_LOOK_UP.png"))
    assert f"{frame} names no known action" in cli.error(*janusvln_arguments)
    frame.unlink()
    assert "missing or repeated just before" in cli.error(*janusvln_arguments)
    assert not (tmp_path / "out").exists()


def write_annotations(tmp_path, *entries):
    (tmp_path / "annotations.json").write_text(json.dumps(entries))
    return "collect", "--out", tmp_path / "out", "--streamvln", tmp_path, "--workers=1"


def create_entry(tmp_path, name, actions=(-1, 1, 3), instructions=("Go.",), seed=0):
    write_random_images(tmp_path / "images" / name / "rgb", ["001.jpg", "002.jpg", "003.jpg"], seed)
    return {"id": 1, "video": f"images/{name}", "instructions": instructions, "actions": actions}


def test_streamvln_labels_each_frame_with_the_next_action(cli, tmp_path):
    command = write_annotations(
        tmp_path,
        create_entry(tmp_path, "a", instructions=["One.", "Two."]),
        create_entry(tmp_path, "b", actions=[-1, 1, 3, 0], seed=1),
        create_entry(tmp_path, "c", instructions="Three."),
    )
    cli.json(*command)
    expected = [((1, 3, 0), ("One.", "Two.", "Three.")), ((1, 3, 0), ("Go.",))]
    assert summarize_routes(tmp_path / "out") == expected
    files = sorted(tmp_path.glob("images/[ab]/rgb/*"))
    assert read_records(tmp_path / "out") == [file.read_bytes() for file in files]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": [-1, 1, 7]}, "annotations.json, entry 0: unknown action 7"),
        ({"actions": [-1, 1]}, "has actions for 2 frames, but"),
        ({"actions": [1, 3, 0]}, "should start with -1"),
        ({"instructions": [" "]}, "an empty instruction"),
        ({"instructions": None}, "entry 0: instructions"),
        ({"video": "absent"}, "no directory of frames"),
    ],
)
def test_invalid_streamvln_input_is_rejected(cli, tmp_path, changes, message):
    assert message in cli.error(*write_annotations(tmp_path, create_entry(tmp_path, "a") | changes))


@pytest.fixture
def recording(tmp_path):
    directory = tmp_path / "walks" / "kitchen"
    write_random_images(directory / "frames", ["8.png", "9.bmp", "10.jpg", "11.png"])
    (directory / "instruction.txt").write_text("Walk to the\nkitchen.\n")
    (directory / "actions.txt").write_text("forward\nleft\nright\nstop\n")
    return directory


def build_arguments(recording):
    return (
        "collect",
        "--out",
        recording.parents[1] / "out",
        "--recordings",
        recording.parent,
        "--workers=1",
    )


@pytest.mark.parametrize(
    "actions_text",
    [
        "\ufeffMOVE_FORWARD\r\nTURN_LEFT\r\n\r\nTURN_RIGHT\r\nSTOP",
        "# the first try, by day\n Move forward \nturn-left  # at the door\nRight; stop,\n",
        "1, 2, 3, 0",
    ],
)
def test_action_files_accept_common_formats(cli, tmp_path, recording, actions_text):
    (recording / "actions.txt").write_bytes(actions_text.encode())
    (recording / "instruction2.txt").write_text("Find the stove.")
    cli.json(
        *build_arguments(recording.rename(recording.with_name(os.fsdecode(b"k\xfcche"))))
    )  # Latin-1
    assert summarize_routes(tmp_path / "out") == [
        (tuple(map(Action, (1, 2, 3, 0))), ("Walk to the kitchen.", "Find the stove."))
    ]


def test_recorded_frames_are_stored_upright_and_in_order(cli, tmp_path, recording):
    rotated_exif = Image.Exif()
    rotated_exif[0x0112] = 6
    [path] = write_random_images(recording / "frames", ["11.png"], size=(24, 16))
    Image.open(path).save(path, exif=rotated_exif)
    cli.json(*build_arguments(recording), "--recordings", recording)
    data = Trajectories(tmp_path / "out")
    for step, name in enumerate(["8.png", "9.bmp", "10.jpg", "11.png"]):
        np.testing.assert_array_equal(data.frame(0, step), read_image(recording / "frames" / name))
    cli.json(*build_arguments(recording), "--out", tmp_path / "small", "--image-format=jpeg")
    assert {record[:2] for record in read_records(tmp_path / "small")} == {b"\xff\xd8"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("actions.txt", b"forward\njump\nright\nstop", ", line 2: unknown action 'jump'"),
        ("actions.txt", b"forward\nleft\nstop", " has 3 actions, but"),
        ("actions.txt", b"forward\nstop\nleft\nstop", ": the last action must be `stop`"),
        ("actions.txt", None, ": No such file"),
        ("instruction.txt", None, ": No such file"),
        ("instruction.txt", b" \n", " is empty"),
        ("instruction.txt", b"To the caf\xe9.", " is not UTF-8"),
    ],
)
def test_recording_error_names_its_file(cli, recording, name, content, message):
    (recording / name).unlink()
    if content:
        (recording / name).write_bytes(content)
    assert f"{recording / name}{message}" in cli.error(*build_arguments(recording))


def test_corrupt_frame_is_named_and_the_run_resumes_after_its_replacement(cli, tmp_path, recording):
    path = recording / "frames" / "10.jpg"
    valid_copy = shutil.copy(path, tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    assert f"cannot read {path}" in cli.error(*build_arguments(recording))
    write_random_images(path.parent, [path.name], size=(32, 32))
    assert f"{path} is 32x32, but" in cli.error(*build_arguments(recording))
    assert not (tmp_path / "out/manifest.json").exists()
    shutil.copy(valid_copy, path)
    assert cli.json(*build_arguments(recording))["frames"] == 4


@pytest.mark.parametrize(
    "name", ["instruction - Copy.txt", "instruction_notes.txt", "Instruction2.TXT"]
)
def test_an_undocumented_instruction_file_name_is_rejected(cli, recording, name):
    (recording / name).write_text("Retake the third photo.")
    assert f"{recording / name} is not a valid instruction file name" in cli.error(
        *build_arguments(recording)
    )


def test_a_video_is_never_paired_with_actions(cli, recording):
    shutil.rmtree(recording / "frames")
    (recording / "walk.MOV").touch()
    assert f"{recording / 'walk.MOV'} is a video" in cli.error(*build_arguments(recording))


def test_a_depth_image_is_rejected_whatever_the_action_count(cli, recording):
    Image.new("I;16", (24, 16), 30_000).save(recording / "frames/12.png")
    assert "12.png appears to be a depth image" in cli.error(*build_arguments(recording))
    (recording / "frames/8.png").unlink()
    assert "12.png appears to be a depth image" in cli.error(*build_arguments(recording))


@pytest.mark.parametrize("hfov", [None, 100])
def test_frames_are_fitted_to_the_camera_without_loss(cli, tmp_path, recording, hfov):
    paths = write_random_images(recording / "frames", ["8.png"], size=(60, 4200))
    paths += write_random_images(recording / "frames", ["9.bmp", "10.jpg", "11.png"], size=(64, 36))
    flags = ["--config.camera.width=48", "--config.camera.height=32"]
    cli.json(*build_arguments(recording), *flags, *([f"--hfov={hfov}"] if hfov else []))
    dataset = Trajectories(tmp_path / "out")
    assert dataset.camera == Camera(width=48, height=32)
    for step, path in enumerate(paths):
        expected = fit_frame(read_image(path), dataset.camera, hfov).rgb
        np.testing.assert_array_equal(dataset.frame(0, step), expected)


def test_no_metadata_is_stored_and_pixels_are_unchanged(cli, tmp_path, recording):
    image, exif, text = (
        Image.open(recording / "frames/9.bmp").copy(),
        Image.Exif(),
        PngImagePlugin.PngInfo(),
    )
    exif.get_ifd(0x8825)[18] = "SECRET"  # GPS
    text.add_text("Location", "SECRET")
    options = {"exif": exif, "xmp": b"SECRET", "comment": b"SECRET\xff\xd9"}
    shutil.rmtree(recording / "frames")
    paths = write_random_images(recording / "frames", ["0.jpg", "1.jpg", "2.png", "3.webp"])
    image.save(paths[0], progressive=True, restart_marker_blocks=1, **options)
    image.save(paths[1], "MPO", save_all=True, append_images=[image], **options)
    image.save(paths[2], pnginfo=text, exif=exif)
    image.save(paths[3], **options)
    for path in paths[:3]:
        path.write_bytes(path.read_bytes() + b"SECRET")  # as a motion photo's video is appended
    cli.json(*build_arguments(recording))
    dataset, stored = Trajectories(tmp_path / "out"), read_records(tmp_path / "out")
    formats = [Image.open(io.BytesIO(record)).format for record in stored]
    assert formats == ["JPEG", "JPEG", "PNG", "PNG"]
    for step, path in enumerate(paths):
        assert b"SECRET" not in stored[step]
        np.testing.assert_array_equal(dataset.frame(0, step), read_image(path))


def test_no_absolute_path_is_stored(cli, tmp_path):
    valid_entry = create_entry(tmp_path, "a") | {"video": str(tmp_path / "images/a")}
    cli.json(*write_annotations(tmp_path, *[valid_entry] * 49, valid_entry | {"video": "absent"}))
    assert "absent" in (tmp_path / "out/report.json").read_text()
    for path in (tmp_path / "out").iterdir():
        assert bytes(tmp_path) not in path.read_bytes()


def test_streamvln_reads_the_annotations_of_every_rank(cli, tmp_path):
    entries = [create_entry(tmp_path, "a"), create_entry(tmp_path, "b", seed=1)]
    for rank, rank_entries in enumerate([entries[:1], [], entries[1:]]):
        (tmp_path / f"annotations_{rank}.json").write_text(json.dumps(rank_entries))
    (tmp_path / "summary.json").write_text("\n".join(map(json.dumps, entries)))
    command = "collect", "--out", tmp_path / "out", "--streamvln", tmp_path, "--workers=1"
    result = cli.json(*command)
    assert (result["episodes"], result["routes"], result["frames"]) == (2, 2, 6)
    (tmp_path / "annotations_1.json").unlink()
    assert "annotations_1.json: No such file" in cli.error(*command)
    (tmp_path / "annotations_2.json").unlink()
    assert "summary.json lists images/b" in cli.error(*command)


def test_resume_accepts_moved_recordings_and_names_changed_ones(cli, tmp_path, recording):
    fingerprint = cli.json(*build_arguments(recording))["fingerprint"]
    recording = shutil.copytree(recording, tmp_path / "moved/pantry")
    result = cli.json(*build_arguments(recording))
    assert (result["resumed_shards"], result["fingerprint"]) == (1, fingerprint)
    write_random_images(recording / "frames", ["11.png"], seed=1)
    assert "a frame of pantry changed" in cli.error(*build_arguments(recording))
    (recording / "actions.txt").write_text("left, left, right, stop")
    assert "of pantry were changed" in cli.error(*build_arguments(recording))
    assert Trajectories(tmp_path / "out").fingerprint == fingerprint


def test_an_import_of_release_0_5_0_keeps_its_size_and_only_matching_shards(
    cli, tmp_path, recording
):
    def convert_to_release_0_5_0(*removed_names):
        command = json.loads((tmp_path / "out/command.json").read_text())
        command.pop("frame_hfov", None)
        (tmp_path / "out/command.json").write_text(json.dumps(command))
        for name in removed_names:
            (tmp_path / "out" / name).unlink()

    write_random_images(
        recording / "frames", ["8.png", "9.bmp", "10.jpg", "11.png"], size=(16, 700)
    )
    cli.json(*build_arguments(recording), "--config.camera.width=700", "--config.camera.height=16")
    convert_to_release_0_5_0("inputs.json", "manifest.json")
    result = cli.json(*build_arguments(recording))
    assert (result["resumed_shards"], result["camera"]["width"]) == (1, 700)
    [path] = write_random_images(recording / "frames", ["11.png"], seed=1, size=(16, 700))
    convert_to_release_0_5_0("inputs.json")
    assert "differs from the current frames" in cli.error(*build_arguments(recording))
    convert_to_release_0_5_0("manifest.json")
    assert cli.json(*build_arguments(recording))["resumed_shards"] == 0
    np.testing.assert_array_equal(Trajectories(tmp_path / "out").frame(0, 3), read_image(path))
