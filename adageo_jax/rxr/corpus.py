"""Statistics of instructions and routes."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from adageo_jax.core.progress import track_progress
from adageo_jax.rxr.annotations import Guide, Route, iterate_guides
from adageo_jax.rxr.graphs import Graphs

_LENGTH_TOLERANCE = 1e-6  # metres


class RouteStatistics(NamedTuple):
    lengths: list[float]
    edge_counts: list[int]
    shortest_lengths: list[float]  # from each start to its goal
    visit_counts: dict[str, Int[np.ndarray, " nodes"]]  # visits per node, by scan

    def summarize(self) -> dict[str, Any]:
        """Returns metrics, with fractions in percent. `visited` and `gini` are means over scans."""
        lengths, shortest = np.array(self.lengths), np.array(self.shortest_lengths)
        excess_fractions = lengths[shortest > 0] / shortest[shortest > 0] - 1
        visit_counts = self.visit_counts.values()
        return {
            "routes": len(self.lengths),
            "buildings": len(self.visit_counts),
            "mean_length": _compute_mean(self.lengths),
            "longest": max(self.lengths, default=None),
            "mean_edges": _compute_mean(self.edge_counts),
            "not_shortest": _compute_mean(100 * (lengths > shortest + _LENGTH_TOLERANCE)),
            "mean_excess": _compute_mean(100 * excess_fractions),
            "visited": _compute_mean([100 * np.mean(counts > 0) for counts in visit_counts]),
            "gini": _compute_mean([compute_gini(counts) for counts in visit_counts]),
        }


@dataclasses.dataclass
class Corpus:
    routes: dict[tuple[str, tuple[str, ...]], Route] = dataclasses.field(default_factory=dict)
    word_counts: list[int] = dataclasses.field(default_factory=list)  # split at whitespace
    durations: list[float] = dataclasses.field(default_factory=list)
    edit_distances: list[float] = dataclasses.field(default_factory=list)
    untimed_word_count: int = 0

    def add(self, guide: Guide) -> None:
        route = Route(scan=guide.scan, path=guide.path, heading=guide.heading)
        self.routes.setdefault((guide.scan, guide.path), route)
        self.word_counts.append(len(guide.instruction.split()))
        ends = [word.end_time for word in guide.timed_instruction if word.end_time is not None]
        self.durations += [max(ends)] if ends else []
        self.untimed_word_count += sum(word.start_time is None for word in guide.timed_instruction)
        self.edit_distances += [] if guide.edit_distance is None else [guide.edit_distance]

    def summarize(self) -> dict[str, Any]:
        return {
            "instructions": len(self.word_counts),
            "words": sum(self.word_counts),
            "mean_words": _compute_mean(self.word_counts),
            "mean_seconds": _compute_mean(self.durations),
            "untimed_words": self.untimed_word_count,
            "mean_edit_distance": _compute_mean(self.edit_distances),
        }


def read_corpora(paths: Sequence[Path]) -> dict[str, Corpus]:
    """Returns one corpus per language and, if there are several, their union under "all"."""
    corpora, combined_corpus = defaultdict[str, Corpus](Corpus), Corpus()
    for path in paths:
        for guide in track_progress(iterate_guides(path), path.name, "instruction"):
            corpora[guide.base_language].add(guide)
            combined_corpus.add(guide)
    return dict(sorted(corpora.items())) | ({"all": combined_corpus} if len(corpora) > 1 else {})


def compute_route_statistics(graphs: Graphs, routes: Iterable[Route]) -> RouteStatistics:
    """Measures `routes`, skipping those without edges, such as a test split's."""
    result = RouteStatistics([], [], [], {})
    for route in routes:
        graph = graphs[route.scan]
        path = graph.resolve_path(route.path, f"a route from {route.path[0]}")
        if len(path) > 1:
            result.lengths.append(graph.compute_length(path))
            result.edge_counts.append(len(path) - 1)
            result.shortest_lengths.append(float(graph.distances[path[0], path[-1]]))
            counts = result.visit_counts.setdefault(graph.scan, np.zeros(len(graph.names), int))
            np.add.at(counts, path, 1)
    return result


def compute_gini(counts: Int[np.ndarray, " nodes"]) -> float:
    """The Gini coefficient: 0 if all `counts` are equal, and near 1 if one node has every visit."""
    return float(np.abs(counts - counts[:, None]).mean() / (2 * counts.mean()))


def _compute_mean(values: Sequence[float] | np.ndarray) -> float | None:
    return statistics.fmean(values) if len(values) else None
