"""Pose traces, timed words, and the masks computed from them."""

import json
import math
from xml.etree import ElementTree

import numpy as np
import pytest

from adageo_jax import InputError
from adageo_jax.rxr import files, grounding, views
from adageo_jax.rxr.alignment import align_words, assign_token_times, compute_start_times
from adageo_jax.rxr.annotations import TimedWord
from adageo_jax.rxr.features import read_text_features
from adageo_jax.rxr.traces import read_trace
from tests.support.rxr import create_guide, create_trace_arrays, write_archive, write_json_lines

POSES = [("a", 0, 0, 0), ("a", 1.5, 0, 0), ("b", 2.5, 90, 30), ("c", 9, -120, -30)]


def create_timed_words(text):
    """Returns the words of `text`, each lasting one second."""
    return [TimedWord(word=w, start_time=i, end_time=i + 1) for i, w in enumerate(text.split())]


def compute_pixel_index(heading, elevation):
    """Returns the panorama pixel at `heading` and `elevation`, which are in radians."""
    return int(128 * (0.5 - elevation / math.pi)), int(256 * (0.5 + heading / math.tau)) % 256


def test_masks_of_released_trace_match_its_headings(cli, shared, tmp_path):
    directory = shared / "data/rxr"
    annotation = directory / "guide_46944.json"
    snapshots = directory / "guide_46944_snapshots.jsonl.gz"
    command = "rxr", "ground", "--annotations", annotation, "--trace", snapshots
    cli.json(*command, "--out", tmp_path / "m.npz")
    stored_arrays, guide = np.load(tmp_path / "m.npz"), json.loads(annotation.read_text())
    assert stored_arrays["path"].tolist() == guide["path"]
    masks, weights = stored_arrays["image_mask"], stored_arrays["feature_weights"]
    assert masks[0][compute_pixel_index(guide["heading"], 0)]

    # The camera's forward axis is the negated third column of its pose, with y up.
    rows = [row for _, row in files.read_json_records(snapshots)]
    for name, mask, weight in zip(guide["path"], masks, weights, strict=True):
        x, up, z = -np.array([row["exmat"][2:12:4] for row in rows if row["id"] == name]).T
        heading, elevation = np.arctan2(x, -z), np.arcsin(up)
        assert all(
            mask[compute_pixel_index(*angles)] for angles in zip(heading, elevation, strict=True)
        )
        assert weight[views.find_nearest_view(heading, elevation)].min() > 0.5
        # A corner of the frustum is 52 degrees from its axis.
        row, column = mask.nonzero()
        directions = views.compute_direction(
            (column + 0.5) / 256 * math.tau - math.pi, (63.5 - row) / 128 * math.pi
        )
        max_cosines = (directions[::7] @ views.compute_direction(heading, elevation).T).max(axis=1)
        assert np.degrees(np.arccos(max_cosines.min())) < 53


def test_masks_and_view_weights_match_camera_frustum(tmp_path):
    trace = read_trace(write_archive(tmp_path / "t.npz", **create_trace_arrays(POSES, vfov=60)))
    masks = grounding.compute_panorama_masks(trace, "abc")
    assert masks[0, :, 128].sum() == pytest.approx(128 * 60 / 180, abs=1)
    assert masks[0, 64].sum() == pytest.approx(256 * 75.2 / 360, abs=1)
    weights = grounding.compute_view_weights(masks)
    assert weights.argmax(axis=1).tolist() == [12, 24 + 3, 8]
    assert weights.max(axis=1).min() > 0.97 and weights[0, 12 + 3 : 12 + 10].max() == 0
    assert weights[0, 13] == pytest.approx(weights[0, 23], abs=0.02)


def test_text_masks_are_monotonic_despite_audio_rewind(tmp_path):
    words, arrays = create_timed_words("turn right and then stop"), create_trace_arrays(POSES)
    guide_trace = read_trace(write_archive(tmp_path / "guide.npz", **arrays))
    assert grounding.compute_text_mask(guide_trace, "abc", words).sum(axis=1).tolist() == [2, 3, 5]
    follower_trace = read_trace(
        write_archive(tmp_path / "follower.npz", **arrays, audio_time=[0, 3.5, 0, 1])
    )
    assert grounding.compute_text_mask(follower_trace, "abc", words).sum(axis=1).tolist() == [
        4,
        4,
        4,
    ]


def test_backtracking_does_not_add_later_words_to_text_mask(tmp_path):
    poses = [
        (name, time, 0, 0) for name, time in zip("abcbabc", [0, 1, 3, 5, 8, 8.5, 9], strict=True)
    ]
    trace = read_trace(write_archive(tmp_path / "t.npz", **create_trace_arrays(poses)))
    mask = grounding.compute_text_mask(trace, "abc", create_timed_words("w " * 10))
    assert mask.sum(axis=1).tolist() == [1, 2, 10]


@pytest.mark.parametrize(("name", "path"), [("000002_guide_pose_trace", "abc"), ("t", "adg")])
def test_trace_of_other_guide_is_rejected(cli, tmp_path, name, path):
    annotations = write_json_lines(tmp_path / "g.jsonl", [create_guide(1, path)])
    trace = write_archive(tmp_path / f"{name}.npz", **create_trace_arrays(POSES))
    message = cli.error("rxr", "ground", "--annotations", annotations, "--trace", trace)
    assert "is not the guide trace of instruction 1" in message


