"""Measures evaluation throughput through the rollout runner, with full caches and a simulator."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adageo_jax.bench import device
from adageo_jax.bench.spec import BenchmarkSpec
from adageo_jax.bench.step_benchmark import start_full_episode
from adageo_jax.bench.timing import TimingConfig, generate_random_frames, measure_latency_ms
from adageo_jax.core.actions import Action
from adageo_jax.eval.protocols import PROTOCOLS
from adageo_jax.eval.rollouts import EpisodeEvaluator
from adageo_jax.eval.selection import EpisodeSelection
from adageo_jax.ops.target import get_default_device
from adageo_jax.policy.episode import PolicyEpisode
from adageo_jax.policy.policy import Policy
from adageo_jax.policy.replica import MAX_UNBATCHED_EPISODES, PolicyReplica, get_gpu_index
from adageo_jax.rollout.agent import Prediction
from adageo_jax.rollout.runner import RolloutBatch, run_rollouts
from adageo_jax.rollout.scheduler import SceneScheduler
from adageo_jax.rollout.simulator_factory import SimulatorFactory
from adageo_jax.sequence.window import HISTORY_LENGTH
from adageo_jax.sim.houses.config import HouseDatasetConfig
from adageo_jax.sim.houses.dataset import write_dataset
from adageo_jax.sim.scenes import check_scenes, find_scene_directory, open_simulator
from adageo_jax.sim.simulator import Frame


class _FullCacheAgent:
    """An agent of batch size 1 that continues `episode`, replacing STOP with a left turn."""

    batch_size = 1

    def __init__(self, replica: PolicyReplica, episode: PolicyEpisode) -> None:
        self._replica, self._episode = replica, episode

    def reset_slot(self, slot_index: int, instruction: str) -> None:
        pass

    def predict_actions(self, frames: Sequence[Frame | None]) -> list[Prediction]:
        [frame] = frames
        assert frame is not None
        with self._replica.use_device(), self._replica.monitor.measure_step(1):
            action, logprobs = self._episode.step(frame)
        return [Prediction(Action.TURN_LEFT if action == Action.STOP else action, logprobs)]

    def fetch_cache_bytes(self, slot_index: int) -> int:
        return self._episode.cache_bytes()

    def fetch_retained_fractions(self, slot_index: int) -> None:
        return None


def time_evaluation(
    spec: BenchmarkSpec, timing: TimingConfig, habitat_python: str | None, in_flight: int | None
) -> dict[str, Any]:
    settings, protocol = spec.experiment.settings, PROTOCOLS["own"]
    camera, max_steps = settings.camera, timing.cycles * HISTORY_LENGTH
    warmup_frame_count = spec.count_warmup_frames(1 + max_steps)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data, route_count = directory / "houses", in_flight or MAX_UNBATCHED_EPISODES
        sizes = HouseDatasetConfig(train_houses=1, val_houses=1, routes=route_count, instructions=1)
        write_dataset(data, sizes)
        selection = EpisodeSelection.read(data, "val_unseen", protocol)
        scenes = find_scene_directory(data)
        check_scenes(scenes, selection.episodes, habitat_python)

        policy = Policy.from_checkpoint(spec.checkpoint, settings)
        replica = PolicyReplica(policy, get_default_device())
        episodes = selection.episodes[: in_flight or replica.count_fitting_episodes(1)]
        gpu_index = get_gpu_index(replica.device)
        simulators = SimulatorFactory(
            lambda: open_simulator(scenes, camera, settings.motion, habitat_python, gpu=gpu_index)
        )
        stack.callback(simulators.close)
        for simulator in [simulators.acquire() for _ in episodes]:  # startup must not be timed
            simulators.release(simulator)
        frames, batches = generate_random_frames(camera.height, camera.width), []
        for _ in episodes:
            with replica.use_device():  # without the agent's context, the step would recompile
                episode, _ = start_full_episode(policy, spec, warmup_frame_count, frames)
            batches.append(RolloutBatch(_FullCacheAgent(replica, episode), simulators))

        evaluator = EpisodeEvaluator(protocol, max_steps, selection.truths, directory)
        outcomes = run_rollouts(batches, SceneScheduler(map(evaluator.create_task, episodes)))
        rows: list[Any] = []
        with device.count_compilations() as compilation_counts:
            total_ms = measure_latency_ms(lambda: rows.extend(row for _, row in outcomes))

    step_count = sum(row["steps"] for row in rows)
    return {
        "mean_ms": total_ms / step_count,
        "per_second": 1000 * step_count / total_ms,
        "steps": step_count,
        "in_flight": len(episodes),
        "policy_waiting": 100_000 * replica.get_usage()["waited"] / total_ms,
        "cache_mib": min(row["cache_mib"] for row in rows),
        "simulator": "habitat" if habitat_python else "built-in",
        "compiled_while_timed": sum(compilation_counts.values()),
        **device.get_device_metrics(spec),
    }
