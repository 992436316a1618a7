"""Training examples, and deterministic batch sampling."""

import functools
import logging
import zlib
from collections.abc import Sequence

import jax
import numpy as np

from adageo_jax.core.errors import InputError
from adageo_jax.rxr.agent.batched_graphs import GraphIndex
from adageo_jax.rxr.agent.config import Experiment
from adageo_jax.rxr.agent.inputs import TrainingJob
from adageo_jax.rxr.agent.loss import Batch
from adageo_jax.rxr.agent.rollout import InitialState
from adageo_jax.rxr.agent.supervision import AttentionTargets, Example
from adageo_jax.rxr.agent.texts import TextBatcher
from adageo_jax.rxr.annotations import read_followers, read_guides, select_languages
from adageo_jax.rxr.graphs import Graphs
from adageo_jax.rxr.predictions import GraphTrajectory, create_trajectory
from adageo_jax.rxr.scoring import require_goals
from adageo_jax.rxr.traces import format_trace_name

logger = logging.getLogger(__name__)


def read_examples(graphs: Graphs, job: TrainingJob) -> list[Example]:
    training, all_guides = job.experiment.train, read_guides(job.annotations)
    guides = select_languages(training.language_list, all_guides, job.annotations)
    require_goals(guides)
    examples = []
    # An instruction that repeats the id of one in an earlier file is a translation.
    originals = set({guide.instruction_id: guide for guide in reversed(all_guides)}.values())
    if training.paths != "follower":
        for guide in guides:
            graph = graphs[guide.scan]
            trajectory = GraphTrajectory(guide, graph, guide.resolve_nodes(graph))
            trace_name = format_trace_name(guide.instruction_id, "guide")
            examples.append(Example(trajectory, trace_name, guide in originals))
    selection = set(guides)
    for guide, follower in read_followers(job.followers, all_guides):
        if guide in selection:
            subject = f"demonstration {follower.demonstration_id}"
            trajectory = create_trajectory(guide, graphs[guide.scan], follower.path, subject)
            trace_name = format_trace_name(follower.demonstration_id, "follower")
            examples.append(Example(trajectory, trace_name, guide in originals))
    if not examples:
        raise InputError(f"--followers has no path for train.languages={training.languages}")
    return examples


def hash_examples(examples: Sequence[Example]) -> str:
    checksum = 0
    for (guide, _, path), trace, _ in examples:
        fields = trace, guide.language, guide.scan, guide.heading, guide.instruction, path
        checksum = zlib.crc32(repr(fields).encode(), checksum)
    return f"{len(examples)}-{checksum:08x}"


class BatchSampler:
    """A batch depends only on the seed and the step index, so resuming needs no sampler state."""

    def __init__(
        self,
        examples: Sequence[Example],
        graph_index: GraphIndex,
        texts: TextBatcher,
        masks: AttentionTargets | None,
        experiment: Experiment,
    ) -> None:
        self._examples, self._texts, self._masks = examples, texts, masks
        self._training = training = experiment.train
        self._node_offsets, max_steps = graph_index.node_offsets, experiment.agent.max_steps
        self._max_path_length = max(len(example.trajectory.path) for example in examples)
        if truncated_count := sum(len(example.trajectory.path) > max_steps for example in examples):
            logger.info("%d paths are truncated to agent.max_steps=%d", truncated_count, max_steps)

        self._pools = [(np.arange(len(examples)), training.batch_size)]
        if training.r2r_share is not None:
            from_r2r = np.array([example.trajectory.guide.from_r2r for example in examples])
            if from_r2r.all() or not from_r2r.any():
                raise InputError("train.r2r_share needs annotations of both R2R and RxR")
            size = training.batch_size
            count = int(np.clip(round(training.r2r_share * size), 1, size - 1))
            self._pools = [(from_r2r.nonzero()[0], count), ((~from_r2r).nonzero()[0], size - count)]
        self._get_epoch_order = functools.lru_cache(2 * len(self._pools))(self._shuffle_pool)

    def get_indices(self, step: int) -> list[int]:
        """Returns the example indices of batch `step`. Each pool is reshuffled every epoch."""
        selection = []
        for pool, (members, sample_count) in enumerate(self._pools):
            for position in range(step * sample_count, (step + 1) * sample_count):
                epoch, index = divmod(position, len(members))
                selection.append(self._get_epoch_order(pool, epoch)[index])
        return np.random.default_rng([self._training.seed, step]).permutation(selection).tolist()

    def __getitem__(self, step: int) -> Batch:
        indices = self.get_indices(step)
        examples = [self._examples[index] for index in indices]
        paths = np.empty((len(examples), self._max_path_length), np.int32)
        lengths, headings = np.empty(len(examples), np.int32), np.empty(len(examples), np.float32)
        for row, ((guide, graph, path), _, _) in enumerate(examples):
            padding = path[-1:] * (self._max_path_length - len(path))
            paths[row] = np.add(path + padding, self._node_offsets[graph.scan])
            lengths[row], headings[row] = len(path), guide.heading
        text, cloned = self._texts.create_batch(indices), examples[: len(examples) // 2]
        masks = self._masks.create_batch(cloned, np.asarray(text.mask)) if self._masks else ()
        start = InitialState(text, *jax.device_put((paths[:, 0], headings)))
        return Batch(start, *jax.device_put((paths, lengths, *masks)))

    def _shuffle_pool(self, pool: int, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._training.seed, epoch, pool, 1])
        return rng.permutation(self._pools[pool][0])
