"""The stored format of trajectories."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from adageo_jax import InputError
from adageo_jax.data.trajectories import Route, Trajectories, write_trajectories
from adageo_jax.settings import Camera, Motion

CAMERA, MOTION = Camera(width=24, height=16, hfov=60), Motion(turn=30)
ROUTES = (
    Route(name="hall", actions=(1, 2, 0), instructions=("Go left.", "बाएँ मुड़ें")),
    Route(name="stairs", actions=(3, 1, 1, 0), instructions=("Go right.",)),
)
FRAMES = np.split(np.random.default_rng(0).integers(0, 256, (7, 16, 24, 3), np.uint8), [3])


def write_dataset(output_directory, frames=FRAMES, routes=ROUTES, motion=MOTION):
    write_trajectories(output_directory, CAMERA, motion, zip(routes, frames, strict=True))
    return output_directory


@pytest.fixture
def directory(tmp_path):
    return write_dataset(tmp_path / "data")


def test_threads_and_pickled_copies_read_written_frames(directory):
    data = Trajectories(str(directory))
    assert (data.camera, data.motion, tuple(data.routes)) == (CAMERA, MOTION, ROUTES)
    indices = [(route, step) for route in (1, 0) for step in range(len(FRAMES[route]))] * 30
    with ThreadPoolExecutor(8) as executor:
        frames = list(executor.map(data.frame, *zip(*indices, strict=True)))
    np.testing.assert_array_equal(frames, [FRAMES[route][step] for route, step in indices])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(data)).frame(1, 2), FRAMES[1][2])
    with pytest.raises(IndexError):
        data.frame(0, 3)


def test_fingerprint_depends_on_content_and_not_on_path(directory, tmp_path):
    modified_frames = [FRAMES[0], FRAMES[1].copy()]
    modified_frames[1][3, 0, 0, 0] ^= 1
    modified_routes = (ROUTES[0], ROUTES[1].model_copy(update={"instructions": ("Go.",)}))
    other_paths = [
        write_dataset(tmp_path / "pixel", frames=modified_frames),
        write_dataset(tmp_path / "words", routes=modified_routes),
        write_dataset(tmp_path / "motion", motion=Motion()),
    ]
    fingerprint = Trajectories(directory).fingerprint
    assert Trajectories(directory.rename(tmp_path / "moved")).fingerprint == fingerprint
    assert fingerprint not in [Trajectories(other_path).fingerprint for other_path in other_paths]


def test_flipped_bit_corrupts_only_its_frame(directory):
    path = directory / "00000.array_record"
    content = bytearray(path.read_bytes())
    content[content.rindex(b"IEND") + 5] ^= 1  # a byte that no PNG decoder needs
    path.write_bytes(content)
    data = Trajectories(directory)
    with pytest.raises(InputError, match=r"00000.array_record .* step 3 of route 1 \(stairs\)"):
        data.frame(1, 3)
    np.testing.assert_array_equal(data.frame(1, 2), FRAMES[1][2])


def test_truncated_missing_or_mismatched_shard_is_reported(directory, tmp_path):
    path = directory / "00000.array_record"
    other_path = write_dataset(tmp_path / "other", FRAMES[1:], ROUTES[1:]) / path.name
    for corrupt_shard in (
        lambda: path.write_bytes(path.read_bytes()[:70_000]),
        path.unlink,
        lambda: shutil.copy(other_path, path),
    ):
        corrupt_shard()
        with pytest.raises(InputError, match=r"00000\.array_record is damaged"):
            Trajectories(directory).frame(0, 0)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("00000.json", "[1,2,0]", "[1,3,0]", "00000.json is damaged"),
        ("manifest.json", "30.0", "15.0", "damaged or was edited"),
        ("manifest.json", '"format_version": 2', '"format_version": 3', "format version 3"),
        ("manifest.json", "{", "", "was not written by"),
        ("manifest.json", '"camera"', '"model"', "not a manifest of trajectories"),
    ],
)
def test_modified_metadata_is_rejected(directory, name, old, new, message):
    (directory / name).write_text((directory / name).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        Trajectories(directory)


def test_unfinished_or_missing_dataset_is_rejected(directory):
    assert json.loads((directory / "manifest.json").read_text())["samples"] == 10
    (directory / "manifest.json").unlink()
    with pytest.raises(InputError, match="not a finished dataset"):
        Trajectories(directory)
    with pytest.raises(InputError, match="does not exist"):
        Trajectories(directory / "missing")


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (FRAMES[::-1], "hall has 4 frames but 3 actions"),
        ([FRAMES[0], FRAMES[1][:, :8]], r"stairs has a uint8 frame of shape \(8, 24, 3\)"),
        ([FRAMES[0] / 255, FRAMES[1]], "float64"),
    ],
)
def test_invalid_frames_leave_no_directory(tmp_path, frames, message):
    with pytest.raises(InputError, match=message):
        write_dataset(tmp_path / "data", frames)
    assert not list(tmp_path.iterdir())
