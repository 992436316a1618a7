"""Prediction files: R2R's leaderboard list, RxR's JSON lines, and follower annotations."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic
from pydantic import AliasChoices, Field

from adageo_jax.core.errors import InputError
from adageo_jax.data.episodes import ExternalSchema, Id
from adageo_jax.rxr import files
from adageo_jax.rxr.annotations import Guide
from adageo_jax.rxr.graphs import Graph, Graphs

_PREDICTED_PATH_KEY = re.compile(r"(pred|agent).*(path|traj|trajectory)|traj", re.IGNORECASE)


class GraphTrajectory(NamedTuple):
    guide: Guide
    graph: Graph
    path: list[int]


def _flatten_trajectory(steps: Any) -> Any:
    """Flattens steps that are viewpoints, `[viewpoint, heading, elevation]` or viewpoint lists.

    DUET and its descendants write the last form: every viewpoint that one action traverses.
    """
    if not isinstance(steps, list):
        return steps
    viewpoints = []
    for step in steps:
        if not isinstance(step, list):
            viewpoints.append(step)
        elif all(isinstance(angle, int | float | None) for angle in step[1:]):
            viewpoints += step[:1]
        else:
            viewpoints += step
    return viewpoints


class Prediction(ExternalSchema):
    instruction_id: Id = Field(validation_alias=AliasChoices("instruction_id", "instr_id"))
    # If `trajectory` is present, `path` is the reference path copied from the annotations.
    path: Annotated[list[pydantic.StrictStr], pydantic.BeforeValidator(_flatten_trajectory)] = (
        Field(validation_alias=AliasChoices("trajectory", "path"))
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _reject_other_layouts(cls, values: Any) -> Any:
        if "midstop" in values:
            raise ValueError("`midstop` belongs to R2R-Back, whose success rule is not implemented")
        if "path" in values and "trajectory" not in values:
            for key in filter(_PREDICTED_PATH_KEY.fullmatch, values):
                raise ValueError(
                    f"both `path` and `{key}` may be the agent's path; "
                    "rename the one to score to `trajectory`"
                )
        return values


def create_trajectory(
    guide: Guide, graph: Graph, viewpoints: Sequence[str], subject: str
) -> GraphTrajectory:
    if not viewpoints or viewpoints[0] != guide.path[0]:
        start = f"starts at {viewpoints[0]}" if viewpoints else "is empty"
        raise InputError(f"{subject} {start}, but must start at {guide.path[0]}")
    return GraphTrajectory(guide, graph, graph.resolve_path(viewpoints, subject))


def read_walks(
    path: Path,
    graphs: Graphs,
    guides: Sequence[Guide],
    others: Sequence[Guide] = (),
    partial: bool = False,
) -> list[GraphTrajectory]:
    """Returns one trajectory per entry of `guides`, in order, or raises with every kind of error.

    The file may also contain the instructions of `others`. If `partial`, it may omit some.
    """
    records = files.read_json_records(path)
    predictions = [Prediction.parse(values, location) for location, values in records]
    guide_by_id = {guide.instruction_id: guide for guide in (*guides, *others)}
    # HAMT prefixes RxR's instruction ids with their path ids.
    aliases = {f"{guide.path_id}_{name}": name for name, guide in guide_by_id.items()}
    aliases |= {name: name for name in guide_by_id}
    names = [aliases.get(entry.instruction_id, entry.instruction_id) for entry in predictions]
    counts = Counter(names)
    paths_by_id = {name: entry.path for name, entry in zip(names, predictions, strict=True)}
    trajectories, path_errors = list[GraphTrajectory](), list[str]()
    requested_ids = {guide.instruction_id for guide in guides}
    for name, guide in guide_by_id.items():
        if name not in paths_by_id:
            continue
        graph = graphs[guide.scan]
        try:
            trajectory = create_trajectory(guide, graph, paths_by_id[name], f"instruction {name}")
            if name in requested_ids:
                trajectories.append(trajectory)
        except InputError as error:
            path_errors.append(f"[{error}]")
    omitted = [name for name in guide_by_id if name in requested_ids and name not in paths_by_id]
    errors = {
        "invalid paths": path_errors,
        "repeated instructions": [name for name, count in counts.items() if count > 1],
        "omitted instructions": [] if partial and trajectories else omitted,
        "unknown instructions": [name for name in counts if name not in guide_by_id],
    }
    details = []
    for kind, items in errors.items():
        if items:
            details.append(f"{kind} ({len(items):,}): {files.format_name_preview(items)}")
    if details:
        raise InputError(f"{path} was not scored; {'; '.join(details)}")
    return trajectories


def write_predictions(path: Path, trajectories: Sequence[GraphTrajectory]) -> None:
    """Writes R2R's leaderboard format if every instruction is from R2R, and otherwise RxR's."""
    if all(trajectory.guide.from_r2r for trajectory in trajectories):
        files.write_text(path, [json.dumps(list(map(_to_r2r_record, trajectories))), "\n"])
    else:
        files.write_json_lines(path, map(_to_rxr_record, trajectories))


def _to_r2r_record(trajectory: GraphTrajectory) -> dict[str, Any]:
    guide, graph, path = trajectory
    headings = [guide.heading, *graph.headings[path[:-1], path[1:]].tolist()]
    steps = [[graph.names[node], angle, 0.0] for node, angle in zip(path, headings, strict=True)]
    return {"instr_id": guide.instruction_id, "trajectory": steps}


def _to_rxr_record(trajectory: GraphTrajectory) -> dict[str, Any]:
    guide, graph, path = trajectory
    name = guide.instruction_id
    instruction_id = int(name) if name.isdecimal() and name == str(int(name)) else name
    return {"instruction_id": instruction_id, "path": [graph.names[node] for node in path]}
