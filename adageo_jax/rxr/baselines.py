"""The baselines of the RxR paper's Table 4, which use neither instructions nor images."""

import math
import random
from collections.abc import Sequence

from adageo_jax.core.errors import InputError
from adageo_jax.core.progress import track_progress
from adageo_jax.rxr import BASELINES
from adageo_jax.rxr.annotations import Guide
from adageo_jax.rxr.graphs import Graph, Graphs
from adageo_jax.rxr.predictions import GraphTrajectory
from adageo_jax.rxr.scoring import require_goals

R2R_STEP_COUNT, RXR_STEP_COUNT = 5, 8  # mean edges per training path in each dataset
MAX_HEADING_ERROR = math.radians(45)  # the maximum for a move to count as straight


def run_baseline(
    name: str, graphs: Graphs, guides: Sequence[Guide], steps: int | None = None, seed: int = 0
) -> list[GraphTrajectory]:
    if name not in BASELINES:
        raise InputError(f"unknown baseline {name!r}; expected one of {', '.join(BASELINES)}")
    if name == "oracle-first-step":
        require_goals(guides)
    tracked_guides = track_progress(guides, name, "instruction")
    return [_run_episode(name, graphs[guide.scan], guide, steps, seed) for guide in tracked_guides]


def _run_episode(
    name: str, graph: Graph, guide: Guide, steps: int | None, seed: int
) -> GraphTrajectory:
    # Seeded per instruction, so that filtering the split changes no other trajectory.
    rng = random.Random(f"{seed} {guide.instruction_id}")
    path, heading = guide.resolve_nodes(graph)[:2], rng.uniform(0, math.tau)
    if name == "oracle-first-step":
        if len(path) == 1:  # the reference's first step is to stop
            return GraphTrajectory(guide, graph, path)
        heading = graph.headings[path[0], path[-1]]
    else:
        del path[1:]
    steps = steps or (R2R_STEP_COUNT if guide.from_r2r else RXR_STEP_COUNT)
    while len(path) <= steps and (neighbours := graph.neighbours[path[-1]]):
        headings = graph.headings[path[-1]]
        errors = {n: abs(math.remainder(headings[n] - heading, math.tau)) for n in neighbours}
        node = min(errors, key=errors.__getitem__)
        if name == "random-walk" or errors[node] > MAX_HEADING_ERROR:
            node = rng.choice(neighbours)
            heading = headings[node]
        path.append(node)
    return GraphTrajectory(guide, graph, path)
