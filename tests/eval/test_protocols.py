"""The benchmarks' directory layouts, protocols and prediction files."""

import gzip
import json
import math
import shutil

import pytest

from adageo_jax import Action
from adageo_jax.core.file_io import read_json
from adageo_jax.data.episodes import get_split_path, read_episodes
from adageo_jax.eval.protocols import PROTOCOLS, list_departures
from adageo_jax.settings import Settings
from tests.support.generated import (
    SPLIT,
    build_eval_arguments,
    copy_house_dataset,
    get_house_dataset,
    iterate_episode_cases,
    read_result_rows,
)

EXPERT = "--agent", "expert"
LANGUAGES = "en-US", "en-IN", "hi-IN", "te-IN"


def write_gzip_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(json.dumps(content).encode()))


@pytest.fixture
def rxr(tmp_path):
    """The generated houses in RxR-CE's official layout: 8 guides and 4 followers."""
    data = tmp_path / "data/datasets/RxR_VLNCE_v0"
    shutil.copytree(get_house_dataset() / "scenes", tmp_path / "data/scene_datasets")
    episodes = read_json(get_split_path(get_house_dataset(), SPLIT))["episodes"]
    truths = read_json(get_split_path(get_house_dataset(), SPLIT, "_gt.json.gz"))
    for index, episode in enumerate(episodes):
        episode["episode_id"] = str(episode["episode_id"])
        episode["instruction"] |= {
            "language": LANGUAGES[index % 4],
            "instruction_id": str(100 - index),
            "timed_instruction": [{"word": "Go", "start_time": math.nan}],
        }
    for role, role_episodes in ("guide", episodes[:8]), ("follower", episodes[8:]):
        write_gzip_json(
            get_split_path(data, SPLIT, f"_{role}.json.gz"), {"episodes": role_episodes}
        )
        role_truths = {
            episode["episode_id"]: truths[episode["episode_id"]] for episode in role_episodes
        }
        write_gzip_json(get_split_path(data, SPLIT, f"_{role}_gt.json.gz"), role_truths)
    test_episodes = [episode | {"goals": None, "reference_path": None} for episode in episodes[:3]]
    write_gzip_json(
        get_split_path(data, "test_challenge", "_guide.json.gz"), {"episodes": test_episodes}
    )
    return data


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ([], [1, 2, 5, 6]),
        (["--languages=hi,te-IN"], [3, 4, 7, 8]),
        (["--role=follower", "--languages=all"], [9, 10, 11, 12]),
        (["--episodes=6,1"], [1, 6]),
        (["--protocol=own", "--only-scenes=seed0_val_unseen_0001"], [7, 8]),
    ],
)
def test_rxr_is_read_by_role_and_language(cli, rxr, tmp_path, flags, ids):
    result = cli.json(*build_eval_arguments(rxr, tmp_path / "run", *EXPERT, *flags))
    assert [int(row["episode_id"]) for row in read_result_rows(tmp_path / "run")] == ids
    assert result["ndtw"] == pytest.approx(100, abs=1e-3)
    is_paper_protocol = "--protocol=own" not in flags
    assert result["settings"]["camera"]["hfov"] == (90 if is_paper_protocol else 79)
    assert result["protocol"]["dtw"] == ("fastdtw" if is_paper_protocol else "exact")


def test_an_unknown_language_is_named(cli, rxr, tmp_path):
    message = cli.error(*build_eval_arguments(rxr, tmp_path / "run", *EXPERT, "--languages=en,ta"))
    assert message.endswith("in ta; its languages are en-IN, en-US, hi-IN, te-IN")


def test_protocol_overrides_a_config_file_but_not_flags(cli, rxr, tmp_path):
    flags = "--protocol=rxr", "--config=demo", "--config.camera.width=320", "--limit=1"
    settings = cli.json(*build_eval_arguments(rxr, tmp_path / "run", *EXPERT, *flags))["settings"]
    assert settings["camera"] == {"width": 320, "height": 480, "hfov": 90, "elevation": 1.25}
    assert settings["dtype"] == "float32"
    assert "protocol rxr sets camera.hfov=90.0, and not the config's 120.0" in cli.stderr


