"""Rolls out one episode, and scores it as a row of the run."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from adageo_jax.collect.labeling import ExpertLabeler
from adageo_jax.data.episodes import Episode, GroundTruth, Point
from adageo_jax.eval.dtw import compute_fastdtw_distances
from adageo_jax.eval.metrics import Scores, score_path
from adageo_jax.eval.protocols import EvaluationProtocol
from adageo_jax.eval.recording import Recorder, format_recording_name, open_recorder
from adageo_jax.eval.runs import Row
from adageo_jax.rollout.controllers import Controller, create_scripted_controller, follow_policy
from adageo_jax.rollout.task import Rollout, RolloutTask, Slot
from adageo_jax.rollout.trajectory import RolloutConfig, run_rollout
from adageo_jax.sim.simulator import Frame, RolloutResult, Simulator, expert


@dataclasses.dataclass(frozen=True)
class EpisodeEvaluator:
    protocol: EvaluationProtocol
    max_steps: int
    truths: Mapping[str, GroundTruth]
    output_directory: Path
    recorded_ids: Collection[str] = ()
    labeler: ExpertLabeler | None = None  # for teacher forcing: the expert's actions are executed

    def create_task(self, episode: Episode) -> RolloutTask[Row]:
        return RolloutTask(episode, functools.partial(self._evaluate_episode, episode))

    def _evaluate_episode(self, episode: Episode, slot: Slot) -> Rollout[Row]:
        simulator, agent, truth = slot.simulator, slot.agent, self.truths.get(episode.episode_id)
        labels = self.labeler and self.labeler.label_episode(simulator, episode, truth)
        controller: Controller = follow_policy
        if labels:
            controller = create_scripted_controller(labels.actions)
        elif not agent:
            controller = create_scripted_controller(expert(simulator, episode))

        with contextlib.ExitStack() as stack:
            recording_name = record_frame = None
            if episode.episode_id in self.recorded_ids:
                recording_name, camera = format_recording_name(episode.episode_id), simulator.camera
                stem = self.output_directory / recording_name
                recorder = stack.enter_context(open_recorder(stem, camera.width, camera.height))
                record_frame = functools.partial(_record_frame, recorder, slot)
            force_stop = self.protocol.force_stop and not labels
            config = RolloutConfig(self.max_steps, force_stop, record_frame)
            trajectory = yield from run_rollout(slot, episode, controller, config)

        outcome, predictions = trajectory.executed, trajectory.predictions
        reference = truth.locations if truth else episode.reference_path
        logprobs = (prediction.logprobs.tolist() for prediction in predictions)
        row = {
            "episode_id": episode.episode_id,
            "trajectory_id": episode.trajectory_id,
            "scene_id": episode.scene_id,
            "instruction": episode.instruction.instruction_text,
            "language": episode.instruction.language,
            **self._compute_metrics(simulator, episode, outcome),
            "steps": len(outcome.actions),
            "forced_stop": outcome.forced_stop,
            "actions": outcome.actions,
            "positions": _round_vectors(outcome.positions, 5),
            "reference": reference and _round_vectors(reference, 2),
            "goals": _round_vectors((goal.position for goal in episode.goals or ()), 2),
            "logprobs": _round_vectors(logprobs, 4) if agent else None,
            "cache_mib": agent.fetch_cache_bytes(slot.slot_index) / 2**20 if agent else None,
            "recording": recording_name,
        }
        if labels:
            predicted = [prediction.action for prediction in predictions[: len(labels.actions)]]
            row |= {"predicted": predicted, "teacher_note": labels.note}
        return row

    def _compute_metrics(
        self, simulator: Simulator, episode: Episode, executed: RolloutResult
    ) -> dict[str, float | None]:
        path, truth = executed.path, self.truths.get(episode.episode_id)
        path_length = math.fsum(itertools.starmap(math.dist, itertools.pairwise(path)))
        if self.labeler or not episode.goals:
            scores = Scores(None, None, None, None, path_length, None, None)
            return dataclasses.asdict(scores) | {"shortest": None}
        goal_distances = [
            min(simulator.geodesic_distance(point, goal.position) for goal in episode.goals)
            for point in path
        ]
        reference_distances = None
        if truth:
            measure_pairs = compute_fastdtw_distances if self.protocol.dtw == "fastdtw" else cdist
            reference_distances = measure_pairs(np.array(path), np.array(truth.locations))
        scores = score_path(goal_distances, path_length, reference_distances, executed.stopped)
        start_distance = goal_distances[0] if math.isfinite(goal_distances[0]) else None
        return dataclasses.asdict(scores) | {"shortest": start_distance}


def _record_frame(recorder: Recorder, slot: Slot, frame: Frame) -> None:
    fractions = slot.agent.fetch_retained_fractions(slot.slot_index) if slot.agent else None
    recorder.add(frame, fractions)


def _round_vectors(vectors: Iterable[Point], decimal_count: int) -> list[list[float]]:
    return [[round(value, decimal_count) for value in vector] for vector in vectors]
