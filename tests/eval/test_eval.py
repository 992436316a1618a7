"""`adageo eval` in the built-in simulator."""

import json
import subprocess
import sys

import numpy as np
import pytest

from adageo_jax import Action
from adageo_jax.data.frames import read_frames
from adageo_jax.eval.recording import open_recorder
from tests.support.generated import (
    SPLIT,
    build_eval_arguments,
    copy_house_dataset,
    get_house_dataset,
    iterate_episode_cases,
    read_result_rows,
)

EXPERT = "--agent", "expert"


def test_the_expert_is_scored_and_stored(cli, tmp_path):
    result = cli.json(*build_eval_arguments(get_house_dataset(), tmp_path, *EXPERT))
    assert (result["episodes"], result["sr"], result["os"]) == (12, 100, 100)
    assert result["ne"] < 0.25 and 85 < result["spl"] < 100
    assert result["ndtw"] == result["sdtw"] == pytest.approx(100, abs=1e-3)
    assert "settings: dtype=" in cli.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary | {"out": str(tmp_path)} == result and result["complete"]
    for row, (_, episode, truth) in zip(
        read_result_rows(tmp_path), iterate_episode_cases(), strict=True
    ):
        assert (row["episode_id"], tuple(row["actions"])) == (episode.episode_id, truth.actions)
        assert len(row["positions"]) == row["steps"] and not row["forced_stop"]
        assert row["path_length"] == pytest.approx(0.25 * truth.actions.count(1))


def test_a_policy_gets_its_instruction_and_a_new_frame_for_each_action(cli, tmp_path, policy):
    result = cli.json(
        *build_eval_arguments(
            get_house_dataset(), tmp_path, *policy.flags, "--limit", 3, "--in-flight=1"
        )
    )
    assert (result["episodes"], result["split_episodes"], result["sr"]) == (3, 12, 100)
    assert np.shape(policy.frames) == (
        sum(row["steps"] for row in read_result_rows(tmp_path)),
        32,
        64,
        3,
    )
    assert np.diff(policy.frames, axis=0).any(axis=(1, 2, 3)).all()


def test_stop_is_forced_as_the_last_action_and_can_succeed(cli, tmp_path, policy):
    first, second = list(policy.scripts)[:2]
    policy.scripts[first] = [Action.TURN_LEFT] * 200
    policy.scripts[second] = [*policy.scripts[second][:-1], *policy.scripts[first]]
    cli.json(*build_eval_arguments(get_house_dataset(), tmp_path, *policy.flags, "--limit", 2))
    rows = read_result_rows(tmp_path)
    assert [row["success"] for row in rows] == [0, 1]
    assert all(row["forced_stop"] and row["actions"].index(0) == 119 for row in rows)
    assert rows[1]["ndtw"] == pytest.approx(1, abs=1e-5)  # turning adds no points to the path


def test_config_flags_apply_to_the_expert(cli, tmp_path):
    flags = "--config.max_steps=5", "--config.motion.turn=30"
    result = cli.json(*build_eval_arguments(get_house_dataset(), tmp_path, *EXPERT, *flags))
    assert result["sr"] == 0 and result["settings"]["motion"]["turn"] == 30
    assert {row["steps"] for row in read_result_rows(tmp_path)} == {5}


def test_unreachable_goals_and_missing_ground_truth_are_reported(cli, tmp_path):
    outside = {"goals": [{"position": [-5, 0, -5]}]}
    data = copy_house_dataset(tmp_path / "data", lambda episodes: episodes[0].update(outside))
    (data / SPLIT / f"{SPLIT}_gt.json.gz").unlink()
    stdout = cli.text(*build_eval_arguments(data, tmp_path / "run", *EXPERT, "--limit", 4))
    for phrase in "SR 75.00", "nDTW not measured", "Unreachable goals: 1":
        assert phrase in stdout
    assert [read_result_rows(tmp_path / "run")[0][key] for key in ("ne", "spl", "ndtw")] == [
        None,
        0,
        None,
    ]


def test_distance_is_to_the_nearest_goal(cli, tmp_path):
    def add_goal(episodes):
        episodes[0]["goals"].append({"position": episodes[0]["start_position"]})

    data = copy_house_dataset(tmp_path / "data", add_goal)
    flags = "--limit", 2, "--config.max_steps=1"
    assert cli.json(*build_eval_arguments(data, tmp_path / "run", *EXPERT, *flags))["sr"] == 50


def test_teacher_forcing_executes_the_ground_truth_and_scores_each_action(cli, tmp_path, policy):
    truths = [truth.actions for _, _, truth in iterate_episode_cases()]
    for text, script in policy.scripts.items():
        policy.scripts[text] = [Action.STOP if a == Action.TURN_LEFT else a for a in script]
    arguments = build_eval_arguments(
        get_house_dataset(), tmp_path, *policy.flags, "--teacher-forced"
    )
    result = cli.json(*arguments)
    assert [tuple(row["actions"]) for row in read_result_rows(tmp_path)] == truths
    counts = np.bincount(np.concatenate(truths))
    assert result["accuracy"] == pytest.approx(
        {"STOP": 100, "MOVE_FORWARD": 100, "TURN_LEFT": 0, "TURN_RIGHT": 100}
        | {"all": 100 - 100 * counts[2] / counts.sum()}
    )
    assert result["confusion"][2] == [counts[2], 0, 0, 0]
    assert result["sr"] is None and result["unreachable"] == 0
    assert "TURN_LEFT 0.00" in cli.text(*arguments)


