"""Expert collection: stored data, motion conversion, workers and resuming."""

import contextlib
import dataclasses
import gzip
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from adageo_jax import Action, InputError
from adageo_jax.collect.collector import collect
from adageo_jax.collect.motion import convert_actions, infer_motion
from adageo_jax.collect.plan import MAX_SHARDS, CollectionPlan
from adageo_jax.collect.rendering import plan_rendering
from adageo_jax.collect.rollouts import Learner
from adageo_jax.core.file_io import read_json
from adageo_jax.core.output_directory import lock_output_directory
from adageo_jax.data.episodes import get_split_path, read_episodes, read_ground_truth
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.settings import Camera, Motion, Settings
from adageo_jax.sim.houses.house import get_house_path
from adageo_jax.sim.houses.simulator import HouseSimulator
from adageo_jax.sim.simulator import expert, run_episode
from tests.support.generated import (
    SPLIT,
    copy_house_dataset,
    get_house_dataset,
    iterate_episode_cases,
)

CAMERA = Camera(width=24, height=16)
STOP, FORWARD, LEFT, RIGHT = Action


def build_arguments(out, *flags, data=None):
    size = "--config.camera.width=24", "--config.camera.height=16", "--image-format=png"
    source = "--data", data or get_house_dataset(), "--split", SPLIT
    return "collect", "--out", out, *source, *size, "--workers=1", *flags


def write_gzip_json(path, content):
    path.write_bytes(gzip.compress(json.dumps(content).encode()))


def create_simulator(**motion):
    return HouseSimulator(get_house_dataset() / "scenes", CAMERA, Motion(**motion))


def render_frames(episode, actions, **motion):
    house = create_simulator(**motion)
    house.reset(episode)
    for action in actions:
        yield house.render()
        house.step(action)


def read_route_frames(data, route):
    return [data.frame(route, step) for step in range(len(data.routes[route].actions))]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_each_route_is_stored_once_with_the_frame_before_each_action(cli, tmp_path):
    result = cli.json(*build_arguments(tmp_path))
    data = Trajectories(tmp_path)
    _, episodes, truths = zip(*iterate_episode_cases(), strict=True)
    assert [route.actions for route in data.routes] == [truth.actions for truth in truths[::2]]
    texts = [episode.instruction.instruction_text for episode in episodes]
    assert [text for route in data.routes for text in route.instructions] == texts
    np.testing.assert_array_equal(
        read_route_frames(data, 4), list(render_frames(episodes[8], truths[8].actions))
    )
    assert (data.camera, data.motion) == (CAMERA, Motion())
    assert result["samples"] == 2 * result["frames"] == sum(len(t.actions) for t in truths)
    assert (result["shards"], result["dropped"], result["followed"]) == (2, {}, {})


def test_jpeg_is_close_to_the_rendered_frame(cli, tmp_path):
    cli.json(*build_arguments(tmp_path, "--limit=1", "--image-format=jpeg"))
    _, episode, truth = next(iterate_episode_cases())
    error = np.subtract(
        read_route_frames(Trajectories(tmp_path), 0),
        list(render_frames(episode, truth.actions)),
        dtype=int,
    )
    assert 0 < abs(error).mean() < 3


@pytest.mark.parametrize("split", ["val_seen", "val_unseen"])
def test_real_r2r_turns_15_degrees(shared, split):
    episodes = read_episodes(shared / "data/r2r_ce", split)
    truths = read_ground_truth(shared / "data/r2r_ce", split, episodes)
    assert infer_motion(episodes, truths) == Motion(forward=0.25, turn=15)
    mismatched_truths = dict(zip(truths, reversed([*truths.values()]), strict=True))
    assert infer_motion(episodes, mismatched_truths) is None


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Motion(turn=15), [FORWARD] * 2 + [LEFT] * 4 + [STOP]),
        (Motion(forward=0.5, turn=20), [FORWARD] + [LEFT] * 3 + [STOP]),
        (Motion(turn=45), None),
        (Motion(forward=0.3, turn=30), None),
    ],
)
def test_actions_convert_only_exactly(target, expected):
    assert (
        convert_actions([FORWARD, FORWARD, LEFT, LEFT, STOP], Motion(turn=30), target) == expected
    )


