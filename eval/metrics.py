"""The navigation metrics, as pure functions of distances.

The caller measures the distances, on a navigation mesh or on a graph.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from adageo_jax.eval.dtw import compute_dtw

SUCCESS_DISTANCE = 3.0  # metres


@dataclasses.dataclass(frozen=True)
class Scores:
    """One episode's metrics. Rates are from 0 to 1, and distances are in metres."""

    success: float | None  # success, os and spl are None only for an unscored episode
    os: float | None
    spl: float | None
    ne: float | None  # None if the goal cannot be reached
    path_length: float
    ndtw: float | None  # None without ground truth
    sdtw: float | None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        return cls(*(row[field.name] for field in dataclasses.fields(cls)))

    @property
    def unreachable(self) -> bool:
        return self.ne is None and self.success is not None


def score_path(
    goal_distances: Sequence[float],
    path_length: float,
    reference_distances: Float[np.ndarray, "path reference"] | None = None,
    stopped: bool = True,
) -> Scores:
    """Scores one path. With `stopped=False` (the step limit was reached), the episode fails.

    `goal_distances` has one value for each point of the path, including the start.
    `reference_distances` are from each of those points to each point of the ground truth.
    """
    start_distance, error = goal_distances[0], goal_distances[-1]
    is_reachable = math.isfinite(start_distance) and math.isfinite(error)
    success = float(stopped and is_reachable and error < SUCCESS_DISTANCE)
    efficiency = start_distance / path_length if path_length > start_distance else 1.0
    ndtw = None if reference_distances is None else compute_ndtw(reference_distances)
    return Scores(
        success=success,
        os=float(is_reachable and min(goal_distances) < SUCCESS_DISTANCE),
        spl=success * efficiency,
        ne=error if is_reachable else None,
        path_length=path_length,
        ndtw=ndtw,
        sdtw=None if ndtw is None else success * ndtw,
    )


def compute_ndtw(distances: Float[np.ndarray, "path reference"]) -> float:
    return math.exp(-compute_dtw(distances) / (SUCCESS_DISTANCE * distances.shape[1]))


def summarize_scores(episodes: Sequence[Scores]) -> dict[str, float | None]:
    """Averages each metric over the episodes that have it. Rates are scaled to 0-100."""

    def compute_mean(name: str, scale: float = 1) -> float | None:
        values = [value for scores in episodes if (value := getattr(scores, name)) is not None]
        return scale * statistics.fmean(values) if values else None

    return {
        "episodes": len(episodes),
        "unreachable": sum(scores.unreachable for scores in episodes),
        "sr": compute_mean("success", 100),
        **{rate: compute_mean(rate, 100) for rate in ("spl", "os", "ndtw", "sdtw")},
        **{distance: compute_mean(distance) for distance in ("ne", "path_length")},
    }
