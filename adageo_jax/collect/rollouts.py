"""Renders routes through the rollout runner: the expert's, or a policy's with expert labels."""

import contextlib
import dataclasses
import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import NamedTuple

from adageo_jax.collect.labeling import NO_GOAL, ExpertLabeler, LabeledTrajectory, label_if_arrived
from adageo_jax.collect.plan import DROPPED, JobItem, JobResult, Notes, RouteGenerator, group_by_key
from adageo_jax.core.errors import AdaGeoError, InvalidStartError
from adageo_jax.data.episodes import Episode, GroundTruth
from adageo_jax.data.shards import ImageFormat, Route, encode_image
from adageo_jax.rollout import controllers
from adageo_jax.rollout.agent import BatchAgent
from adageo_jax.rollout.runner import RolloutBatch, run_rollouts_in_order
from adageo_jax.rollout.simulator_factory import SimulatorFactory
from adageo_jax.rollout.task import Rollout, RolloutTask, Slot
from adageo_jax.rollout.trajectory import RolloutConfig, run_rollout
from adageo_jax.sim.simulator import Frame, Simulator


class Task(JobItem):
    episode: Episode
    truth: GroundTruth | None

    @property
    def label(self) -> str:
        return f"episode {self.episode.episode_id}"

    @property
    def start_pose(self) -> Hashable:
        return self.episode.start_position, self.episode.start_rotation


class Learner(NamedTuple):
    """The policy that acts in DAgger."""

    # Takes the run's instructions and the pending task count; gives agents and GPU indices.
    create_agents: Callable[[list[str], int], Sequence[tuple[BatchAgent, int]]]
    fingerprint: int  # of its checkpoint
    expert_probability: float  # that a step executes the expert's action
    storage_fingerprint: int | None = None  # what release 0.5.0 stored as `fingerprint`


class _RenderedGroup(NamedTuple):
    tasks: Sequence[Task]  # of one job, with the same rollout
    trajectory: LabeledTrajectory
    images: list[bytes]  # empty if an earlier group of the job has the same actions and labels


@dataclasses.dataclass
class RouteRenderer(RouteGenerator):
    open_simulator: Callable[..., Simulator]  # takes `gpu`
    uses_habitat: bool
    labeler: ExpertLabeler
    image_format: ImageFormat
    learner: Learner | None
    instructions: list[str]  # of the whole run, for `learner`
    _simulators_by_gpu: dict[int, SimulatorFactory] = dataclasses.field(default_factory=dict)

    def generate_routes(
        self, jobs: Sequence[Sequence[Task]]
    ) -> Generator[JobResult | None, None, None]:
        tasks_by_job = list(map(self._create_tasks, jobs))
        tasks = list(itertools.chain(*tasks_by_job))
        agents: Sequence[tuple[BatchAgent | None, int]] = [(None, 0)]
        if self.learner:
            agents = self.learner.create_agents(self.instructions, len(tasks))
        batches = [RolloutBatch(agent, self._get_simulators(gpu)) for agent, gpu in agents]
        with contextlib.closing(run_rollouts_in_order(batches, tasks)) as results:
            for job_tasks in tasks_by_job:
                job_results = itertools.islice(results, len(job_tasks))
                groups = [result for result in job_results if not isinstance(result, AdaGeoError)]
                yield _merge_groups(groups) if len(groups) == len(job_tasks) else None
            next(results, None)  # raises if an episode failed

    def close(self) -> None:
        for simulators in self._simulators_by_gpu.values():
            simulators.close()

    def _get_simulators(self, gpu_index: int) -> SimulatorFactory:
        open_on_gpu = functools.partial(self.open_simulator, gpu=gpu_index)
        simulators = SimulatorFactory(open_on_gpu, use_threads=self.uses_habitat)
        return self._simulators_by_gpu.setdefault(gpu_index, simulators)

    def _create_tasks(self, job: Sequence[Task]) -> list[RolloutTask[_RenderedGroup]]:
        def get_rollout_key(task: Task) -> Hashable:
            instruction = task.episode.instruction.instruction_text if self.learner else None
            return task.truth, task.episode.reference_path, task.episode.goals, instruction

        def start_rollout(group: Sequence[Task], slot: Slot) -> Rollout[_RenderedGroup]:
            try:
                if learner := self.learner:
                    return (yield from self._run_learner(learner.expert_probability, group, slot))
                return (yield from self._run_expert(rendered_keys, group, slot))
            except InvalidStartError:  # a retry would fail too
                trajectory = LabeledTrajectory(note=DROPPED + "a start inside an obstacle")
                return _RenderedGroup(group, trajectory, [])

        rendered_keys: set[Hashable] = set()
        return [
            RolloutTask(group[0].episode, functools.partial(start_rollout, group))
            for group in group_by_key(job, get_rollout_key)
        ]

    def _run_expert(
        self, rendered_keys: set[Hashable], group: Sequence[Task], slot: Slot
    ) -> Rollout[_RenderedGroup]:
        """The expert has one slot, so the groups that share `rendered_keys` run in order."""
        episode, images = group[0].episode, list[bytes]()
        labeled = self.labeler.label_episode(slot.simulator, episode, group[0].truth)
        if labeled.actions and (key := (labeled.actions, labeled.labels)) not in rendered_keys:
            controller = controllers.create_scripted_controller(labeled.actions)
            config = RolloutConfig(len(labeled.actions), False, self._create_encoder(images))
            yield from run_rollout(slot, episode, controller, config)
            rendered_keys.add(key)
        return _RenderedGroup(group, labeled, images)

    def _run_learner(
        self, expert_probability: float, group: Sequence[Task], slot: Slot
    ) -> Rollout[_RenderedGroup]:
        episode, images = group[0].episode, list[bytes]()
        if not episode.goals:
            return _RenderedGroup(group, NO_GOAL, images)
        labels = controllers.generate_recovery_actions(slot.simulator, episode)
        rng = random.Random(f"{self.labeler.seed} {episode.episode_id}")
        controller = controllers.create_mixture_controller(labels, expert_probability, rng)
        config = RolloutConfig(self.labeler.max_steps, True, self._create_encoder(images))
        trajectory = yield from run_rollout(slot, episode, controller, config)
        executed = trajectory.executed
        if executed.forced_stop:  # kept, since its states are those that DAgger needs labels for
            labeled = LabeledTrajectory(tuple(executed.actions[:-1]), tuple(trajectory.labels))
        else:
            labeled = label_if_arrived(slot.simulator, episode, executed, trajectory.labels)
        return _RenderedGroup(group, labeled, images)

    def _create_encoder(self, images: list[bytes]) -> Callable[[Frame], None]:
        return lambda frame: images.append(encode_image(frame, self.image_format))


def _merge_groups(groups: Sequence[_RenderedGroup]) -> JobResult:
    """Groups with the same actions and labels share one route."""
    notes: Notes = defaultdict(list)
    for group in groups:
        if group.trajectory.note:
            notes[group.trajectory.note] += [task.episode.episode_id for task in group.tasks]
    routes = []
    kept_groups = [group for group in groups if group.trajectory.actions]
    for equal in group_by_key(kept_groups, lambda g: (g.trajectory.actions, g.trajectory.labels)):
        tasks = [task for group in equal for task in group.tasks]
        texts = tuple(task.episode.instruction.instruction_text for task in tasks)
        route = Route(name=tasks[0].label, actions=equal[0].trajectory.labels, instructions=texts)
        routes.append((route, equal[0].images))
    return JobResult(routes, notes)