def test_rxr_is_filtered_by_language_and_its_turns_are_doubled(cli, tmp_path):
    data = shutil.copytree(
        get_house_dataset(), tmp_path / "rxr", ignore=shutil.ignore_patterns("*.json.gz")
    )
    raw_episodes, truths, doubled = (
        read_json(get_split_path(get_house_dataset(), SPLIT))["episodes"],
        {},
        [],
    )
    for values, (_, episode, _) in zip(raw_episodes[:4], iterate_episode_cases(), strict=False):
        values["episode_id"] = episode.episode_id
        values["instruction"]["language"] = ["en-IN", "hi-IN", "en-US", "te-IN"][len(truths)]
        executed = run_episode(create_simulator(turn=30), episode, expert, 400)
        truths[episode.episode_id] = {
            "locations": executed.path,
            "actions": [4, 5, *executed.actions],
        }
        doubled.append(tuple(b for a in executed.actions for b in [a] * (1 + (a > FORWARD))))
    write_gzip_json(get_split_path(data, SPLIT, "_guide.json.gz"), {"episodes": raw_episodes[:4]})
    write_gzip_json(get_split_path(data, SPLIT, "_guide_gt.json.gz"), truths)

    result = cli.json(*build_arguments(tmp_path / "en", data=data))
    assert "turns 30 degrees" in cli.stderr
    assert (result["camera"]["hfov"], result["camera"]["width"]) == (90, 24)
    assert (result["instructions"], result["followed"]) == (2, {})
    assert [route.actions for route in Trajectories(tmp_path / "en").routes] == doubled[::2]
    command = build_arguments(tmp_path / "all", "--languages=all", "--limit=2", data=data)
    result = cli.json(*command, "--config.camera.hfov=79")
    assert (result["routes"], result["instructions"], result["camera"]["hfov"]) == (1, 2, 79)
    (tmp_path / "all/inputs.json").unlink()  # as release 0.5.0 wrote it, with no flag
    assert cli.json(*command)["resumed_shards"] == 1
    message = cli.error(*build_arguments(tmp_path / "fr", "--languages=en,fr", data=data))
    assert "no instructions in fr; its languages are en-IN, en-US, hi-IN, te-IN" in message


def test_the_follower_replaces_ground_truth_that_cannot_be_replayed(cli, tmp_path):
    data = shutil.copytree(get_house_dataset(), tmp_path / "data")
    path = get_split_path(data, SPLIT, "_gt.json.gz")
    truths = read_json(path)
    expected = [tuple(truths[name]["actions"]) for name in "13"]
    truths["1"]["actions"].insert(0, LEFT)
    del truths["2"]
    truths["3"]["actions"].insert(0, FORWARD)
    write_gzip_json(path, truths)
    result = cli.json(*build_arguments(tmp_path / "out", "--limit=4", data=data))
    assert [route.actions for route in Trajectories(tmp_path / "out").routes] == expected
    assert result["instructions"] == 4
    assert read_json(tmp_path / "out/report.json") == {
        "format_version": 1,
        "followed: a replay that drifts": ["1"],
        "followed: no recorded actions": ["2"],
        "followed: actions that do not match their locations": ["3"],
    }


def test_follower_is_used_if_the_motion_has_no_exact_conversion(cli, tmp_path):
    result = cli.json(*build_arguments(tmp_path, "--limit=1", "--config.motion.turn=22"))
    assert result["followed"] == {"no exact conversion to this step and turn": 1}
    expected = run_episode(
        create_simulator(turn=22), next(iterate_episode_cases())[1], expert, 400
    ).actions
    assert list(Trajectories(tmp_path).routes[0].actions) == expected


def test_noisy_trajectory_keeps_the_followers_labels(cli, tmp_path):
    results = [
        cli.json(*build_arguments(tmp_path / name, "--limit=2", "--noise=0.2", f"--seed={seed}"))
        for name, seed in zip("abc", (0, 0, 1), strict=True)
    ]
    assert results[0]["fingerprint"] == results[1]["fingerprint"] != results[2]["fingerprint"]
    data, episode = Trajectories(tmp_path / "a"), next(iterate_episode_cases())[1]
    [route] = data.routes
    # The executed moves are those that lead to the next stored frame.
    house, random_move_count = create_simulator(), 0
    house.reset(episode)
    follower = expert(house, episode)
    for step, label in enumerate(route.actions[:-1]):
        assert label == next(follower)
        pose = house._plan_position, house._yaw
        for action in (label, FORWARD, LEFT, RIGHT, None):
            assert action is not None
            house._plan_position, house._yaw = pose
            house.step(action)
            if np.array_equal(house.render(), data.frame(0, step + 1)):
                break
        random_move_count += action != label
    assert route.actions[-1] == next(follower) == STOP
    assert 0.04 < random_move_count / len(route.actions) < 0.25