def test_revisited_viewpoint_has_separate_steps(tmp_path):
    poses = [("a", 0, 0, 0), ("b", 1, 0, 0), ("a", 2, 180, 0), ("b", 3, 0, 0)]
    trace = read_trace(write_archive(tmp_path / "t.npz", **create_trace_arrays(poses)))
    weights = grounding.compute_view_weights(grounding.compute_panorama_masks(trace, "abab"))
    assert weights[:, [12, 18]].tolist() == [[1, 0], [1, 0], [0, 1], [1, 0]]
    merged_weights = grounding.compute_view_weights(grounding.compute_panorama_masks(trace, "ab"))
    assert merged_weights[:, [12, 18]].tolist() == [[1, 1], [1, 0]]


@pytest.mark.parametrize(
    ("transcript", "recognised", "spans"),
    [
        ("Go, go past.", "go go passed", [(0, 1), (1, 2), (2, 3)]),
        ("the bathtub here", "the bath tub here", [(0, 1), (1, 3), (3, 4)]),
        ("in front of it", "infront of it", [(0, 1), (0, 1), (1, 2), (2, 3)]),
        ("बाएँ मुड़िए, रुकिए।", "बाएं मुड़िए रुकिए", [(0, 1), (1, 2), (2, 3)]),
    ],
)
def test_alignment_copies_timestamps_of_recognised_words(transcript, recognised, spans):
    aligned_words = align_words(transcript.split(), create_timed_words(recognised))
    assert [word.word for word in aligned_words] == transcript.split()
    assert [(word.start_time, word.end_time) for word in aligned_words] == spans


def test_untimed_words_and_subwords_inherit_timestamps():
    words = [TimedWord(word="so"), *create_timed_words("pass the bathtub, stop")]
    words[2] = TimedWord(word="the")
    assert compute_start_times(words).tolist() == [0, 0, 1, 2, 3]
    tokens = ["[CLS]", "so", "pass", "the", "bath", "##tub", ",", "stop", "[SEP]"]
    assert compute_start_times(assign_token_times(tokens, words)).tolist() == [
        0,
        0,
        0,
        1,
        2,
        2,
        2,
        3,
        3,
    ]
    with pytest.raises(InputError, match="each sequence needs 1 to 2,000"):
        align_words(["go"] * 2001, words)


def test_ground_aligns_words_and_plots_them_as_literal_text(cli, tmp_path):
    text = "<b>$x^$ आगे मुड़िए"
    annotations = write_json_lines(
        tmp_path / "g.jsonl", [create_guide(1, "ab"), create_guide(2, "abc", "hi-IN", text)]
    )
    recognised = write_json_lines(
        tmp_path / "heard.jsonl", [word.model_dump() for word in create_timed_words("bx आगे मुड़िए")]
    )
    tokens = write_archive(tmp_path / "f.npz", tokens=[["bx"], ["आगे"], ["मु"], ["##ड़िए"]])
    trace = write_archive(tmp_path / "t.npz", **create_trace_arrays(POSES))
    command = "rxr", "ground", "--annotations", annotations, "--trace", trace
    assert "choose one with --instruction-id" in cli.error(*command)
    result = cli.json(
        *(*command, "--instruction-id", "000002", "--recognised", recognised, "--tokens", tokens),
        *("--out", tmp_path / "m.npz", "--plot", tmp_path / "p.svg"),
    )
    assert [step["said"] for step in result["steps"]] == ["<b>$x^$ आगे", "मुड़िए", ""]
    assert np.load(tmp_path / "m.npz")["text_mask"].sum(axis=1).tolist() == [2, 4, 4]
    assert "<b>$x^$ आगे" in ElementTree.parse(tmp_path / "p.svg").getroot().itertext()


def test_nested_and_flattened_trace_layouts_are_equivalent(tmp_path):
    arrays, mask = create_trace_arrays(POSES), np.tri(3, 5)
    flat_arrays = {name: array.reshape(len(array), -1) for name, array in arrays.items()}
    flat_arrays["pano"] = flat_arrays["pano"].astype(bytes)
    nested_trace = read_trace(write_archive(tmp_path / "one.npz", **arrays, text_masks=mask))
    flattened = read_trace(write_archive(tmp_path / "other.npz", **flat_arrays, text_mask=mask > 0))
    np.testing.assert_equal(vars(nested_trace) | {"path": None}, vars(flattened) | {"path": None})
    assert nested_trace.text_mask.sum() == 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pano": np.array([*"aabc"], object)}, "Object arrays cannot be loaded"),
        ({"time": np.zeros(3)}, "time is"),
        ({"time": np.full(4, np.nan)}, "time is not finite"),
        ({"extrinsic_matrix": np.zeros((4, 16))}, "not a row-major camera pose"),
        ({"intrinsic_matrix": np.tile(np.eye(4), (4, 1, 1))}, "not a row-major OpenGL projection"),
        ({"image_mask": np.zeros(3)}, "not a mask"),
    ],
)
def test_invalid_trace_is_rejected(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        read_trace(write_archive(tmp_path / "t.npz", **create_trace_arrays(POSES) | overrides))


def test_pickled_corrupt_and_oversized_archives_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Object arrays cannot be loaded"):
        read_text_features(write_archive(tmp_path / "f.npz", features=np.ones((2, 2), object)))
    (tmp_path / "text.npz").write_text("not an archive")
    with pytest.raises(InputError, match="not a zip file"):
        read_trace(tmp_path / "text.npz")
    monkeypatch.setattr(files, "MAX_ARCHIVE_MIB", 1)
    with pytest.raises(InputError, match="uncompressed size exceeds 1 MiB"):
        read_text_features(write_archive(tmp_path / "f.npz", features=np.ones((512, 768))))