def test_default_protocol_retains_config_camera_and_motion(cli, rxr, tmp_path):
    flags = *EXPERT, "--config=demo", "--limit=1"
    settings = cli.json(*build_eval_arguments(rxr, tmp_path / "run", *flags))["settings"]
    assert settings["camera"] == {"width": 64, "height": 16, "hfov": 120, "elevation": 0.9}
    assert settings["motion"] == {"forward": 0.5, "turn": 30}


def test_default_protocol_overrides_config_that_repeats_defaults(cli, rxr, tmp_path):
    (tmp_path / "copy_of_paper.py").write_text(f"get_config = lambda: {Settings().model_dump()}")
    flags = *EXPERT, "--config", tmp_path / "copy_of_paper.py", "--limit=1"
    settings = cli.json(*build_eval_arguments(rxr, tmp_path / "run", *flags))["settings"]
    assert settings["camera"]["hfov"] == 90


def test_config_retains_unassigned_checkpoint_settings(cli, policy, tmp_path):
    flags = *policy.flags[:2], "--config=lora", "--limit=1"
    settings = cli.json(*build_eval_arguments(get_house_dataset(), tmp_path, *flags))["settings"]
    assert (settings["camera"]["width"], settings["camera"]["height"]) == (64, 32)
    assert (settings["memory"]["budget"], settings["max_steps"]) == (40, 6)


def test_rxr_habitat_protocol_needs_the_motion_flag_and_forces_no_stop(cli, rxr, policy, tmp_path):
    flags = "--protocol=rxr-habitat", "--config.camera.width=32", "--config.camera.height=24"
    data = read_json(get_split_path(rxr, SPLIT, "_guide.json.gz"))
    for episode in data["episodes"]:
        episode["goals"] = [{"position": episode["start_position"]}]
    write_gzip_json(get_split_path(rxr, SPLIT, "_guide.json.gz"), data)
    arguments = build_eval_arguments(rxr, tmp_path / "run", *policy.flags, *flags, "--limit=2")
    assert "this run has steps of 0.25 m and turns of 30 degrees" in cli.error(*arguments)

    for text, turns in zip(policy.scripts, [120, 119], strict=False):
        policy.scripts[text] = [Action.TURN_LEFT] * turns
    result = cli.json(*arguments, "--allow-other-motion")
    assert (result["sr"], result["os"], result["split_episodes"]) == (50, 100, 8)
    timed_out_row, stopped_row = read_result_rows(tmp_path / "run")
    assert timed_out_row["actions"] == [2] * 120 and len(timed_out_row["positions"]) == 121
    assert stopped_row["actions"] == [2] * 119 + [0] and not stopped_row["forced_stop"]


def test_r2r_ground_truth_is_found_in_the_preprocessed_directory(cli, tmp_path):
    data = shutil.copytree(get_house_dataset(), tmp_path / "R2R_VLNCE_v1-3")
    truths = get_split_path(tmp_path / "R2R_VLNCE_v1-3_preprocessed", SPLIT, "_gt.json.gz")
    truths.parent.mkdir(parents=True)
    get_split_path(data, SPLIT, "_gt.json.gz").rename(truths)
    episodes = get_split_path(data, SPLIT)
    episodes.write_bytes(gzip.decompress(episodes.read_bytes()))  # as a browser saves it
    assert (
        cli.json(*build_eval_arguments(data, tmp_path / "run", *EXPERT, "--limit=1"))["ndtw"] > 99
    )


