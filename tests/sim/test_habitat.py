"""The generated houses in Habitat, compared with the built-in simulator."""

import itertools
import json
import math
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from adageo_jax import RunError
from adageo_jax.data.episodes import read_episodes
from adageo_jax.eval.protocols import PROTOCOLS
from adageo_jax.rollout import simulator_worker
from adageo_jax.settings import Camera, Motion
from adageo_jax.sim import habitat_simulator
from adageo_jax.sim.habitat_process import HabitatProcess
from adageo_jax.sim.scenes import open_simulator
from adageo_jax.sim.simulator import expert, run_episode
from tests.support.generated import (
    SPLIT,
    build_eval_arguments,
    copy_house_dataset,
    create_replay_agent,
    get_house_dataset,
    iterate_episode_cases,
    read_result_rows,
)

CAMERA = Camera(width=160, height=120)


@pytest.fixture(scope="module")
def habitat(habitat_python):
    with open_simulator(
        get_house_dataset() / "scenes", CAMERA, Motion(), habitat_python
    ) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def built_in():
    return open_simulator(get_house_dataset() / "scenes", CAMERA, Motion())


def with_absolute_scene(episode, seed):
    """Makes `scene_id` absolute, so that it is independent of the simulator's scene directory."""
    return episode.model_copy(
        update={"scene_id": str(episode.get_scene_path(get_house_dataset(seed) / "scenes"))}
    )


def test_expert_has_full_success_rate(cli, habitat_python, tmp_path, monkeypatch):
    monkeypatch.chdir(get_house_dataset())  # so that the scenes' paths are relative
    flags = "--agent", "expert", "--habitat-python", habitat_python
    result = cli.json(*build_eval_arguments(".", tmp_path, *flags))
    assert (result["episodes"], result["sr"], result["simulator"]) == (12, 100, "habitat")
    assert result["ne"] < 0.25 and result["ndtw"] > 97


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
def test_expert_actions_reproduce_positions_in_other_simulator(habitat, built_in, seed):
    for _, episode, _ in list(iterate_episode_cases(seed))[::2]:
        episode = with_absolute_scene(episode, seed)
        for source, target in (habitat, built_in), (built_in, habitat):
            expected = run_episode(source, episode, expert, 400)
            actual = run_episode(target, episode, create_replay_agent(expected.actions), 400)
            assert math.dist(expected.positions[-1], episode.goals[0].position) < 0.26
            assert np.allclose(expected.positions, actual.positions, atol=0.002)


def iterate_frame_differences(first, second):
    """Yields the mean absolute pixel difference (0 to 255) of frames along several routes."""
    for _, episode, truth in list(iterate_episode_cases())[::4]:
        first.reset(episode), second.reset(episode)
        for step, action in enumerate(truth.actions):
            if step % 5 == 0:
                yield np.abs(first.render().astype(int) - second.render()).mean()
            first.step(action), second.step(action)


def test_simulators_render_matching_frames(habitat, built_in):
    assert max(iterate_frame_differences(habitat, built_in)) < 4


def test_custom_camera_and_motion_apply_in_habitat(habitat_python):
    camera = Camera(width=90, height=110, hfov=100.5, elevation=0.88)
    arguments = get_house_dataset() / "scenes", camera, Motion(forward=0.1, turn=7.5)
    _, episode, _ = next(iterate_episode_cases())
    with (
        open_simulator(*arguments, habitat_python) as habitat,
        open_simulator(*arguments) as built_in,
    ):
        frames, ends = [], []
        for simulator in habitat, built_in:
            agent = create_replay_agent([2, 2, 2, 1, 3, 1])
            ends.append(run_episode(simulator, episode, agent, 9).positions[-1])
            frames.append(simulator.render().astype(int))
    assert math.dist(*ends) < 0.002 and np.abs(frames[0] - frames[1]).mean() < 4


@pytest.fixture(scope="module")
def reference(habitat_python, tmp_path_factory):
    """habitat-lab's metrics for expert, truncated, extended and random actions, and a roof goal."""
    directory = tmp_path_factory.mktemp("reference")
    data = copy_house_dataset(
        directory / "data", lambda episodes: episodes[0].update(goals=[{"position": [2, 2.8, 2]}])
    )
    rng, actions = np.random.default_rng(0), {}
    for index, (_, episode, truth) in enumerate(iterate_episode_cases()):
        route, random_actions = list(truth.actions[:-1]), rng.choice([1, 1, 1, 2, 3], 150).tolist()
        variants = [
            route,
            route[:10],
            route + random_actions[:8],
            random_actions,
            route[:-7],
            route + random_actions,
        ]
        actions[episode.episode_id] = [*variants[index % 6], 0]
    (directory / "actions.json").write_text(json.dumps(actions))
    script = Path(__file__).parents[1] / "support/habitat_reference.py"
    subprocess.run(
        [habitat_python, script, data, SPLIT, directory / "actions.json", directory], check=True
    )
    return directory


