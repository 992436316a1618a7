import gzip
import json
import math
from pathlib import Path

import pytest

from adageo_jax import InputError
from adageo_jax.data.episodes import (
    Episode,
    get_default_role,
    list_splits,
    read_episodes,
    read_ground_truth,
)
from adageo_jax.sim.houses.geometry import compute_heading_vector

EPISODE = {
    "episode_id": 7,
    "scene_id": "data/scene_datasets/mp3d/a/a.glb",
    "start_position": [1, 0, 2],
    "start_rotation": [0, 1, 0, 0],
    "instruction": {"instruction_text": "बाएँ मुड़ें.\r\nStop. ", "start_time": math.nan},
}


def write_split_file(data, content, name="val.json"):
    (data / "val").mkdir(exist_ok=True)
    raw = content if isinstance(content, bytes) else json.dumps(content).encode()
    (data / "val" / name).write_bytes(raw)


@pytest.mark.parametrize(
    ("split", "episode_count", "scene_count", "has_ground_truth"),
    [
        ("val_unseen", 1839, 11, True),
        ("val_seen", 778, 53, True),
        ("train", 10819, 61, False),
        ("test", 3408, 18, False),
    ],
)
def test_real_r2r_ce_splits_load(shared, split, episode_count, scene_count, has_ground_truth):
    data = shared / "data/r2r_ce"
    episodes = read_episodes(data, split)
    assert len(episodes) == episode_count
    assert len({episode.scene_id for episode in episodes}) == scene_count
    assert {bool(episode.goals) for episode in episodes} == {split != "test"}
    assert len(read_ground_truth(data, split, episodes) or ()) == episode_count * has_ground_truth


def test_start_yaw_matches_real_ground_truth(shared):
    data = shared / "data/r2r_ce"
    episodes = read_episodes(data, "val_unseen")
    truths = read_ground_truth(data, "val_unseen", episodes)
    match_count = 0
    for episode in episodes:
        truth = truths[episode.episode_id]
        turns = truth.actions[: truth.actions.index(1)]
        yaw = episode.start_yaw + math.radians(15) * (turns.count(2) - turns.count(3))
        expected = episode.start_position[::2] + 0.25 * compute_heading_vector(yaw)
        match_count += math.dist(expected, truth.locations[1][::2]) < 1e-3
    assert match_count > 0.95 * len(episodes)  # the rest slide along an obstacle


