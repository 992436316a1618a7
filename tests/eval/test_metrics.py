import functools
import math

import fastdtw
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.spatial.distance import cdist

from adageo_jax.data.episodes import read_episodes, read_ground_truth
from adageo_jax.eval.dtw import compute_dtw, compute_fastdtw_distances
from adageo_jax.eval.metrics import compute_ndtw, score_path, summarize_scores

INF = math.inf


@pytest.mark.parametrize(
    ("goal_distances", "length", "success", "oracle", "spl", "error"),
    [
        ([8, 5, 1], 10, 1, 1, 0.8, 1),
        ([8, 2.9], 5.1, 1, 1, 1, 2.9),  # SPL is at most 1
        ([8, 3.0], 5, 0, 0, 0, 3),  # the success threshold is exclusive
        ([8, 2, 6], 10, 0, 1, 0, 6),
        ([2, 6], 4, 0, 1, 0, 6),  # oracle success includes the start point
        ([0], 0, 1, 1, 1, 0),
        ([INF, INF], 4, 0, 0, 0, None),
        ([INF, 1], 4, 0, 0, 0, None),
    ],
)
def test_path_scores(goal_distances, length, success, oracle, spl, error):
    scores = score_path(goal_distances, length)
    assert (scores.success, scores.os, scores.spl, scores.ne) == (success, oracle, spl, error)
    assert scores.ndtw is None and scores.sdtw is None


@given(arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=5), elements=st.floats(0, 20)))
def test_dtw_is_the_minimum_over_all_alignments(distances):
    @functools.cache
    def list_costs(row, column):
        if min(row, column) < 0:
            return [0] if row == column else []
        prefix_costs = (
            list_costs(row - 1, column)
            + list_costs(row, column - 1)
            + list_costs(row - 1, column - 1)
        )
        return [total + distances[row, column] for total in prefix_costs]

    assert compute_dtw(distances) == pytest.approx(
        min(list_costs(len(distances) - 1, len(distances.T) - 1))
    )


def test_ndtw_is_normalised_by_the_ground_truths_length_and_sdtw_needs_success():
    distances = np.abs(np.subtract.outer([0, 1, 2, 6], [0, 2]))  # the best alignment costs 5
    success, failure = score_path([2, 1], 6, distances), score_path([2, 4], 6, distances)
    assert success.ndtw == success.sdtw == failure.ndtw == pytest.approx(math.exp(-5 / 6))
    assert failure.sdtw == 0


def test_unreachable_goals_fail_and_are_excluded_from_the_mean_error():
    means = summarize_scores(
        [score_path([8, 1], 10), score_path([8, 5], 4), score_path([INF], 0), score_path([INF], 2)]
    )
    assert means == {
        **{"episodes": 4, "unreachable": 2, "sr": 25, "spl": 20, "os": 25},
        **{"ne": 3, "path_length": 4, "ndtw": None, "sdtw": None},
    }


@pytest.fixture(scope="module")
def true_paths(shared):
    data = shared / "data/r2r_ce"
    truths = read_ground_truth(data, "val_unseen", read_episodes(data, "val_unseen"))
    return [np.array(truth.locations) for truth in truths.values()]


@pytest.mark.parametrize("distances", [cdist, compute_fastdtw_distances])
def test_replaying_the_real_ground_truth_gives_ndtw_100(true_paths, distances):
    assert [compute_ndtw(distances(path, path)) for path in true_paths] == [1] * 1839


def test_perturbed_paths_agree_with_the_fastdtw_package(true_paths):
    rng, inexact_count = np.random.default_rng(0), 0
    for reference in true_paths[::12]:
        start = reference[: rng.integers(1, len(reference))]
        detour = start[-1] + rng.normal(0, 0.5, (rng.integers(0, 30), 3)).cumsum(axis=0)
        path = np.concatenate([start, detour, reference[rng.integers(len(reference)) :]])
        path += rng.normal(0, 0.3, path.shape)
        exact, fast = (
            compute_dtw(measure(path, reference)) for measure in (cdist, compute_fastdtw_distances)
        )
        assert exact == pytest.approx(fastdtw.dtw(path, reference, math.dist)[0], rel=1e-12)
        assert fast == pytest.approx(fastdtw.fastdtw(path, reference, 1, math.dist)[0], rel=1e-12)
        inexact_count += fast > exact + 1e-6
    assert inexact_count >= 3
