"""The file layouts of other projects' logs, and which files form one run."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from adageo_jax.eval.report.log_records import read_log_file


class LogLayout(NamedTuple):
    """A log's file naming scheme. `pattern` matches a file name without its extension.

    Matching files of one directory form one run if their `run` and `part_count` groups are equal.
    """

    pattern: str
    summary_name: str | None = None  # the file with the run's means; formatted with the groups
    directory_name: str | None = None  # the subdirectory of the run that holds the files
    has_unknown_part_count: bool = False  # if True, the run's completeness cannot be verified

    def match_path(self, path: Path) -> re.Match[str] | None:
        if path.name.startswith(".") or self.directory_name not in (None, path.parent.name):
            return None
        # A duplicate that a file manager named "NAME (1)" or "NAME - Copy" counts as a part too.
        copy_suffix = r"(?: [^.]*)?" if "part_index" in self.pattern else ""
        return re.fullmatch(rf"{self.pattern}{copy_suffix}\.jsonl?(?:\.gz)?", path.name)


_PART_COUNT, _PART_INDEX = r"(?P<part_count>[1-9]\d{0,2})", r"(?P<part_index>0|[1-9]\d{0,2})"
LAYOUTS = {
    "InternNav": LogLayout("progress", summary_name="result.json"),
    "AdaGeoVLN, JanusVLN, StreamVLN": LogLayout("result"),
    "SimpleMemVLN": LogLayout("(?P<run>episodes|episode_metrics)"),
    "ETPNav": LogLayout(
        rf"stats_ep_(?P<run>.+)_r{_PART_INDEX}_w{_PART_COUNT}", summary_name="stats_{run}.json"
    ),
    "NaVILA": LogLayout(rf"(?P<run>.+)_{_PART_COUNT}-{_PART_INDEX}"),
    "NaVid": LogLayout("stats_(?!ckpt_).+", directory_name="log", has_unknown_part_count=True),
    "NaVid, in another directory": LogLayout(r"stats_\d+", has_unknown_part_count=True),
}
# A matching name may denote one process's part or a separate run, so it is never merged.
_POSSIBLE_PART = re.compile(r"(?:rank|gpu|chunk|part|shard)[_-]?\d", re.IGNORECASE)


@dataclasses.dataclass
class LogRun:
    directory: Path
    name: str  # distinguishes the runs of one directory; empty if the layout allows only one
    part_indices: dict[Path, int | None]  # by file
    part_count: int | None = None
    has_unknown_part_count: bool = False
    summary_path: Path | None = None
    layout: LogLayout | None = None


def find_log_runs(path: Path) -> list[LogRun]:
    """Returns the runs in a directory, or the run that a log or summary file belongs to."""
    if path.is_dir():
        return _scan_directory(path)
    runs = [run for layout in LAYOUTS.values() if (run := _match_file(path, layout))]
    if runs and (runs[0].part_count or runs[0].has_unknown_part_count):
        return runs[:1]
    if matches := [run for run in _scan_directory(path.parent) if run.summary_path == path]:
        return matches
    is_possible_part = bool(_POSSIBLE_PART.search(path.name))
    return runs[:1] or [LogRun(path.parent, path.name, {path: None}, None, is_possible_part)]


def merge_log_runs(runs: Iterable[LogRun]) -> list[LogRun]:
    runs_by_key: dict[tuple[object, ...], LogRun] = {}
    for run in runs:
        key = run.directory, run.layout, run.name, run.part_count
        runs_by_key.setdefault(key, run).part_indices.update(run.part_indices)
    return list(runs_by_key.values())


def _scan_directory(directory: Path) -> list[LogRun]:
    for layout in LAYOUTS.values():
        paths = sorted(directory.glob("*.json*"))
        if layout.directory_name:
            paths += sorted(directory.glob(f"{layout.directory_name}/*.json*"))
        runs = merge_log_runs(filter(None, (_match_file(path, layout) for path in paths)))
        if runs := [run for run in runs if not _has_episodes(run.summary_path)]:
            return runs
    return []


def _match_file(path: Path, layout: LogLayout) -> LogRun | None:
    if not (match := layout.match_path(path)):
        return None
    groups = match.groupdict()
    if "part_index" in groups and not _is_part(path, groups):
        return None
    summary_name = layout.summary_name and layout.summary_name.format(**groups)
    summary_path = path.with_name(summary_name) if summary_name else None
    return LogRun(
        directory=path.parent.parent if layout.directory_name else path.parent,
        name=groups.get("run", ""),
        part_indices={path: int(groups["part_index"]) if "part_index" in groups else None},
        part_count=int(groups["part_count"]) if "part_count" in groups else None,
        has_unknown_part_count=layout.has_unknown_part_count,
        summary_path=summary_path if summary_path and summary_path.is_file() else None,
        layout=layout,
    )


def _is_part(path: Path, groups: dict[str, str]) -> bool:
    """Distinguishes a part from a dated file, such as `result_12-10.json`, that also matches."""
    if int(groups["part_index"]) >= int(groups["part_count"]):
        return False
    log_file = read_log_file(path)
    return log_file.is_keyed_by_id or not log_file.records


def _has_episodes(summary_path: Path | None) -> bool:
    """A `result.json` with episodes is a log, and not the summary of a file beside it."""
    records = read_log_file(summary_path).records if summary_path else []
    return not all(record.is_summary for record in records)
