"""Greedy prediction with a trained agent."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Int

from adageo_jax.core.errors import InputError
from adageo_jax.core.progress import Progress
from adageo_jax.rxr.agent.batched_graphs import BatchedGraphs, GraphIndex
from adageo_jax.rxr.agent.checkpoint import Weights, read_agent, restore_agent
from adageo_jax.rxr.agent.inputs import FeaturePaths
from adageo_jax.rxr.agent.model import AgentMetadata
from adageo_jax.rxr.agent.rollout import InitialState, run_rollout
from adageo_jax.rxr.agent.texts import TextBatcher
from adageo_jax.rxr.annotations import Guide
from adageo_jax.rxr.encoders import validate_encoders
from adageo_jax.rxr.graphs import Graphs
from adageo_jax.rxr.predictions import GraphTrajectory

logger = logging.getLogger(__name__)

BATCH_SIZE = 64


class PredictionInputs:
    """Preprocessed instructions, which can be evaluated with any weights."""

    def __init__(
        self,
        metadata: AgentMetadata,
        guides: Sequence[Guide],
        graphs: Graphs,
        graph_index: GraphIndex,
        text_features: Path | None,
    ) -> None:
        self._graphs, self._node_offsets = graph_index.batched_graphs, graph_index.node_offsets
        self._metadata, self._starts = metadata, list[GraphTrajectory]()
        for guide in guides:
            graph = graphs[guide.scan]
            self._starts.append(GraphTrajectory(guide, graph, guide.resolve_nodes(graph)[:1]))
        self._texts = TextBatcher(metadata, guides, text_features)

    def predict(self, weights: Weights, show_progress: bool = False) -> list[GraphTrajectory]:
        trajectories, count = list[GraphTrajectory](), len(self._starts)
        weights = jax.device_put(dict(weights), jax.local_devices()[0])
        with Progress(
            "predicting", count, "instruction", startup_message="compiling", enabled=show_progress
        ) as progress:
            for start in range(0, count, BATCH_SIZE):
                indices = np.minimum(range(start, start + BATCH_SIZE), count - 1).tolist()
                trajectories += self._predict_batch(weights, indices)
                progress.update(min(BATCH_SIZE, count - start))
        return trajectories[:count]

    def _predict_batch(self, weights: Weights, indices: list[int]) -> Iterator[GraphTrajectory]:
        starts = [self._starts[index] for index in indices]
        offsets = np.array([self._node_offsets[start.graph.scan] for start in starts])
        nodes = (offsets + [start.path[0] for start in starts]).astype(np.int32)
        headings = np.array([start.guide.heading for start in starts], np.float32)
        batch = InitialState(self._texts.create_batch(indices), *jax.device_put((nodes, headings)))
        node_indices = _run_greedy_rollout(self._metadata, weights, self._graphs, batch)
        local_nodes = (np.asarray(node_indices) - offsets).T.tolist()
        for start, visited_nodes in zip(starts, local_nodes, strict=True):
            path = [node for node, _ in itertools.groupby(start.path + visited_nodes)]
            yield start._replace(path=path)


def predict_paths(
    agent_path: Path,
    graphs: Graphs,
    guides: Sequence[Guide],
    features: FeaturePaths,
    allow_other_features: bool = False,
) -> list[GraphTrajectory]:
    metadata, weights, encoders = read_agent(agent_path)
    features = features.select_for_agent(metadata.config)
    graph_index = GraphIndex([graphs[guide.scan] for guide in guides], features.views)
    width, expected_width = graph_index.batched_graphs.features.shape[-1], metadata.view_width
    if width != expected_width:
        raise InputError(f"{features.views} has feature width {width}, expected {expected_width}")
    inputs = PredictionInputs(metadata, guides, graphs, graph_index, features.text)
    if encoders is None and (features.views or features.text):
        logger.warning(
            "%s has format 1, so only the width of its features is checked; "
            "repeat its `adageo rxr train` command to record their encoders",
            agent_path,
        )
    if encoders and not allow_other_features:
        validate_encoders(encoders, features.views, features.text)
    return inputs.predict(weights, show_progress=True)


@functools.partial(jax.jit, static_argnums=0)
def _run_greedy_rollout(
    metadata: AgentMetadata, weights: Weights, graphs: BatchedGraphs, start: InitialState
) -> Int[Array, "steps batch"]:
    def select_action(step: Array, node: Array, logits: Array, key: Array) -> Array:
        return logits.argmax(axis=1)

    agent, max_steps = restore_agent(metadata, weights), metadata.config.max_steps
    return run_rollout(agent, graphs, start, select_action, max_steps, jax.random.key(0)).node
