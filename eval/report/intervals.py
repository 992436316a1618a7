"""95% confidence intervals of means, clustered by route, whose instructions are correlated."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Float

RESAMPLE_COUNT = 2000
MIN_ROUTES = 5  # resampling fewer routes gives intervals that are far too narrow
_Z_SCORE = 1.959964

Interval = tuple[float, float]


def compute_wilson_interval(
    outcomes: Sequence[float], routes: Sequence[Hashable], scale: float = 1
) -> Interval:
    """The Wilson interval of a rate, with the sample size divided by the routes' design effect."""
    sums, sizes = _group_by_route(outcomes, routes)
    rate, variance = float(np.mean(outcomes)), float(np.var(outcomes))
    sample_size = float(len(sizes))  # at a rate of 0 or 1, each route counts once
    if variance > 0:
        design_effect = np.sum((sums - rate * sizes) ** 2) / (len(outcomes) * variance)
        sample_size = len(outcomes) / max(1.0, float(design_effect))
    centre = rate + _Z_SCORE**2 / (2 * sample_size)
    radicand = rate * (1 - rate) / sample_size + (_Z_SCORE / (2 * sample_size)) ** 2
    margin = _Z_SCORE * math.sqrt(radicand)
    low, high = ((centre + sign * margin) / (1 + _Z_SCORE**2 / sample_size) for sign in (-1, 1))
    return scale * (low if rate > 0 else 0.0), scale * (high if rate < 1 else 1.0)


def compute_bootstrap_interval(
    values: Sequence[float], routes: Sequence[Hashable], bounds: Interval | None, scale: float = 1
) -> Interval | None:
    """Returns percentiles of the mean over resampled routes. `bounds` is the range of a value."""
    sums, sizes = _group_by_route(values, routes)
    if len(sizes) < MIN_ROUTES:
        return None
    rng = np.random.default_rng(0)
    batch_shape = 20, len(sizes)  # limits peak memory
    batches = (rng.integers(len(sizes), size=batch_shape) for _ in range(RESAMPLE_COUNT // 20))
    means = np.concatenate([sums[indices].sum(1) / sizes[indices].sum(1) for indices in batches])
    low, high = np.percentile(means, [2.5, 97.5])
    if bounds:
        # Resampling cannot produce unobserved outcomes. Wilson's interval bounds their fraction.
        mean, unseen_fraction = np.mean(values), _Z_SCORE**2 / (len(sizes) + _Z_SCORE**2)
        low = min(low, mean + unseen_fraction * (bounds[0] - mean))
        high = max(high, mean + unseen_fraction * (bounds[1] - mean))
    return scale * float(low), scale * float(high)


def _group_by_route(
    values: Sequence[float], routes: Sequence[Hashable]
) -> tuple[Float[np.ndarray, " routes"], Float[np.ndarray, " routes"]]:
    index_by_route: dict[Hashable, int] = {}
    route_indices = [index_by_route.setdefault(route, len(index_by_route)) for route in routes]
    return np.bincount(route_indices, values), np.bincount(route_indices).astype(float)
