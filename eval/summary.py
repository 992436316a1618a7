"""The metrics of a run, from its rows and its jobs' usage records."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from adageo_jax.collect.plan import DROPPED, FOLLOWED
from adageo_jax.core.actions import Action
from adageo_jax.eval.metrics import Scores, summarize_scores
from adageo_jax.eval.runs import Row


def summarize_rows(rows: Iterable[Row]) -> dict[str, Any]:
    scores, cache_sizes = [], []
    pair_counts: Counter[tuple[int, int]] = Counter()  # by executed and predicted action
    notes: Counter[str] = Counter()
    for row in rows:
        scores.append(Scores.from_row(row))
        cache_sizes += [] if row["cache_mib"] is None else [row["cache_mib"]]
        pair_counts.update(zip(row["actions"], row.get("predicted", ()), strict=False))
        notes.update(filter(None, [row.get("teacher_note")]))
    metrics: dict[str, Any] = summarize_scores(scores)
    metrics["cache_mib"] = statistics.fmean(cache_sizes) if cache_sizes else None
    if not (pair_counts or notes):
        return metrics
    confusion = [[pair_counts[label, predicted] for predicted in Action] for label in Action]
    accuracy = {a.name: _compute_percent(confusion[a][a], sum(confusion[a])) for a in Action}
    accuracy["all"] = _compute_percent(sum(pair_counts[a, a] for a in Action), pair_counts.total())
    for key, prefix in ("followed", FOLLOWED), ("dropped", DROPPED):
        metrics[key] = {n.removeprefix(prefix): notes[n] for n in notes if n.startswith(prefix)}
    return metrics | {"accuracy": accuracy, "confusion": confusion}


def summarize_jobs(jobs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    usages = [usage for job in jobs for usage in job["seats"] if usage["steps"]]
    seconds = sum(usage["seconds"] for usage in usages)
    # Release 0.5.0 did not store `untimed_steps`: it had no batching, so the count was 1.
    step_count = sum(usage["steps"] - usage.get("untimed_steps", 1) for usage in usages)
    action_masses = [mass for usage in usages for mass in usage["action_shares"]]
    return {
        "devices": sorted({usage["device"] for usage in usages if usage["device"]}),
        "in_flight": max((job["in_flight"] for job in jobs), default=None),
        "peak_device_mib": max((u["peak_mib"] for u in usages if u["peak_mib"]), default=None),
        "steps_per_second": step_count / seconds if seconds else None,
        "policy_waiting": _compute_percent(sum(usage["waited"] for usage in usages), seconds),
        "action_share": min(action_masses, default=None),
    }


def _compute_percent(value: float, total: float) -> float | None:
    return 100 * value / total if total else None
