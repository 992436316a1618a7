"""Computes one run's means, confidence intervals, breakdowns and status."""

import bisect
import collections
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from adageo_jax.core.actions import LOW_ACTION_PROBABILITY
from adageo_jax.eval.report import intervals
from adageo_jax.eval.report.rows import EpisodeSummary, Source
from adageo_jax.eval.summary import summarize_rows

_BIN_EDGES = (5, 7.5, 10, 15, 20)  # metres
_BIN_NAMES = [f"{low} to {high} m" for low, high in itertools.pairwise((0, *_BIN_EDGES))]
_BIN_NAMES.append(f"{_BIN_EDGES[-1]} m or more")
# Each metric's display scale. All metrics but NE are rates, shown as percentages.
METRICS = {"sr": 100, "spl": 100, "os": 100, "ne": 1, "ndtw": 100, "sdtw": 100}


def get_route_key(episode: EpisodeSummary) -> Hashable:
    return episode.id if episode.route is None else (episode.scene, episode.route)


def summarize_run(source: Source, episodes: Sequence[EpisodeSummary]) -> dict[str, Any]:
    description, episode_count = source.description, len(episodes)
    is_complete = source.is_finished and episode_count == source.expected_count
    benchmark = description.get("benchmark") if is_complete else None
    has_routes = episodes[0].route is not None
    return {
        "path": str(source.path),
        **_compute_means(episodes, list(METRICS)),
        "routes": len(set(map(get_route_key, episodes))) if has_routes else None,
        "complete": is_complete,
        "expected_episodes": source.expected_count,
        "split_episodes": description.get("split_episodes"),
        "status": source.status or _format_status(source, is_complete, episode_count),
        "scored": any(episode.scores.success is not None for episode in episodes),
        "dtw": None if source.is_external else description.get("protocol", {}).get("dtw", "exact"),
        "benchmark": benchmark,
        "departures": [] if benchmark else _list_departures(source, bool(is_complete)),
        "peak_device_mib": description.get("peak_device_mib"),
        "notes": source.notes + _format_action_probability_notes(description.get("action_share")),
    }


def compute_breakdowns(episodes: Sequence[EpisodeSummary]) -> dict[str, list[dict[str, Any]]]:
    return {
        "scene": _summarize_groups(episodes, lambda episode: episode.scene, str),
        "language": _summarize_groups(episodes, lambda episode: episode.language, str),
        "length": _summarize_groups(episodes, _get_length_bin, lambda index: _BIN_NAMES[index]),
    }


def _summarize_groups(
    episodes: Sequence[EpisodeSummary],
    get_key: Callable[[EpisodeSummary], Any],
    format_key: Callable[[Any], str],
) -> list[dict[str, Any]]:
    groups = collections.defaultdict(list)
    for episode in episodes:
        groups[get_key(episode)].append(episode)
    unknown_group = groups.pop(None, None)
    named_groups = [(format_key(key), groups[key]) for key in sorted(groups)]
    if named_groups and unknown_group:
        named_groups.append(("unknown", unknown_group))
    return [{"name": name, **_compute_means(group, ["sr"])} for name, group in named_groups]


def _compute_means(episodes: Sequence[EpisodeSummary], metric_names: list[str]) -> dict[str, Any]:
    return {
        **summarize_rows(map(EpisodeSummary.to_row, episodes)),
        "unreachable": sum(e.scores.unreachable and not e.failed for e in episodes),
        "intervals": {name: compute_interval(name, episodes) for name in metric_names},
    }


def compute_interval(name: str, episodes: Sequence[EpisodeSummary]) -> intervals.Interval | None:
    # Sorted, so that the order in which episodes finished does not change the resamples.
    samples = [(episode.get_metric(name), get_route_key(episode)) for episode in sorted(episodes)]
    values = [value for value, _ in samples if value is not None]
    routes, scale = [route for value, route in samples if value is not None], METRICS[name]
    if not values:
        return None
    if name in ("sr", "os"):
        return intervals.compute_wilson_interval(values, routes, scale)
    bounds = None if name == "ne" else (0, 1)
    return intervals.compute_bootstrap_interval(values, routes, bounds, scale)


def _get_length_bin(episode: EpisodeSummary) -> int | None:
    return None if episode.shortest is None else bisect.bisect(_BIN_EDGES, episode.shortest)


def _format_status(source: Source, is_complete: bool | None, episode_count: int) -> str:
    if is_complete is None:
        return "may be partial (no summary line)"
    if not is_complete:
        return f"partial ({episode_count} of {source.expected_count or 'an unknown number'})"
    if (split_size := source.description.get("split_episodes")) is None:
        return "finished (split unknown)"
    if episode_count < split_size:
        return f"subset ({episode_count} of the split's {split_size})"
    return "complete"


def _list_departures(source: Source, is_complete: bool) -> list[str]:
    if source.is_external:
        return ["Another project wrote this log, which does not say what protocol it followed."]
    default = ["An earlier version wrote this run, and did not record its protocol."]
    departures = source.description.get("departures", default)
    return [*departures] if is_complete else ["The run is not complete.", *departures]


def _format_action_probability_notes(probability: float | None) -> list[str]:
    if probability is None or probability >= LOW_ACTION_PROBABILITY:
        return []
    return [
        f"The action tokens got only {probability:.1%} of the vocabulary's probability. "
        "Check the weights, the tokenizer or the prompt."
    ]
