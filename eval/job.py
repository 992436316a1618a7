"""Runs episodes on this process's devices, and stores each row as it finishes."""

import contextlib
import functools
import logging
from typing import Any

from adageo_jax.collect.labeling import ExpertLabeler
from adageo_jax.collect.motion import infer_motion
from adageo_jax.core.errors import AdaGeoError, InputError, RunError
from adageo_jax.core.progress import Progress
from adageo_jax.data.episodes import Episode
from adageo_jax.eval.evaluation import Evaluation
from adageo_jax.eval.rollouts import EpisodeEvaluator
from adageo_jax.eval.runs import Row, RunWriter, StoredRun
from adageo_jax.policy import replica
from adageo_jax.policy.replica import BatchPlan, PolicyReplica
from adageo_jax.rollout.runner import RolloutBatch, run_rollouts
from adageo_jax.rollout.scheduler import SceneScheduler
from adageo_jax.sim.scenes import hash_scene

logger = logging.getLogger(__name__)


class Job:
    def __init__(self, evaluation: Evaluation, episodes: list[Episode]) -> None:
        """`episodes` are all episodes of the job's shard, including finished ones."""
        self._evaluation, self._request = evaluation, evaluation.request
        self._episodes = {episode.episode_id: episode for episode in episodes}
        self._devices: list[Any] = [None]
        if evaluation.checkpoint:
            import jax

            self._validate_instructions(evaluation.checkpoint.read_tokenizer())
            self._devices = jax.local_devices()
        self._simulators_by_gpu = {
            gpu_index: evaluation.create_simulator_factory(gpu_index)
            for gpu_index in map(replica.get_gpu_index, self._devices)
        }

    def run(self) -> RunWriter:
        with contextlib.ExitStack() as stack:
            for simulators in self._simulators_by_gpu.values():
                stack.callback(simulators.close)
            # The run's metadata stores the package versions of the first simulator.
            simulators = self._simulators_by_gpu[replica.get_gpu_index(self._devices[0])]
            simulators.release(simulator := simulators.acquire())
            writer = self._evaluation.create_writer(simulator)
            pending = [e for key, e in self._episodes.items() if key not in writer.finished_ids]
            if pending:
                self._run_episodes(pending, writer)
        return writer

    def _run_episodes(self, pending: list[Episode], writer: RunWriter) -> None:
        replicas, plan, batches = self._create_batches(len(pending))
        slot_count = min(len(batches) * plan.batch_size, len(pending))
        logger.info("%d episodes to run, %d at a time", len(pending), slot_count)

        finished_ids = writer.finished_ids & self._episodes.keys()
        successes = [row["success"] for row in StoredRun(writer.directory).read_rows(finished_ids)]
        total_count, initial_count = len(self._episodes), len(successes)
        message = "compiling the policy, which can take a few minutes" if replicas else None
        progress = Progress(
            "evaluating", total_count, "episode", initial=initial_count, startup_message=message
        )
        if replicas:  # measure the rate from the first step: the first rows finish together
            replicas[0].monitor.on_first_step = functools.partial(progress.update, 0)

        def store_row(row: Row) -> None:
            self._validate_scene(self._episodes[row["episode_id"]])
            writer.add(row)
            successes.append(row["success"])
            is_scored = row["success"] is not None
            metrics = {"SR": 100 * sum(successes) / len(successes)} if is_scored else {}
            progress.update(1, **metrics)

        scheduler = SceneScheduler(map(self._create_evaluator().create_task, pending))
        outcomes = run_rollouts(batches, scheduler, store_row)
        try:
            with progress, contextlib.closing(outcomes):
                for _, result in outcomes:
                    if not isinstance(result, AdaGeoError):
                        store_row(result)
        finally:
            if progress.count > initial_count:
                usage = [instance.get_usage() for instance in replicas]
                versions = writer.description["versions"]
                writer.add_job({"in_flight": plan.slot_count, "seats": usage, "versions": versions})

    def _create_batches(
        self, pending_count: int
    ) -> tuple[list[PolicyReplica], BatchPlan, list[RolloutBatch]]:
        evaluation, in_flight = self._evaluation, self._request.in_flight
        uses_habitat = bool(self._request.habitat_python)
        if evaluation.checkpoint is None:
            # Threads in the built-in simulator would only contend for the GIL.
            plan = BatchPlan(1, in_flight or (2 if uses_habitat else 1))
            batch = RolloutBatch(None, self._simulators_by_gpu[0])
            return [], plan, [batch] * min(plan.batch_count, pending_count)
        devices = self._devices[:pending_count]
        replicas = replica.load_replicas(evaluation.checkpoint, evaluation.settings, devices)
        texts = [episode.instruction.instruction_text for episode in evaluation.selection.episodes]
        plan = replica.plan_batches(replicas, texts, len(self._devices), in_flight, uses_habitat)
        agents = replica.create_agents(replicas, plan, pending_count)
        batches = [RolloutBatch(agent, self._simulators_by_gpu[gpu]) for agent, gpu in agents]
        return replicas, plan, batches

    def _validate_instructions(self, tokenizer: str) -> None:
        from adageo_jax.sequence.prompt import PromptTokenizer

        prompt = PromptTokenizer(tokenizer)
        for episode in self._evaluation.selection.episodes:
            try:
                prompt.tokenize_instruction(episode.instruction.instruction_text)
            except InputError as error:
                raise InputError(f"episode {episode.episode_id}: {error}") from None

    def _validate_scene(self, episode: Episode) -> None:
        """Detects a scene that changed during the job, since simulators load scenes lazily."""
        path = episode.get_scene_path(self._evaluation.scenes)
        if hash_scene(path) != self._evaluation.scene_fingerprints[episode.scene_id]:
            raise RunError(
                f"scene {path} changed while the evaluation ran; restore it and repeat the "
                "command, or choose another --out"
            )

    def _create_evaluator(self) -> EpisodeEvaluator:
        request, selection = self._request, self._evaluation.selection
        episodes, truths = selection.episodes, selection.truths
        max_steps, labeler = self._evaluation.settings.max_steps, None
        if request.teacher_forced:
            labeler = ExpertLabeler(infer_motion(episodes, truths), max_steps, noise=0, seed=0)
        recorded_ids = {episode.episode_id for episode in episodes[: request.record]}
        return EpisodeEvaluator(
            request.protocol, max_steps, truths, request.output_directory, recorded_ids, labeler
        )
