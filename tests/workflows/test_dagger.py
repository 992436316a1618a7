"""A policy's rollouts with expert labels, and the DAgger loop that trains on them."""

import json
import os
import signal
import sys
import threading
from unittest import mock

import numpy as np
import pytest

from adageo_jax import Action
from adageo_jax.cli.main import main
from adageo_jax.collect.labeling import ExpertLabeler
from adageo_jax.collect.rollouts import Learner, RouteRenderer, Task
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.policy.policy import Policy
from adageo_jax.policy.replica import PolicyReplica
from adageo_jax.rollout.controllers import generate_recovery_actions
from adageo_jax.settings import Camera, Motion
from adageo_jax.sim.houses.simulator import HouseSimulator
from adageo_jax.sim.simulator import expert, run_episode
from adageo_jax.workflows import dagger
from tests.support.agents import ScriptedPolicy
from tests.support.generated import SPLIT, get_house_dataset, iterate_episode_cases
from tests.support.training import TINY_CONFIG, write_random_dataset

STOP, FORWARD, LEFT, RIGHT = Action


@pytest.fixture
def house():
    return HouseSimulator(get_house_dataset() / "scenes", Camera(width=16, height=16), Motion())


def create_scripted_policy(actions):
    return ScriptedPolicy(
        {e.instruction.instruction_text: actions for _, e, _ in iterate_episode_cases()}
    )


def run_learner(house, episode, actions, expert_probability, max_steps=400):
    """Returns the executed moves, and the labels of the stored route."""
    agent, moves, step = (
        PolicyReplica(create_scripted_policy(actions)).create_agent(1),
        [],
        house.step,
    )
    learner = Learner(lambda *_: [(agent, 0)], 0, expert_probability)
    labeler = ExpertLabeler(None, max_steps, 0, 0)
    renderer = RouteRenderer(lambda gpu: house, False, labeler, "png", learner, [])
    with mock.patch.object(house, "step", lambda action: moves.append(action) or step(action)):
        [result] = renderer.generate_routes([[Task(episode=episode, truth=None)]])
    [(route, images)] = result.routes
    assert len(images) == len(route.actions)
    return moves, route.actions


def test_on_the_route_the_labels_are_the_experts(house):
    for _, episode, _ in iterate_episode_cases():
        actions = (
            run_episode(house, episode, agent, 400).actions
            for agent in (expert, generate_recovery_actions)
        )
        assert next(actions) == next(actions)


def test_expert_skips_a_passed_waypoint(house):
    """The extra waypoint is a metre behind the start, and the learner moves away from it."""
    _, episode, truth = next(iterate_episode_cases())
    start, new_start = np.array(truth.locations[0]), np.array(truth.locations[4])
    later = episode.model_copy(update={"start_position": tuple(new_start)})
    later = later.model_copy(update={"reference_path": [tuple(start), *episode.reference_path[1:]]})
    turns = truth.actions[: truth.actions.index(FORWARD)]

    def get_last_label(labeler):
        house.reset(later)
        labels = labeler(house, later)
        for action in [*turns, FORWARD]:
            next(labels)
            house.step(action)
        return [next(labels)], house.action_towards(tuple(start), 0.25)

    [label], backward_action = get_last_label(expert)
    assert label == backward_action != FORWARD
    assert get_last_label(generate_recovery_actions)[0] == [
        house.action_towards(episode.reference_path[1], 0.25)
    ]


def test_learner_acts_and_the_expert_labels(house):
    _, episode, truth = next(iterate_episode_cases())
    moves, labels = run_learner(house, episode, [LEFT, FORWARD, STOP] * 200, 0.6)
    deviations = {move for move, label in zip(moves, labels[:-1], strict=True) if move != label}
    assert deviations == {LEFT, FORWARD} and labels[-1] == STOP
    assert house.geodesic_distance(house.position, episode.goals[0].position) < 0.3
    assert run_learner(house, episode, [LEFT] * 400, 1)[0] == list(truth.actions[:-1])


