"""Finds and names the runs in the command's arguments, without any slow import."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path

from adageo_jax.core.errors import InputError
from adageo_jax.data.served import list_served_episodes
from adageo_jax.eval.report.log_layouts import LogRun, find_log_runs, merge_log_runs
from adageo_jax.eval.report.redaction import trim_paths
from adageo_jax.eval.runs import ROWS_FILE, RUN_FILE, SUMMARY_FILE

RunLocation = Path | LogRun  # a `Path` is a directory from `adageo eval` or `adageo serve`


def is_stored_run(directory: Path) -> bool:
    if (directory / RUN_FILE).exists():
        return True
    if not (directory / ROWS_FILE).is_file():
        return False
    # Format 1 has no run file. SimpleMemVLN's log has the same name, but nests its metrics.
    with (directory / ROWS_FILE).open("rb") as file:
        return b'"metrics":' not in file.readline()


def find_runs(paths: Sequence[Path]) -> list[RunLocation]:
    """Returns the runs in the order of `paths`. Several files of one log form one run."""
    locations = [location for path in paths for location in _find_runs_at(path)]
    log_runs = [run for run in locations if isinstance(run, LogRun)]
    merged_ids = set(map(id, merge_log_runs(log_runs)))
    return [run for run in locations if not isinstance(run, LogRun) or id(run) in merged_ids]


def assign_run_names(locations: Sequence[RunLocation]) -> list[str]:
    """Returns the shortest distinct path suffixes, with a counter appended to duplicates."""
    directories = [run.directory if isinstance(run, LogRun) else run for run in locations]
    paths = []
    for run, directory in zip(locations, directories, strict=True):
        path = directory.absolute()
        if isinstance(run, LogRun) and (not run.layout or directories.count(directory) > 1):
            path /= run.name
        paths.append(os.path.normpath(path))
    names, name_counts = [], collections.Counter[str]()
    for name in trim_paths(paths):
        name_counts[name] += 1
        names.append(name if name_counts[name] == 1 else f"{name} ({name_counts[name]})")
    return names


def _find_runs_at(path: Path) -> Sequence[RunLocation]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.name in (RUN_FILE, ROWS_FILE, SUMMARY_FILE) and is_stored_run(path.parent):
        return [path.parent]
    if is_stored_run(path):
        return [path]
    # A symlinked file is not resolved, because its name identifies the log part.
    resolved_path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if log_runs := find_log_runs(resolved_path):
        return log_runs
    if list_served_episodes(path):
        return [path]
    raise InputError(
        f"{path} is not a run: it has no {RUN_FILE} or {ROWS_FILE}, no episode from "
        "`adageo serve`, and no other project's log under a known name; pass a log file instead"
    )
