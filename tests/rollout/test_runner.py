"""The rollout runner and its schedulers, with a scripted policy."""

import itertools
import threading

import numpy as np
import pytest

from adageo_jax import InputError, RunError
from adageo_jax.core.errors import WorkerError
from adageo_jax.policy.replica import PolicyReplica
from adageo_jax.rollout.controllers import follow_policy
from adageo_jax.rollout.errors import FailedEpisodesError
from adageo_jax.rollout.runner import RolloutBatch, run_rollouts, run_rollouts_in_order
from adageo_jax.rollout.scheduler import FifoScheduler, SceneScheduler
from adageo_jax.rollout.simulator_factory import SimulatorFactory
from adageo_jax.rollout.task import RolloutTask
from adageo_jax.rollout.trajectory import RolloutConfig, run_rollout
from adageo_jax.settings import Camera, Motion
from adageo_jax.sim.houses.simulator import HouseSimulator
from tests.support.agents import ScriptedPolicy
from tests.support.generated import get_house_dataset, iterate_episode_cases


def open_house():
    return HouseSimulator(get_house_dataset() / "scenes", Camera(width=16, height=16), Motion())


def create_task(episode):
    config = RolloutConfig(max_steps=120)
    return RolloutTask(episode, lambda slot: run_rollout(slot, episode, follow_policy, config))


def create_batch(policy, batch_size=4, use_threads=False, open_simulator=open_house):
    agent = PolicyReplica(policy).create_agent(batch_size)
    return RolloutBatch(agent, SimulatorFactory(open_simulator, use_threads))


@pytest.fixture
def tasks():
    return [create_task(episode) for _, episode, _ in iterate_episode_cases()]


@pytest.mark.parametrize("use_threads", [False, True])
def test_slots_are_refilled_and_results_keep_their_order(tasks, use_threads):
    policy, thread_count = ScriptedPolicy(), threading.active_count()
    batches = [create_batch(policy, 2, use_threads) for _ in range(2)]
    trajectories = list(run_rollouts_in_order(batches, tasks))
    expected = [list(truth.actions) for _, _, truth in iterate_episode_cases()]
    assert [trajectory.executed.actions for trajectory in trajectories] == expected
    assert len(policy.frames) == sum(map(len, expected))
    assert threading.active_count() <= thread_count


@pytest.mark.parametrize("use_threads", [False, True])
def test_failures_affect_only_their_own_episodes(tasks, monkeypatch, use_threads):
    policy, reset, attempt_ids = ScriptedPolicy(), HouseSimulator.reset, []

    def reset_or_fail(simulator, episode):
        attempt_ids.append(episode.episode_id)
        if episode.episode_id == "6" or (attempt_ids.count("2") == 1 and episode.episode_id == "2"):
            raise WorkerError("the simulator died")
        reset(simulator, episode)

    monkeypatch.setattr(HouseSimulator, "reset", reset_or_fail)
    policy.scripts[tasks[2].episode.instruction.instruction_text] = [1, RunError("non-finite")]
    results = {}
    with pytest.raises(FailedEpisodesError, match="2 of the episodes failed"):
        for task, result in run_rollouts(
            [create_batch(policy, 4, use_threads)], FifoScheduler(tasks)
        ):
            results[task.episode.episode_id] = result
    assert str(results.pop("3")) == "episode 3: non-finite"
    assert str(results.pop("6")) == "episode 6: the simulator died"
    assert (attempt_ids.count("2"), attempt_ids.count("6"), len(results)) == (2, 3, 10)
    for _, episode, truth in iterate_episode_cases():
        if episode.episode_id in results:
            assert tuple(results[episode.episode_id].executed.actions) == truth.actions


def test_batch_steps_without_a_slow_simulator(tasks, monkeypatch):
    reset, other_episode_ended = HouseSimulator.reset, threading.Event()

    def wait_and_reset(simulator, episode):
        assert episode.episode_id != "1" or other_episode_ended.wait(60)
        reset(simulator, episode)

    monkeypatch.setattr(HouseSimulator, "reset", wait_and_reset)
    episode_ids = []
    for task, _ in run_rollouts(
        [create_batch(ScriptedPolicy(), 2, True)], FifoScheduler(tasks[:2])
    ):
        episode_ids.append(task.episode.episode_id)
        other_episode_ended.set()
    assert episode_ids == ["2", "1"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (WorkerError("it died"), "of the episodes failed.* it died"),
        (InputError("no Habitat"), "^no Habitat"),
    ],
)
def test_run_aborts_if_no_simulator_opens(tasks, error, message):
    def open_simulator():
        raise error

    batch = create_batch(ScriptedPolicy(), open_simulator=open_simulator)
    with pytest.raises((RunError, InputError), match=message):
        list(run_rollouts([batch], FifoScheduler(tasks)))


def test_crashing_scene_and_unexpected_error_affect_no_other_episode(tasks, monkeypatch):
    reset, crashing_scene, attempt_ids = HouseSimulator.reset, tasks[0].episode.scene_id, []

    def reset_or_fail(simulator, episode):
        if episode.scene_id == crashing_scene:
            attempt_ids.append(episode.episode_id)
            raise WorkerError("the simulator died")
        if episode is tasks[-1].episode:
            raise ValueError("a bug")
        reset(simulator, episode)

    monkeypatch.setattr(HouseSimulator, "reset", reset_or_fail)
    results = []
    with pytest.raises(FailedEpisodesError, match="7 of the episodes failed"):
        for result in run_rollouts_in_order([create_batch(ScriptedPolicy())], tasks):
            results.append(result)
    assert len(set(attempt_ids)) == 3 and "skipped" in str(results[5])
    assert all(result.executed.stopped for result in results[6:11])
    assert str(results[11]) == "episode 12: ValueError('a bug')"


def test_run_aborts_when_the_simulator_fails_in_three_scenes(tasks):
    def open_simulator():
        raise WorkerError("it died")

    episodes = [tasks[0].episode.model_copy(update={"scene_id": name}) for name in "abcdef"]
    batch = create_batch(ScriptedPolicy(), 1, open_simulator=open_simulator)
    with pytest.raises(RunError, match=r"^3 of the episodes failed"):
        list(run_rollouts([batch], FifoScheduler(map(create_task, episodes))))


def test_later_rollouts_reuse_the_simulators(tasks):
    opened = []
    batch = create_batch(
        ScriptedPolicy(), 2, open_simulator=lambda: opened.append(1) or open_house()
    )
    for _ in range(2):
        assert len(list(run_rollouts([batch], FifoScheduler(tasks[:2])))) == 2
    assert len(opened) == 2


def test_scheduler_groups_episodes_by_scene(tasks):
    scenes = np.random.default_rng(0).choice(list("abcdefghijk"), 500)
    episodes = (tasks[0].episode.model_copy(update={"scene_id": scene}) for scene in scenes)
    scheduler = SceneScheduler(map(create_task, episodes))
    loaded_scenes, load_count, task_count = [None] * 3, 0, 0
    for slot_index in itertools.cycle(range(3)):
        if not (task := scheduler.take_task(loaded_scenes[slot_index])):
            break
        load_count += task.episode.scene_id != loaded_scenes[slot_index]
        task_count += 1
        loaded_scenes[slot_index] = task.episode.scene_id
    assert task_count == 500 and 11 <= load_count <= 11 + 4