@pytest.mark.slow
def test_metrics_match_habitat_lab(cli, policy, habitat_python, reference, tmp_path):
    actions, expected = (
        json.loads((reference / f"{n}.json").read_text()) for n in ("actions", "measures")
    )
    policy.scripts = {
        episode.instruction.instruction_text: actions[episode.episode_id]
        for _, episode, _ in iterate_episode_cases()
    }
    flags = "--habitat-python", habitat_python, "--config.max_steps=500", "--in-flight=1"
    means = cli.json(*build_eval_arguments(reference / "data", tmp_path, *policy.flags, *flags))
    assert means["unreachable"] == 1 and 25 <= means["sr"] <= 75
    unreachable_row, *rows = read_result_rows(tmp_path)
    assert math.isinf(expected["1"]["distance_to_goal"]) and expected["1"]["success"] == 0
    assert [unreachable_row[name] for name in ("ne", "success", "spl")] == [None, 0, 0]
    for row in rows:
        actual = {"distance_to_goal": row["ne"], "success": row["success"], "spl": row["spl"]}
        assert actual == pytest.approx(expected[row["episode_id"]], abs=1e-5)


@pytest.mark.slow
def test_stored_navigation_mesh_is_used(habitat, reference, tmp_path):
    (_, first, _), *_, (_, last, truth) = iterate_episode_cases()
    # Combine the visual mesh of one house with the navigation mesh of another.
    shutil.copy(first.get_scene_path(get_house_dataset() / "scenes"), tmp_path / "scan.glb")
    shutil.copy(reference / f"{Path(last.scene_id).stem}.navmesh", tmp_path / "scan.navmesh")

    def compute_final_error(scene):
        episode = last.model_copy(update={"scene_id": scene})
        end = run_episode(habitat, episode, create_replay_agent(truth.actions), 400).positions[-1]
        return math.dist(end, truth.locations[-1])

    assert compute_final_error(first.scene_id) > 0.5
    assert compute_final_error(str(tmp_path / "scan.glb")) < 0.002


def test_official_rxr_body_is_wider_and_does_not_slide(habitat, built_in, habitat_python):
    _, episode, _ = next(iterate_episode_cases())
    arguments, body = (
        (get_house_dataset() / "scenes", CAMERA, Motion()),
        PROTOCOLS["rxr-habitat"].body,
    )

    def compute_final_position(simulator):
        agent = create_replay_agent([2] + [1] * 40)
        return run_episode(simulator, episode, agent, 99).positions[-1]

    with open_simulator(*arguments, habitat_python, body) as official_simulator:
        official_position = compute_final_position(official_simulator)
    assert (
        math.dist(official_position, compute_final_position(open_simulator(*arguments, None, body)))
        < 0.2
    )
    assert (
        min(
            math.dist(official_position, compute_final_position(default_simulator))
            for default_simulator in (habitat, built_in)
        )
        > 0.5
    )


def test_blank_frame_is_error_only_if_all_directions_are_blank(habitat, monkeypatch):
    habitat.reset(next(iterate_episode_cases())[1])
    frame, call = habitat.render(), habitat._worker.call

    def create_blank_call(*methods):
        return lambda method, *arguments: (
            bytes(frame.size) if method in methods else call(method, *arguments)
        )

    monkeypatch.setattr(habitat._worker, "call", create_blank_call("render"))
    assert not habitat.render().any()
    monkeypatch.setattr(habitat._worker, "call", create_blank_call("render", "render_at"))
    with pytest.raises(RunError, match="blank in every direction"):
        habitat.render()
    monkeypatch.undo()
    assert (habitat.render() == frame).all()


@pytest.mark.slow
def test_dead_and_hung_workers_are_replaced(cli, policy, habitat_python, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    flags = *policy.flags, "--habitat-python", habitat_python, "--limit=3", "--in-flight=1"
    cli.json(*build_eval_arguments(get_house_dataset(), tmp_path / "baseline", *flags))
    workers, steps, faults = [], itertools.count(), {10: signal.SIGKILL, 90: signal.SIGSTOP}

    def start_worker(*arguments):
        workers.append(HabitatProcess(*arguments))
        return workers[-1]

    def send_fault_signal(rgb):
        if fault := faults.get(next(steps)):
            os.killpg(workers[-1]._process.pid, fault)
            workers[-1]._socket.settimeout(2)  # set after startup, which takes longer

    monkeypatch.setattr(habitat_simulator, "HabitatProcess", start_worker)
    policy.before_step = send_fault_signal
    cli.json(*build_eval_arguments(get_house_dataset(), tmp_path / "faulty", *flags))
    assert "killed by signal 9" in cli.stderr and "did not answer `step`" in cli.stderr
    assert read_result_rows(tmp_path / "faulty") == read_result_rows(tmp_path / "baseline")
    assert [worker._process.poll() for worker in workers] == [-signal.SIGKILL] * 3


def test_corrupt_scene_error_contains_path(cli, habitat_python, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(simulator_worker, "MAX_ATTEMPTS", 1)
    data = copy_house_dataset(tmp_path / "data", lambda episodes: None)
    scene = read_episodes(data, SPLIT)[0].get_scene_path(data / "scenes")
    scene.write_bytes(scene.read_bytes()[:3000])
    flags = "--agent", "expert", "--habitat-python", habitat_python
    message = cli.error(*build_eval_arguments(data, tmp_path / "run", *flags, "--limit=1"))
    assert f"episode 1: while opening {scene}" in message and "\n" not in message