def test_rollout_that_reaches_max_steps_is_stored_without_stop(house):
    moves, labels = run_learner(
        house, next(iterate_episode_cases())[1], [LEFT] * 400, 0, max_steps=30
    )
    assert moves == [LEFT] * 29 and len(labels) == 29 and RIGHT in labels


def build_collect_arguments(out, checkpoint, *flags):
    source = "--data", get_house_dataset(), "--split", SPLIT, "--image-format=png"
    return "collect", "--out", out, *source, "--checkpoint", checkpoint, *flags


def test_collect_stores_the_policys_input_frames(cli, tiny_checkpoint, tmp_path, monkeypatch):
    policy = create_scripted_policy([LEFT] * 400)
    monkeypatch.setattr(Policy, "from_checkpoint", lambda *_: policy)
    flags = build_collect_arguments(
        tmp_path / "data", tiny_checkpoint, "--config.max_steps=40", "--sample=5"
    )
    result, data = cli.json(*flags), Trajectories(tmp_path / "data")
    assert (result["episodes"], result["camera"]["width"]) == (5, 64)
    frames = [data.frame(n, t) for n, r in enumerate(data.routes) for t in range(len(r.actions))]
    # Concurrent episodes interleave their frames.
    assert sorted(map(bytes, frames)) == sorted(map(bytes, policy.frames))
    assert "expert_share was 0.5" in cli.error(*flags, "--expert-share=0.7")
    assert "budget was 40" in cli.error(*flags, "--config.memory.budget=50")


def test_batch_size_changes_no_stored_byte(cli, tiny_checkpoint, tmp_path, monkeypatch):
    policy, contents = create_scripted_policy([LEFT, FORWARD, FORWARD] * 10), []
    monkeypatch.setattr(Policy, "from_checkpoint", lambda *_: policy)
    monkeypatch.setattr("adageo_jax.policy.replica.MIN_EPISODES_PER_SLOT", 1)
    for policy.max_batch_size in (1, 4):
        directory = tmp_path / str(policy.max_batch_size)
        assert (
            cli.json(*build_collect_arguments(directory, tiny_checkpoint, "--config.max_steps=20"))[
                "shards"
            ]
            == 2
        )
        contents.append({path.name: path.read_bytes() for path in directory.iterdir()})
    assert contents[0] == contents[1]


def test_stop_signal_does_not_wait_for_compilation(cli, tiny_checkpoint, tmp_path, monkeypatch):
    policy, compile_event = create_scripted_policy([LEFT] * 10), threading.Event()

    def send_signal_and_wait(rgb):
        policy.before_step = lambda rgb: None
        os.kill(os.getpid(), signal.SIGTERM)
        compile_event.wait(60)

    policy.before_step = send_signal_and_wait
    monkeypatch.setattr(Policy, "from_checkpoint", lambda *_: policy)
    monkeypatch.setattr("adageo_jax.rollout.runner.STOP_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit, match="143"):
        cli.text(*build_collect_arguments(tmp_path, tiny_checkpoint))
    compile_event.set()


@pytest.mark.slow
def test_learner_in_habitat_gets_the_same_labels(
    cli, tiny_checkpoint, habitat_python, tmp_path, monkeypatch
):
    """The learner only turns, so its position is the same in both simulators."""
    monkeypatch.setattr(Policy, "from_checkpoint", lambda *_: create_scripted_policy([LEFT] * 400))
    labels = []
    for name, flags in {"built-in": [], "habitat": ["--habitat-python", habitat_python]}.items():
        flags += ["--config.max_steps=25", "--limit=1", "--expert-share=0"]
        cli.json(*build_collect_arguments(tmp_path / name, tiny_checkpoint, *flags))
        labels.append(Trajectories(tmp_path / name).routes[0].actions)
    assert set(labels[0]) == set(labels[1]) == {FORWARD, LEFT, RIGHT}
    assert sum(np.not_equal(*labels)) <= 2  # the followers have different heading tolerances


def test_loop_rejects_invalid_input_before_training(cli, tiny_checkpoint, tmp_path):
    flags = "dagger", "--data", get_house_dataset(), "--split", SPLIT, "--out", tmp_path / "loop"
    assert "another layout" in cli.error(*flags, "--config=stream", "--checkpoint", tiny_checkpoint)
    assert "give --init" in cli.error(*flags)
    flags += ("--config=demo",)
    assert "missing scene" in cli.error(*flags, "--scenes", tmp_path)
    assert "does not exist" in cli.error(*flags, "--expert-data", tmp_path / "absent")
    assert "--workers must be at least 1" in cli.error(*flags, "--workers=0")
    assert not (tmp_path / "loop").exists()


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--expert-share=2", "from 0 to 1"),
        ("--noise=0.1", "cannot be used with --checkpoint"),
        ("--sample=0", "at least 1"),
        ("--config.motion.turn=30", "was trained for"),
    ],
)
def test_collect_rejects_invalid_flags(cli, tiny_checkpoint, tmp_path, flag, message):
    assert message in cli.error(*build_collect_arguments(tmp_path / "data", tiny_checkpoint, flag))


