"""Reads each run once, streams its episodes to the page, and adds the metrics."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from adageo_jax.core.errors import InputError
from adageo_jax.core.progress import track_progress
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.eval.metrics import SUCCESS_DISTANCE
from adageo_jax.eval.recording import FRAME_RATE
from adageo_jax.eval.report.comparison import compare_runs
from adageo_jax.eval.report.discovery import RunLocation, assign_run_names
from adageo_jax.eval.report.episode_data import build_columns, encode_steps, trim_scene_paths
from adageo_jax.eval.report.intervals import MIN_ROUTES, RESAMPLE_COUNT
from adageo_jax.eval.report.media import RecordingLoader
from adageo_jax.eval.report.page import PAGE_FILE, open_page, write_page_data
from adageo_jax.eval.report.paper import TABLES
from adageo_jax.eval.report.redaction import is_external_path, remove_private_text, trim_path
from adageo_jax.eval.report.rows import EpisodeSummary, Source
from adageo_jax.eval.report.sources import open_source
from adageo_jax.eval.report.summary import compute_breakdowns, summarize_run
from adageo_jax.settings import Motion

_BLOCK_SIZE = 100  # episodes whose steps are compressed together
_SETUP_KEYS = (
    *("agent", "checkpoint", "checkpoint_fingerprint", "simulator", "data", "split"),
    *("teacher_forced", "protocol", "settings", "versions"),
)


def write_report(
    locations: Sequence[RunLocation], output_directory: Path, recordings_mib: float
) -> dict[str, Any]:
    sources, names = list(map(open_source, locations)), assign_run_names(locations)
    runs: list[dict[str, Any]] = []
    comparisons: list[dict[str, Any]] = []
    first_episodes: list[EpisodeSummary] = []
    remaining_bytes = recordings_mib * 2**20
    with open_page(output_directory) as page:
        for run_index, (source, name) in enumerate(zip(sources, names, strict=True)):
            capacity_bytes = remaining_bytes / (len(sources) - run_index)
            loader = RecordingLoader(source.path, capacity_bytes)
            episodes, recorded_indices = _add_steps(page, run_index, source, loader)
            remaining_bytes -= capacity_bytes - loader.remaining_bytes  # later runs reuse the rest
            runs.append({"name": name, **summarize_run(source, episodes)})
            runs[-1]["recordings"] = dict(loader.counts)
            runs[-1]["notes"] += _format_omission_notes(loader, recordings_mib)
            public_episodes = trim_scene_paths(episodes)
            run_data = {
                "setup": _build_public_setup(source),
                "breakdowns": compute_breakdowns(public_episodes),
                "columns": build_columns(public_episodes),
                "recorded": recorded_indices,
            }
            if run_index == 0:
                first_episodes = episodes
            else:
                motions = sources[0].motion, source.motion
                comparison, run_data["paired"] = compare_runs(first_episodes, episodes, *motions)
                comparisons.append({"run": run_index, **comparison})
            write_page_data(page, f"run-{run_index}", run_data)
        benchmarks = {run["benchmark"] for run in runs}
        report_data = {
            "runs": list(map(_build_public_run, runs)),
            "comparisons": comparisons,
            "tables": {key: table for key, table in TABLES.items() if key in benchmarks},
            "block_size": _BLOCK_SIZE,
            "frame_rate": FRAME_RATE,
            "success_distance": SUCCESS_DISTANCE,
            "resample_count": RESAMPLE_COUNT,
            "min_routes": MIN_ROUTES,
        }
        write_page_data(page, "report", report_data)
    return {"runs": runs, "comparisons": comparisons, "page": str(output_directory / PAGE_FILE)}


def _add_steps(
    page: TextIO, run_index: int, source: Source, loader: RecordingLoader
) -> tuple[list[EpisodeSummary], list[int]]:
    """Returns the run's episodes, and the indices of those whose recording is in the page."""
    episodes: list[EpisodeSummary] = []
    recorded_indices = []
    turn_degrees = (source.motion or Motion()).turn
    rows = track_progress(source.rows, f"run {run_index + 1}", "episode", source.expected_count)
    while block := list(itertools.islice(rows, _BLOCK_SIZE)):
        steps = [encode_steps(row, turn_degrees) for row in block]
        block_index = len(episodes) // _BLOCK_SIZE
        write_page_data(page, f"steps-{run_index}-{block_index}", steps, compress=True)
        for row in block:
            stem = None if source.is_external else row.recording
            if stem and (media := loader.load_recording(stem)):
                write_page_data(page, f"media-{run_index}-{len(episodes)}", media)
                recorded_indices.append(len(episodes))
            episodes.append(row.to_summary())
    if not episodes:
        raise InputError(f"{source.path} has no finished episode")
    return episodes, recorded_indices


def _build_public_setup(source: Source) -> dict[str, Any]:
    setup = {}
    for key, value in flatten_mapping(source.description):
        if value is None or key.partition(".")[0] not in _SETUP_KEYS:
            continue
        is_path = key in ("checkpoint", "data") or is_external_path(str(value))
        setup[key] = trim_path(str(value)) if is_path else value
    if fingerprint := setup.get("checkpoint_fingerprint"):
        setup["checkpoint_fingerprint"] = str(fingerprint)  # JavaScript would round 64 bits
    return setup


def _build_public_run(run: dict[str, Any]) -> dict[str, Any]:
    public_run = {key: value for key, value in run.items() if key != "path"}
    for key in ("notes", "departures"):
        public_run[key] = list(map(remove_private_text, run[key]))
    return public_run


def _format_omission_notes(loader: RecordingLoader, limit_mib: float) -> list[str]:
    reasons = {
        "over_limit": f"to keep the page's recordings within {limit_mib:g} MiB (--recordings-mib)",
        "unreadable": "because they are missing, damaged or outside the run's directory",
    }
    counts = [(reason, loader.counts[key]) for key, reason in reasons.items()]
    return [f"Recordings omitted {reason}: {count}." for reason, count in counts if count]
