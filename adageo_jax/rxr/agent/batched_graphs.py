"""Navigation graphs as arrays, so that a complete episode runs inside one jitted function."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from adageo_jax.rxr import views
from adageo_jax.rxr.features import read_views
from adageo_jax.rxr.graphs import Graph

ANGLE_ENCODING_SIZE = 6  # sine and cosine of the heading, twice the heading, and the elevation


class Observation(NamedTuple):
    """Features of the views and moves at a node, with headings relative to the agent's."""

    views: Float[Array, "batch 36 features"]
    moves: Float[Array, "batch moves features"]
    move_mask: Bool[Array, "batch moves"]


class BatchedGraphs(NamedTuple):
    """The nodes of all graphs, indexed consecutively."""

    neighbours: Int[Array, "nodes moves"]  # padded with -1
    headings: Float[Array, "nodes moves"]
    elevations: Float[Array, "nodes moves"]
    view_indices: Int[Array, "nodes moves"]  # the view nearest to each move's direction
    features: Float[Array, "nodes 36 width"]  # width is 0 if agent.vision is false
    distances: Float[Array, "nodes largest_building"]  # from each node to its building's nodes
    local_indices: Int[Array, " nodes"]  # each node's index within its graph

    def observe(
        self,
        node: Int[Array, " batch"],
        heading: Float[Array, " batch"],
        dropout_mask: Float[Array, "batch 1 width"],
    ) -> Observation:
        view_features = self.features[node].astype(jnp.float32) * dropout_mask
        move_features = jnp.take_along_axis(view_features, self.view_indices[node][..., None], 1)
        view_headings = jnp.asarray(views.HEADINGS) - heading[:, None]
        move_headings = self.headings[node] - heading[:, None]
        return Observation(
            _append_angles(view_features, view_headings, views.ELEVATIONS),
            _append_angles(move_features, move_headings, self.elevations[node]),
            self.neighbours[node] >= 0,
        )

    def get_distance(self, source: Int[Array, "*any"], target: Int[Array, "*any"]) -> Array:
        return self.distances[source, self.local_indices[target]]


class GraphIndex:
    """Builds `BatchedGraphs`. `node_offsets` maps each scan to the index of its first node."""

    def __init__(self, graphs: Sequence[Graph], view_features: Path | None) -> None:
        graphs = list({graph.scan: graph for graph in graphs}.values())
        sizes = [len(graph.names) for graph in graphs]
        offsets = itertools.accumulate(sizes, initial=0)
        self.node_offsets = dict(zip([graph.scan for graph in graphs], offsets, strict=False))

        max_degree = max(1, *(len(moves) for graph in graphs for moves in graph.neighbours))
        neighbours = np.full((sum(sizes), max_degree), -1, np.int32)
        headings, elevations = np.zeros((2, *neighbours.shape), np.float32)
        distances = np.zeros((sum(sizes), max(sizes)), np.float32)
        for graph in graphs:
            offset = self.node_offsets[graph.scan]
            distances[offset : offset + len(graph.names), : len(graph.names)] = graph.distances
            for node, moves in enumerate(graph.neighbours):
                slots = offset + node, slice(len(moves))
                neighbours[slots] = np.add(offset, moves)
                headings[slots] = graph.headings[node, moves]
                elevations[slots] = graph.elevations[node, moves]
        empty_features = np.zeros((sum(sizes), views.VIEW_COUNT, 0), np.float16)
        features = read_views(view_features, graphs) if view_features else empty_features
        view_indices = views.find_nearest_view(headings, elevations)
        local_indices = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
        arrays = neighbours, headings, elevations, view_indices, features, distances, local_indices
        self.batched_graphs = BatchedGraphs(*jax.device_put(arrays))


def _append_angles(
    features: jax.Array, heading: jax.Array, elevation: jax.Array | np.ndarray
) -> jax.Array:
    angles = jnp.stack(jnp.broadcast_arrays(heading, 2 * heading, elevation), axis=-1)
    # The scale gives the angle encoding the same norm as the features, for any feature width.
    scale = max(1, features.shape[-1] / ANGLE_ENCODING_SIZE) ** 0.5
    return jnp.concatenate([features, scale * jnp.sin(angles), scale * jnp.cos(angles)], axis=-1)
