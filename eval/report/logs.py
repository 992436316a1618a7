"""Reads another project's run from its files: its episodes, and whether it finished."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeGuard

from adageo_jax.core.errors import InputError
from adageo_jax.eval.report.log_layouts import LogRun
from adageo_jax.eval.report.log_records import LogFile, LogRecord, read_log_file
from adageo_jax.eval.report.rows import Row, Source

_REQUIRED_KEYS = ("episode_id", "success", "spl", "ne")
_RATE_KEYS = ("success", "os", "spl", "ndtw", "sdtw")


def read_log_run(run: LogRun) -> Source:
    files = [read_log_file(path) for path in sorted(run.part_indices)]
    records = [record for file in files for record in file.records if not record.is_summary]
    if not records and files[0].records:
        raise InputError(f"{files[0].path} has only means, and no finished episode")
    non_finite_counts: Counter[str] = Counter()
    rows = _merge_rows(files, non_finite_counts)

    path = files[0].path if len(files) == 1 else run.directory
    source = Source(path, rows, {}, is_finished=None, expected_count=None, is_external=True)
    _set_completion(source, run, files, len(rows), len(records))
    if repeat_count := len(records) - len(rows):
        source.notes.append(f"Repeated episodes: {repeat_count}. The last result of each counts.")
    if failed_count := sum(row.failed for row in rows):
        source.notes.append(f"Episodes with an error: {failed_count}, counted as failures.")
    for key, count in non_finite_counts.items():
        source.notes.append(f"NaN or infinite {key}: {count}, counted as 0.")
    if any("tf_action_acc" in record.values for record in records):
        source.notes.append("This log is teacher-forced: the policy did not select the actions.")
    peak_sizes_mib = filter(_is_finite, (record.values.get("peak_alloc_mb") for record in records))
    source.description["peak_device_mib"] = max(peak_sizes_mib, default=0) or None
    return source


def _merge_rows(files: Sequence[LogFile], non_finite_counts: Counter[str]) -> list[Row]:
    """Returns one row for each episode id, with its last result."""
    logged_keys = {key for file in files for record in file.records for key in record.values}
    rows: dict[str, Row] = {}
    for file in files:
        file_rows: dict[str, Row] = {}
        for record in file.records:
            if record.is_summary:
                continue
            row = _parse_row(record, logged_keys, non_finite_counts)
            prior_row = file_rows.get(row.episode_id) or rows.get(row.episode_id, row)
            if (prior_row.scene_name, prior_row.instruction) != (row.scene_name, row.instruction):
                raise InputError(
                    f"{record.location}: episode {row.episode_id} is repeated with another scene "
                    "or instruction; store each split's results in a separate file"
                )
            file_rows[row.episode_id] = row
        if file_rows.keys() <= rows.keys() and any(rows[k] != v for k, v in file_rows.items()):
            raise InputError(
                f"{file.path} is named as a part of a run, but only repeats episodes of the other "
                "parts with different results; move it to another directory"
            )
        rows |= file_rows
    return list(rows.values())


def _parse_row(record: LogRecord, logged_keys: set[str], non_finite_counts: Counter[str]) -> Row:
    values = dict(record.values)
    if values.get("failed") is True:  # may lack metrics, but counts in every rate's denominator
        values = {"ne": None} | dict.fromkeys(logged_keys.intersection(_RATE_KEYS), 0) | values
        values |= dict.fromkeys(logged_keys & {"sdtw"} | {"success", "spl"}, 0)
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in values]:
        raise InputError(
            f"{record.location} is not an episode's result: it has no {', '.join(missing_keys)}"
        )
    non_finite_keys = {k for k, v in values.items() if isinstance(v, float) and not _is_finite(v)}
    values |= dict.fromkeys(non_finite_keys)
    for key in filter(values.__contains__, _RATE_KEYS):
        if values["ne"] is None and key != "ndtw":  # the goal is unreachable
            values[key] = 0
        elif key in non_finite_keys or (key in _REQUIRED_KEYS and values[key] is None):
            values[key] = 0
            non_finite_counts[key] += 1
    row = Row.parse(values, record.location)
    if row.sdtw is None and row.ndtw is not None:
        return row.model_copy(update={"sdtw": (row.success or 0) * row.ndtw})
    return row


def _set_completion(
    source: Source, run: LogRun, files: Sequence[LogFile], episode_count: int, record_count: int
) -> None:
    """Sets `source.is_finished`, or leaves it None if the files do not show the run's status."""
    if truncated_files := [file for file in files if file.truncated_line_number]:
        source.is_finished = False
        for file in truncated_files:
            line_number, name = file.truncated_line_number, file.path.name
            source.notes.append(f"Line {line_number} is truncated in {name}, and was skipped.")
    elif run.part_count:
        present_indices = {run.part_indices[file.path] for file in files if file.records}
        missing_indices = [i for i in range(run.part_count) if i not in present_indices]
        source.is_finished = not missing_indices
        if missing_indices:
            present_count = run.part_count - len(missing_indices)
            source.status = f"partial ({present_count} of {run.part_count} parts)"
            source.notes.append(
                f"Missing parts: {', '.join(map(str, missing_indices))} (numbered from 0). "
                "Pass the directory that contains all of the run's files."
            )
    elif run.has_unknown_part_count:
        return
    elif summary := _find_summary(run, files[-1]):
        stated_count = summary.values.get("length")
        if not isinstance(stated_count, int):
            source.is_finished = True
        elif stated_count > record_count:  # a resumed run's summary counts its repeats too
            source.is_finished, source.expected_count = False, stated_count
        elif stated_count < episode_count and run.summary_path:
            source.status = f"may be partial (the summary covers {stated_count})"
        else:
            source.is_finished = True
    elif files[-1].is_keyed_by_id:
        source.is_finished = True
    if source.is_finished:
        source.expected_count = episode_count


def _find_summary(run: LogRun, file: LogFile) -> LogRecord | None:
    records = read_log_file(run.summary_path).records if run.summary_path else file.records
    return records[-1] if records and records[-1].is_summary else None


def _is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