def test_stream_dataset_weights_are_proportional_to_label_counts(tmp_path):
    datasets = [
        write_random_dataset(tmp_path / str(seed), routes=seed, seed=seed) for seed in (1, 2, 3)
    ]
    weights = dagger.compute_dataset_weights(datasets, 0.3, streams=True)
    lengths = [[len(route.actions) for route in Trajectories(each).routes] for each in datasets]
    labels = [weight * np.mean(each) for weight, each in zip(weights, lengths, strict=True)]
    assert labels == pytest.approx([0.3 * sum(each) / sum(map(sum, lengths)) for each in lengths])


@pytest.mark.slow
def test_the_loop_mixes_its_rounds_and_resumes(cli, tmp_path, monkeypatch, capsys):
    executed_commands = []

    def run_in_process(commands):
        executed_commands.extend(commands)
        assert main([*map(str, commands[0]), "--json"]) == 0
        return [json.loads(capsys.readouterr().out)]

    monkeypatch.setattr(dagger, "run_commands_concurrently", run_in_process)
    settings = ["camera.width=32", "camera.height=32", "max_steps=100", "train.steps=2"]
    settings += ["train.fusion=()", "train.sizes.decoder.layers=('full_attention',)"]
    settings += ["train.buckets=(128,)", "train.dagger.episodes=2", "train.dagger.steps=2"]
    flags = [
        "dagger",
        "--config",
        TINY_CONFIG,
        "--data",
        get_house_dataset(),
        "--split",
        SPLIT,
        "--workers=1",
    ]
    flags += ["--out", tmp_path / "loop", *(f"--config.{setting}" for setting in settings)]
    first_result = cli.json(*flags, "--config.train.dagger.rounds=1")
    (tmp_path / "loop/round1/result.json").unlink()  # simulates a stop before this write
    second_result = cli.json(*flags, "--config.train.dagger.rounds=2")
    assert [command[0] for command in executed_commands] == ["collect", "train"] * 4
    assert second_result["rounds"][0] == first_result["rounds"][0]
    assert f"--checkpoint={first_result['checkpoint']}" in executed_commands[6]

    run = json.loads((tmp_path / "loop/round2/run/run.json").read_text())
    datasets = [Trajectories(each["data"][0]) for each in second_result["rounds"]]
    weights = dict(zip(run["data"], run["weights"], strict=True))
    expert_weight, *policy_weights = (weights.pop(dataset.fingerprint) for dataset in datasets)
    assert expert_weight == 0.5 == pytest.approx(sum(policy_weights)) and not weights
    assert "train.seed was 0" in cli.error(*flags, "--config.train.seed=1")
