"""The metrics of `adageo eval` on a graph, using shortest path distances."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import write_directory_atomically, write_json
from adageo_jax.core.progress import track_progress
from adageo_jax.eval import runs
from adageo_jax.eval.metrics import Scores, score_path, summarize_scores
from adageo_jax.eval.report.rows import EpisodeSummary, Row
from adageo_jax.eval.report.summary import METRICS, compute_interval
from adageo_jax.rxr.annotations import Guide
from adageo_jax.rxr.files import write_json_lines
from adageo_jax.rxr.predictions import GraphTrajectory


def require_goals(guides: Sequence[Guide]) -> None:
    for guide in guides:
        if not guide.has_goal:
            raise InputError(f"instruction {guide.instruction_id} has no goal, as in a test split")


def score_trajectory(trajectory: GraphTrajectory) -> Scores:
    guide, graph, path = trajectory
    require_goals([guide])
    to_reference = graph.distances[np.ix_(path, guide.resolve_nodes(graph))]
    return score_path(to_reference[:, -1].tolist(), graph.compute_length(path), to_reference)


def rows_of(walks: Sequence[GraphTrajectory]) -> list[Row]:
    """Scores `walks`, and returns the rows that `adageo report` reads."""
    rows = []
    for trajectory in track_progress(walks, "scoring", "instruction"):
        guide, graph, path = trajectory
        row = Row(
            episode_id=guide.instruction_id,
            trajectory_id=guide.path_id,
            scene_id=guide.scan,
            instruction=guide.instruction,
            language=guide.base_language,
            shortest=graph.distances[path[0], guide.resolve_nodes(graph)[-1]],
            steps=len(path) - 1,
            **vars(score_trajectory(trajectory)),
        )
        rows.append(row)
    return rows


def figures(rows: Sequence[Row]) -> dict[str, Any]:
    """Returns mean metrics (percent or metres) with 95% intervals, overall and per language."""
    episodes = [row.to_summary() for row in rows]
    languages = {}
    for language in sorted({str(episode.language) for episode in episodes}):
        group = [episode for episode in episodes if episode.language == language]
        languages[language] = _summarize_episodes(group)
    [overall] = languages.values() if len(languages) == 1 else [_summarize_episodes(episodes)]
    return overall | {"languages": languages}


def write_run(
    output_directory: Path, rows: Sequence[Row], split_size: int, metadata: Mapping[str, Any]
) -> None:
    description = {
        "format_version": runs.FORMAT_VERSION,
        **metadata,
        "simulator": "graph",
        "split_episodes": split_size,
        "chosen_episodes": len(rows),
        "departures": ["It ran on navigation graphs, not in continuous scenes."],
    }
    summary = summarize_scores([Scores.from_row(vars(row)) for row in rows])
    records = (row.model_dump(exclude_unset=True) for row in rows)
    with write_directory_atomically(output_directory) as directory:
        write_json(directory / runs.RUN_FILE, description)
        write_json_lines(directory / runs.ROWS_FILE, records)
        write_json(directory / runs.SUMMARY_FILE, description | summary)


def _summarize_episodes(episodes: Sequence[EpisodeSummary]) -> dict[str, Any]:
    means = summarize_scores([episode.scores for episode in episodes])
    del means["unreachable"]  # a validated trajectory starts in its goal's component
    return means | {"intervals": {name: compute_interval(name, episodes) for name in METRICS}}