@pytest.mark.parametrize("name", ["val.json", "val.json.gz"])
def test_episode_fields_are_preserved(tmp_path, name):
    data = json.dumps({"episodes": [EPISODE]}, ensure_ascii=False).encode("utf-8-sig")
    write_split_file(tmp_path, gzip.compress(data) if name.endswith("gz") else data, name)
    [episode] = read_episodes(tmp_path, "val")
    assert episode.episode_id == "7"
    assert episode.instruction.instruction_text == "बाएँ मुड़ें.\r\nStop. "
    assert episode.get_scene_path(Path("/scenes")) == Path("/scenes/mp3d/a/a.glb")
    assert episode.start_yaw == pytest.approx(math.pi)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"episodes": [{"epi', "cannot read .*val.json"),
        ([EPISODE], "one JSON object"),
        ({"episodes": []}, "no list of episodes"),
        ({"episodes": [EPISODE, EPISODE | {"episode_id": "7"}]}, "2 episodes with the id 7"),
        ({"episodes": [EPISODE, EPISODE | {"episode_id": 7.0}]}, "2 episodes with the id 7"),
        ({"episodes": [EPISODE, 3]}, r"episodes\[1\]"),
        ({"episodes": [EPISODE | {"start_position": [1, 2]}]}, "start_position.2"),
        ({"episodes": [EPISODE | {"start_position": [1, 2, math.nan]}]}, "start_position.2"),
        ({"episodes": [EPISODE | {"start_rotation": [0, 90, 0, 0]}]}, "unit quaternion"),
        ({"episodes": [EPISODE | {"instruction": {}}]}, "instruction_text"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, content, message):
    write_split_file(tmp_path, content)
    with pytest.raises(InputError, match=message):
        read_episodes(tmp_path, "val")


def test_unknown_split_error_lists_available_splits(tmp_path):
    write_split_file(tmp_path, {"episodes": [EPISODE]})
    with pytest.raises(InputError, match=r"no split 'test'.* are: val$"):
        read_episodes(tmp_path, "test")
    with pytest.raises(InputError, match="nowhere does not exist"):
        read_episodes(tmp_path / "nowhere", "val")


@pytest.mark.parametrize(
    ("names", "role"),
    [
        (["val_bertidx.json.gz", "val_raw.json.gz"], None),
        (["val_subset_2.json"], None),
        (["val.gz"], None),
        (["val_guide_en.json.gz"], "guide"),
    ],
)
def test_suffixed_split_files_are_read(tmp_path, names, role):
    for index, name in enumerate(names):
        instruction = EPISODE["instruction"] | {"instruction_tokens": [index]}
        write_split_file(tmp_path, {"episodes": [EPISODE | {"instruction": instruction}]}, name)
    write_split_file(tmp_path, {"episodes": [EPISODE | {"episode_id": 8}]}, "val_follower_en.json")
    write_split_file(tmp_path, {"7": {"locations": [[1, 0, 2]]}}, "val_gt.json")
    episodes = read_episodes(tmp_path, "val")
    assert episodes == [Episode.model_validate(EPISODE)]
    assert (list_splits(tmp_path), get_default_role(tmp_path, "val")) == (["val"], role)
    assert list(read_ground_truth(tmp_path, "val", episodes)) == ["7"]
    assert read_episodes(tmp_path, "val", "follower")[0].episode_id == "8"


def test_differing_split_files_are_rejected_unless_one_has_the_standard_name(tmp_path):
    for index in range(2):
        write_split_file(
            tmp_path, {"episodes": [EPISODE | {"episode_id": index}]}, f"val_{index}.json"
        )
    with pytest.raises(InputError, match=r"val_0.json and .*val_1.json hold different episodes"):
        read_episodes(tmp_path, "val")
    write_split_file(tmp_path, {"episodes": [EPISODE]})
    assert read_episodes(tmp_path, "val")[0].episode_id == "7"


def test_derived_split_uses_the_original_ground_truth_only_if_starts_match(tmp_path):
    source_data, bert_data = tmp_path / "R2R_preprocessed", tmp_path / "R2R_preprocessed_BERTidx"
    source_data.mkdir()
    bert_data.mkdir()
    write_split_file(bert_data, {"episodes": [EPISODE]}, "val_bertidx.json")
    episodes = read_episodes(bert_data, "val")
    write_split_file(source_data, {"7": {"locations": [[1, 0, 2]]}}, "val_gt.json")
    assert list(read_ground_truth(bert_data, "val", episodes)) == ["7"]
    write_split_file(source_data, {"7": {"locations": [[5, 0, 2]]}}, "val_gt.json")
    with pytest.raises(InputError, match="belongs to other episodes"):
        read_ground_truth(bert_data, "val", episodes)


def test_ground_truth_of_other_episodes_is_rejected(tmp_path):
    write_split_file(tmp_path, {"8": {"locations": [[0, 0, 0]]}}, "val_gt.json")
    with pytest.raises(InputError, match="no ground truth for episode 7"):
        read_ground_truth(tmp_path, "val", [Episode.model_validate(EPISODE)])


def test_checksummed_episode_serialization_is_stable():
    """A changed serialization would prevent resuming datasets and evaluations of past releases."""
    assert json.dumps(Episode.model_validate(EPISODE).model_dump()) == (
        '{"episode_id": "7", "trajectory_id": null, '
        '"scene_id": "data/scene_datasets/mp3d/a/a.glb", "start_position": [1.0, 0.0, 2.0], '
        '"start_rotation": [0.0, 1.0, 0.0, 0.0], "instruction": {"instruction_text": '
        f'{json.dumps(EPISODE["instruction"]["instruction_text"])}, "language": null}}, '
        '"goals": null, "reference_path": null}'
    )