@pytest.mark.parametrize("mass", [0.02, 0.999])
def test_low_action_probability_mass_gives_a_warning(cli, tmp_path, policy, mass):
    policy.action_mass = mass
    stdout = cli.text(
        *build_eval_arguments(get_house_dataset(), tmp_path, *policy.flags, "--limit", 1)
    )
    assert ("got only 2.0%" in stdout) == ("likeliest token is 'Hello'" in cli.stderr)
    assert ("WARNING" in stdout) == (mass < 0.9)


def test_a_long_recording_has_every_frame_and_a_bounded_number_of_snapshots(tmp_path):
    with open_recorder(tmp_path / "episode", 33, 17) as recorder:
        for step in range(300):
            recorder.add(np.full((17, 33, 3), step % 200, np.uint8), np.ones((step + 1, 1, 2)))
    levels = [frame.mean() for _, frame in read_frames(tmp_path / "episode.mp4")]
    np.testing.assert_allclose(levels, np.arange(300) % 200, atol=4)
    with np.load(tmp_path / "episode.npz") as stored:
        steps, fractions = stored["steps"], stored["shares"]
    assert 64 <= len(steps) <= 129 and (steps[0], steps[-1]) == (0, 299)
    assert (fractions[..., 0, 0] == 255).sum(axis=1).tolist() == (steps + 1).tolist()


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"scene_id": "gone/gone.glb"}, [], "gone/gone.glb (1 of 3 scenes are missing)"),
        ({"scene_id": "scan.glb"}, [], "not a generated house"),
        ({"scene_id": "scan.glb"}, ["--habitat-python", sys.executable], "scan.navmesh"),
        ({"goals": None}, [], "1 of 12 episodes have no goals (the first is 12)"),
        ({}, ["--scenes", "elsewhere"], "missing scene elsewhere/"),
        ({}, ["--habitat-python", "no/python"], "'no/python' is not an executable"),
        ({}, ["--limit", 0], "--limit must be at least 1"),
        ({"instruction": {"instruction_text": " "}}, [], "episode 12: the instruction is empty"),
        ({}, ["--episodes", "3,77"], "no episode '77' among the selected episodes"),
        ({}, ["--episodes", ""], "no episode ''"),
        ({}, ["--only-scenes", "nowhere"], "their scenes begin seed0_val_unseen_0000, seed0"),
        ({}, ["--languages", "hi"], "no instructions in hi; its languages are en-US"),
        ({}, ["--languages", "en,te,xx"], "no instructions in xx"),
        ({}, ["--role", "follower"], "no split 'val_unseen' for the follower"),
        ({}, ["--shard", "3/2"], "--shard must be I/N"),
        ({}, ["--shard", "0/0"], "--shard must be I/N"),
        ({}, ["--in-flight", 0], "must be from 1 to 64"),
        ({}, ["--config.motion.forward=0.5"], "trained for steps of 0.25 m and turns of 15"),
        ({}, EXPERT, "not allowed with"),
    ],
)
def test_invalid_input_is_rejected_before_the_policy_loads(
    cli, tmp_path, policy, change, flags, message
):
    data = copy_house_dataset(tmp_path / "data", lambda episodes: episodes[-1].update(change))
    (data / "scenes/scan.glb").touch()
    assert message in cli.error(
        *build_eval_arguments(data, tmp_path / "run", *policy.flags, *flags)
    )
    assert not policy.load_count and not (tmp_path / "run").exists()


def test_start_in_a_wall_and_unknown_house_format_are_rejected(cli, tmp_path):
    in_wall = {"start_position": [0, 0, 1]}
    data = copy_house_dataset(tmp_path / "data", lambda episodes: episodes[0].update(in_wall))
    arguments = build_eval_arguments(data, tmp_path / "run", *EXPERT)
    assert "episode 1: the start (0.0, 0.0, 1.0) is inside a wall" in cli.error(*arguments)
    for path in data.glob("scenes/*/*.house.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    assert "has house format 2" in cli.error(*arguments, "--out", tmp_path / "other_run")


def test_expert_is_rejected_on_the_real_test_split(cli, shared, tmp_path):
    arguments = build_eval_arguments(shared / "data/r2r_ce", tmp_path, *EXPERT)
    assert "split 'test' has no goals" in cli.error(*arguments, "--split", "test")
    assert "11 of 11 scenes are missing" in cli.error(*arguments)


def test_houses_and_the_expert_run_without_jax(tmp_path):
    program = (
        "import sys; sys.modules['jax'] = None; import adageo_jax.cli.main as m; exit(m.main())"
    )
    adageo = sys.executable, "-c", program
    subprocess.run([*adageo, "houses", "--out", tmp_path / "data", "--train-houses=1"], check=True)
    arguments = build_eval_arguments(
        tmp_path / "data", tmp_path / "run", *EXPERT, "--limit=2", "--json"
    )
    assert json.loads(subprocess.check_output([*adageo, *arguments]))["sr"] == 100