def test_two_percent_may_be_dropped_and_no_more(cli, tmp_path):
    def create_dataset(count):
        def replace_episodes(episodes):
            lost = episodes[2] | {"episode_id": "lost", "goals": [{"position": [90, 0, 90]}]}
            episodes[:] = [lost, *(episodes[0] | {"episode_id": 100 + n} for n in range(count))]

        return copy_house_dataset(tmp_path / f"data{count}", replace_episodes)

    result = cli.json(*build_arguments(tmp_path / "enough", data=create_dataset(49)))
    assert (result["instructions"], result["dropped"]) == (49, {"no way to the goal": 1})
    message = cli.error(*build_arguments(tmp_path / "few", data=create_dataset(48)))
    assert "over 2% of the 49 episodes" in message and "no way to the goal, such as lost" in message
    with pytest.raises(InputError, match="not a finished dataset"):
        Trajectories(tmp_path / "few")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.max_steps=10", "no arrival within max_steps=10"),
        ("--workers=0", "--workers must be at least 1"),
        ("--limit=0", "--limit must be at least 1"),
        ("--noise=nan", "--noise must be"),
        ("--split=", "give --data and --split"),
        ("--scenes=absent", "missing scene"),
        ("--out=gs://bucket/data", "must be a local directory"),
        ("--recordings=walks", "--data cannot be used with --recordings"),
    ],
)
def test_invalid_arguments_are_rejected(cli, tmp_path, flag, message):
    assert message in cli.error(*build_arguments(tmp_path, flag))


def test_another_runs_directory_is_rejected_and_unchanged(cli, tmp_path):
    out = tmp_path / "out"
    cli.json(*build_arguments(out, "--limit=1"))
    before = read_files(out)
    assert "motion.turn was 15.0" in cli.error(
        *build_arguments(out, "--limit=1", "--config.motion.turn=5")
    )
    assert "of episode 1 were changed" in cli.error(
        *build_arguments(out, "--limit=1", data=get_house_dataset(1))
    )
    assert "not an empty directory" in cli.error(*build_arguments(tmp_path))
    with lock_output_directory(out / "command.json", read_json(out / "command.json")):
        assert "another command is writing" in cli.error(*build_arguments(out, "--limit=1"))
    assert cli.json(*build_arguments(out, "--limit=1"))["resumed_shards"] == 1
    assert read_files(out) == before


def test_resume_accepts_moved_scenes_and_rejects_an_edited_scene(cli, tmp_path):
    data = shutil.copytree(get_house_dataset(), tmp_path / "moved")
    cli.json(*build_arguments(tmp_path / "out", "--limit=1"))
    command = build_arguments(tmp_path / "out", "--limit=1", data=data)
    assert cli.json(*command)["resumed_shards"] == 1
    scene_path = next(iterate_episode_cases())[1].get_scene_path(data / "scenes")
    with get_house_path(scene_path).open("ab") as file:
        file.write(b" ")
    assert f"scene {scene_path.name} changed" in cli.error(*command)


def test_resume_migrates_the_storage_fingerprint_and_rejects_another_checkpoint(tmp_path):
    def create_plan(fingerprint, storage_fingerprint=None):
        learner = Learner(None, fingerprint, 0.5, storage_fingerprint)
        plan = plan_rendering(
            get_house_dataset(), SPLIT, Settings(camera=CAMERA), limit=1, pupil=learner
        )
        expert_plan = plan_rendering(get_house_dataset(), SPLIT, Settings(camera=CAMERA), limit=1)
        return dataclasses.replace(plan, generator=expert_plan.generator)

    collect(tmp_path, create_plan(7))
    (tmp_path / "inputs.json").unlink()
    command = read_json(tmp_path / "command.json")
    del command["settings"]["min_pixels"]  # release 0.5.0 had no such setting
    (tmp_path / "command.json").write_text(json.dumps(command))
    with pytest.raises(InputError, match=r"checkpoint.*7"):
        collect(tmp_path, create_plan(1, 8))
    assert collect(tmp_path, create_plan(1, 7))["resumed_shards"] == 1
    assert collect(tmp_path, create_plan(1, 9))["resumed_shards"] == 1


@pytest.mark.parametrize("worker_count", [1, 2])
def test_failed_episode_leaves_only_its_shard_missing(cli, tmp_path, worker_count):
    data = copy_house_dataset(tmp_path / "data", lambda episodes: None)
    min(data.glob("scenes/*val*/*.house.json")).write_text("{")
    command = build_arguments(tmp_path / "out", "--limit=7", f"--workers={worker_count}", data=data)
    assert "The first was episode 1: cannot read" in cli.error(*command)
    assert [path.name for path in tmp_path.glob("out/0*.json")] == ["00001.json"]
    assert not (tmp_path / "out/manifest.json").exists()


