"""Dynamic time warping: the cost of aligning two sequences while keeping both in order."""

import math

import numpy as np
from jaxtyping import Float


def compute_dtw(distances: Float[np.ndarray, "path reference"]) -> float:
    """Returns the exact DTW cost, which is finite if an alignment avoids all infinite distances."""
    return _compute_prefix_costs(distances)[-1][-1]


def compute_fastdtw_distances(
    path: Float[np.ndarray, "path 3"], reference: Float[np.ndarray, "reference 3"]
) -> Float[np.ndarray, "path reference"]:
    """Euclidean distances, infinite outside the window of FastDTW (Salvador and Chan), radius 1.

    The window surrounds the best alignment of both sequences at half their resolution.
    """
    from scipy.spatial.distance import cdist  # too slow to import before arguments are validated

    distances = cdist(path, reference)
    if min(distances.shape) < 3:
        return distances
    coarse_paths = ((points[:-1:2] + points[1::2]) / 2 for points in (path, reference))
    window = np.zeros(distances.shape, bool)
    for cell in find_alignment(compute_fastdtw_distances(*coarse_paths)):
        window[tuple(slice(max(0, 2 * index - 2), 2 * index + 4) for index in cell)] = True
    return np.where(window, distances, np.inf)


def _compute_prefix_costs(distances: Float[np.ndarray, "path reference"]) -> list[list[float]]:
    """The alignment cost of every pair of prefixes, including the empty ones."""
    table = [[0.0] + [math.inf] * distances.shape[1]]
    for row in distances.tolist():
        previous_costs, costs = table[-1], [math.inf]
        for column, distance in enumerate(row):
            min_cost = min(previous_costs[column], previous_costs[column + 1], costs[column])
            costs.append(distance + min_cost)
        table.append(costs)
    return table


def find_alignment(distances: Float[np.ndarray, "path reference"]) -> list[tuple[int, int]]:
    """The cells of a minimum-cost alignment, from the last to the first."""
    costs, (row, column), cells = _compute_prefix_costs(distances), distances.shape, []
    while row:
        cells.append((row - 1, column - 1))
        # Ties are broken as in the `fastdtw` package.
        neighbours = (row - 1, column), (row, column - 1), (row - 1, column - 1)
        totals = [costs[i][j] + distances[cells[-1]] for i, j in neighbours]
        row, column = neighbours[totals.index(min(totals))]
    return cells