def test_an_r2r_test_split_gives_the_leaderboards_file(cli, policy, tmp_path):
    def remove_goals(episodes):
        for episode in episodes:
            del episode["goals"], episode["reference_path"]

    data = copy_house_dataset(tmp_path / "data", remove_goals)
    get_split_path(data, SPLIT, "_gt.json.gz").unlink()
    result = cli.json(*build_eval_arguments(data, tmp_path / "run", *policy.flags, "--limit=3"))
    assert (result["sr"], result["unreachable"]) == (None, 0)
    assert result["not_for_leaderboard"] == "they cover 3 of the file's 12 episodes"
    predictions = read_json(tmp_path / "run" / result["predictions"])
    assert list(predictions) == ["1", "2", "3"]
    for states, (_, episode, truth) in zip(
        predictions.values(), iterate_episode_cases(), strict=False
    ):
        assert [state["stop"] for state in states] == [False] * len(truth.actions) + [True]
        assert states[0]["position"] == list(episode.start_position)
        for before, action, after in zip(states, truth.actions, states[1:], strict=False):
            (x, y, z), heading, step = before["position"], before["heading"], 0.25 * (action == 1)
            target = x - step * math.sin(heading), y, z - step * math.cos(heading)
            assert after["position"] == pytest.approx(target, abs=1e-4) and abs(heading) <= math.pi


def test_an_rxr_test_split_gives_the_leaderboards_file(cli, rxr, policy, tmp_path):
    flags = "--split=test_challenge", "--protocol=own"
    stdout = cli.text(*build_eval_arguments(rxr, tmp_path / "run", *policy.flags, *flags))
    assert "predictions.jsonl" in stdout and "SR" not in stdout
    assert "DO NOT SUBMIT them: RxR's leaderboard needs --protocol rxr-habitat" in stdout
    lines = map(json.loads, (tmp_path / "run/predictions.jsonl").read_text().splitlines())
    for line, instruction_id, (_, _, truth) in zip(
        lines, [98, 99, 100], [*iterate_episode_cases()][2::-1], strict=True
    ):
        assert line["instruction_id"] == instruction_id
        assert line["path"] == [pytest.approx(point, abs=1e-4) for point in truth.locations]


def test_rxr_test_split_defaults_to_the_official_protocol(cli, rxr, policy, tmp_path):
    policy.scripts = dict.fromkeys(policy.scripts, ())
    flags = *policy.flags[:2], "--split=test_challenge", "--allow-other-motion"
    result = cli.json(*build_eval_arguments(rxr, tmp_path / "run", *flags))
    assert (result["episodes"], result["not_for_leaderboard"]) == (3, None)


def test_only_full_v1_3_with_the_paper_protocol_has_no_departures(shared):
    episodes = read_episodes(shared / "data/r2r_ce", SPLIT)
    # Release v1-2 keeps R2R's start headings, which are not rounded to 30 degrees.
    headings = {
        str(route["path_id"]): route["heading"]
        for route in read_json(shared / "data/r2r/R2R_val_unseen.json")
    }
    half_yaws = (-headings[episode.trajectory_id] / 2 for episode in episodes)
    rotated_episodes = [
        episode.model_copy(update={"start_rotation": (0, math.sin(half), 0, math.cos(half))})
        for episode, half in zip(episodes, half_yaws, strict=True)
    ]

    def format_departures(protocol="r2r", episodes=episodes, **overrides):
        settings = Settings().override(PROTOCOLS[protocol].overrides | overrides)
        return " ".join(list_departures(PROTOCOLS[protocol], settings, SPLIT, episodes))

    assert (
        format_departures() == format_departures("own") == format_departures(dtype="float32") == ""
    )
    assert "probably v1-2" in format_departures(episodes=rotated_episodes)
    assert "1,838 episodes of val_unseen, not all 1,839" in format_departures(episodes=episodes[1:])
    assert format_departures(max_steps=500) == "Its max_steps is 500, not 400."
    assert format_departures("rxr") == "Its camera.hfov is 90.0, not 79.0."
    assert "Its body.slides is False" in format_departures("rxr-habitat")
    assert "not Matterport's" in format_departures(episodes=[next(iterate_episode_cases())[1]])