def test_episode_that_starts_in_a_wall_is_dropped(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("adageo_jax.collect.collector.MAX_DROPPED_FRACTION", 0.5)
    in_wall = {"start_position": [0, 0, 1]}
    data = copy_house_dataset(tmp_path / "data", lambda episodes: episodes[0].update(in_wall))
    result = cli.json(*build_arguments(tmp_path / "out", "--limit=3", "--workers=1", data=data))
    assert (result["dropped"], result["instructions"]) == ({"a start inside an obstacle": 1}, 2)


def test_a_million_frames_need_few_files():
    batches = [[[]] * 16 for _ in range(1000)]
    shards = CollectionPlan("", CAMERA, Motion(), {}, None, batches, 16_000, {}).split_into_shards()
    assert sum(map(len, shards)) == 16_000 and MAX_SHARDS / 2 < len(shards) <= MAX_SHARDS


def start_command(*arguments, **options):
    script = "import sys; from adageo_jax.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def list_child_pids(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def has_ended(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    return True


@pytest.mark.parametrize(
    "killed_process", ["parent", pytest.param("worker", marks=pytest.mark.slow)]
)
def test_a_killed_run_leaves_no_worker_and_resumes_to_the_same_bytes(cli, tmp_path, killed_process):
    out, limit_flag = tmp_path / "out", "--limit=7"
    out.mkdir()
    cli.json(*build_arguments(tmp_path / "complete", limit_flag))
    # The second shard's worker hangs on opening a pipe, after its images are written.
    shutil.copy(tmp_path / "complete/command.json", out)
    os.mkfifo(out / ".00001.json.partial")
    with start_command(*build_arguments(out, limit_flag, "--workers=2")) as process:
        try:
            wait_until(
                lambda: (out / "00000.json").exists() and (out / "00001.array_record").exists()
            )
            workers = list_child_pids(process)
            assert len(workers) == 2
            for pid in workers:
                assert "jaxlib" not in Path(f"/proc/{pid}/maps").read_text()
            for pid in [process.pid] if killed_process == "parent" else workers:
                os.kill(int(pid), signal.SIGKILL)
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    wait_until(lambda: all(map(has_ended, workers)))
    assert killed_process == "parent" or "error: a worker died with status -9" in stderr
    assert not (out / "manifest.json").exists()
    (out / ".00001.json.partial").unlink()
    assert cli.json(*build_arguments(out, limit_flag))["resumed_shards"] == 1
    assert read_files(out) == read_files(tmp_path / "complete")


@pytest.mark.slow
def test_a_workers_failure_to_write_is_one_line(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    with start_command(
        *build_arguments(tmp_path, "--limit=7", "--workers=2"), preexec_fn=limit_file_size
    ) as process:
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "Traceback" not in stderr
    assert "error: cannot write" in stderr and not (tmp_path / "manifest.json").exists()


def test_habitat_replays_the_ground_truth_with_similar_frames(cli, tmp_path, habitat_python):
    result = cli.json(*build_arguments(tmp_path, "--limit=4", "--habitat-python", habitat_python))
    data = Trajectories(tmp_path)
    assert (result["routes"], result["followed"]) == (2, {})
    for route, (_, episode, truth) in enumerate(itertools.islice(iterate_episode_cases(), 0, 4, 2)):
        assert data.routes[route].actions == truth.actions
        habitat_frames, built_in_frames = (
            np.int16(read_route_frames(data, route)),
            list(render_frames(episode, truth.actions)),
        )
        assert (
            abs(habitat_frames - built_in_frames).mean()
            < abs(habitat_frames[1:] - built_in_frames[:-1]).mean()
        )


def test_run_of_release_0_5_0_resumes_with_only_its_last_config(cli, tmp_path):
    command = "collect", "--data", get_house_dataset(), "--split", SPLIT, "--out", tmp_path
    command += "--limit=1", "--workers=1", "--config.camera.width=32", "--config.camera.height=16"
    cli.json(*command, "--config=lora")
    assert "camera.hfov" in cli.error(*command, "--config=demo", "--config=lora")
    (tmp_path / "inputs.json").unlink()  # release 0.5.0 wrote none
    for _ in range(2):
        assert cli.json(*command, "--config=demo", "--config=lora")["resumed_shards"] == 1
