"""`adageo report`: write a web page about one or more runs."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments
from adageo_jax.core.errors import InputError
from adageo_jax.eval.report.discovery import find_runs
from adageo_jax.eval.report.page import validate_output_directory

_COLUMNS = {"sr": "SR", "spl": "SPL", "os": "OS", "ne": "NE (m)", "ndtw": "nDTW", "sdtw": "SDTW"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    help_text = "a directory from `adageo eval` or `serve --record`, or another project's log "
    help_text += "(its directory or its files); each later run is compared with the first"
    add("runs", nargs="+", type=Path, metavar="RUN", help=help_text)
    add_shared_arguments(parser, "out", help="the directory for index.html")
    help_text = "the size limit of the recordings in the page (default: %(default)s)"
    add("--recordings-mib", type=float, default=64, metavar="N", help=help_text)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    if not 0 <= args.recordings_mib < math.inf:
        raise InputError(f"--recordings-mib must be 0 or more, not {args.recordings_mib:g}")
    locations = find_runs(args.runs)
    validate_output_directory(args.out)

    from adageo_jax.eval.report.build import write_report

    return write_report(locations, args.out, args.recordings_mib)


def format_result(result: dict[str, Any]) -> str:
    runs = result["runs"]
    table = [["run", "episodes", *_COLUMNS.values(), "SR's 95% interval", "status"]]
    for run_result in runs:
        means = ["-" if run_result[key] is None else f"{run_result[key]:.2f}" for key in _COLUMNS]
        name, episode_count = run_result["name"], str(run_result["episodes"])
        interval = _format_interval(run_result["intervals"]["sr"], ".1f")
        table.append([name, episode_count, *means, interval, run_result["status"]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), status])
        for name, *cells, status in table
    ]
    if any(run_result[key] is None for run_result in runs for key in _COLUMNS):
        lines.append("A dash means not measured.")
    for run_result in runs:
        lines += [f"{run_result['name']}: {note}" for note in _list_notes(run_result)]
    for comparison in result["comparisons"]:
        label = f"{runs[comparison['run']]['name']} against {runs[0]['name']}"
        texts = _format_comparison(comparison), *comparison["notes"]
        lines += [f"{label}: {text}" for text in texts]
    return "\n".join([*lines, f"The report is {result['page']}"])


def _format_interval(interval: Sequence[float] | None, format_spec: str, default: str = "-") -> str:
    return " to ".join(format(bound, format_spec) for bound in interval) if interval else default


def _list_notes(run_result: dict[str, Any]) -> list[str]:
    notes = []
    if unreachable_count := run_result["unreachable"]:
        notes.append(f"Unreachable goals: {unreachable_count} (failures, and excluded from NE).")
    if run_result["routes"] is None and run_result["intervals"]["sr"]:
        notes.append("Its intervals are too narrow, because its log names no routes.")
    if (accuracy := run_result.get("accuracy", {}).get("all")) is not None:
        notes.append(f"Teacher-forced accuracy: {accuracy:.2f}%.")
    return notes + run_result["notes"]


def _format_comparison(comparison: dict[str, Any]) -> str:
    episode_count = comparison["episodes"]
    parts = [f"{episode_count} shared episode{'' if episode_count == 1 else 's'}"]
    if sr := comparison["differences"]["sr"]:
        interval = _format_interval(sr["interval"], "+z.1f", default="too few routes to tell")
        parts.append(f"SR {sr['mean']:+z.2f} ({interval})")
    if comparison["with_actions"]:
        parts.append(f"actions differ in {len(comparison['first_differences'])}")
    return ", ".join(parts) + "."
