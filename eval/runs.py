"""A run's directory. Jobs share one without locks, because each appends to a separate file."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from adageo_jax.core.errors import InputError, RunError
from adageo_jax.core.file_io import read_json, write_file_atomically, write_json
from adageo_jax.core.output_directory import validate_run_config
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.settings import Settings, assign_key

FORMAT_VERSION = 3  # 2 added `run.json`, and 3 added the fingerprints of scenes
RUN_FILE, ROWS_FILE, SUMMARY_FILE = "run.json", "episodes.jsonl", "summary.json"
SHARDS_DIRECTORY, JOBS_DIRECTORY = "shards", "jobs"
# Description keys that affect no row. Paths may change, since contents are fingerprinted.
_IGNORED_KEYS = ("format_version", "upgraded_from", "checkpoint", "data", "benchmark", "departures")

Row = dict[str, Any]


class StoredRun:
    """Reads a run, complete or not, in any released format."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.summary = _read_versioned_json(directory / SUMMARY_FILE)  # None until complete
        # Format 1 has no run file: its summary holds the description.
        self.description = _read_versioned_json(directory / RUN_FILE) or self.summary or {}

    @property
    def initial_format_version(self) -> int:
        version = self.description.get("format_version", FORMAT_VERSION)
        return self.description.get("upgraded_from", version)

    def read_rows(self, order: Iterable[str] | None = None) -> Iterator[Row]:
        """Lazily reads the rows of the episode ids in `order`, or by default all rows."""
        with contextlib.ExitStack() as stack:
            locations = self._index_rows(stack)
            for episode_id in locations if order is None else order:
                file, offset = locations[episode_id]
                file.seek(offset)
                yield json.loads(file.readline())

    def read_finished_ids(self) -> set[str]:
        with contextlib.ExitStack() as stack:
            return set(self._index_rows(stack))

    def read_jobs(self) -> list[dict[str, Any]]:
        return [read_json(path) for path in self.directory.glob(f"{JOBS_DIRECTORY}/[!.]*.json")]

    def _index_rows(self, stack: contextlib.ExitStack) -> dict[str, tuple[BinaryIO, int]]:
        locations: dict[str, tuple[BinaryIO, int]] = {}
        shard_paths = sorted(self.directory.glob(f"{SHARDS_DIRECTORY}/*.jsonl"))
        for path in [*self.directory.glob(ROWS_FILE), *shard_paths]:
            file, offset = stack.enter_context(path.open("rb")), 0
            for line in file:
                # A job killed mid-write leaves a partial line, and that episode runs again.
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    locations.setdefault(json.loads(line)["episode_id"], (file, offset))
                offset += len(line)
        return locations


class RunWriter:
    """Writes one job's rows. `description` is JSON with every input that determines the rows.

    `legacy_values` are those of `validate_resume`.
    """

    def __init__(
        self,
        directory: Path,
        description: Mapping[str, Any],
        shard: str | None,
        legacy_values: dict[str, Any] | None = None,
    ) -> None:
        self.directory = directory
        self.description = {"format_version": FORMAT_VERSION, **description}
        self._rows_path = directory / (f"{SHARDS_DIRECTORY}/{shard}.jsonl" if shard else ROWS_FILE)
        self._legacy_values = legacy_values or {}
        validate_run_directory(directory)
        stored_run = StoredRun(directory)
        self.finished_ids = stored_run.read_finished_ids()
        if not self.finished_ids:  # a run with no rows accepts a corrected command
            (directory / SUMMARY_FILE).unlink(missing_ok=True)
            _write_json(directory / RUN_FILE, self.description)
            return
        validate_resume(directory, self.description, stored_run.read_rows(), self._legacy_values)
        if stored_run.initial_format_version < FORMAT_VERSION:
            self.description["upgraded_from"] = stored_run.initial_format_version
        # Update the scene fingerprints: format 2 has none, and a scene with no row may change.
        stored_scenes = stored_run.description.get("scene_fingerprints")
        if stored_run.summary is None and stored_scenes != description.get("scene_fingerprints"):
            _write_json(directory / RUN_FILE, self.description)

    def add(self, row: Row) -> None:
        """Appends `row` and syncs it to disk."""
        # A concurrent command may have replaced the run's description.
        validate_resume(self.directory, self.description, [row], self._legacy_values)
        with wrap_write_errors(self._rows_path):
            self._rows_path.parent.mkdir(exist_ok=True)
            with self._rows_path.open("a+b") as file:
                end = file.seek(0, os.SEEK_END)
                has_partial_line = end > 0 and os.pread(file.fileno(), 1, end - 1) != b"\n"
                file.write(b"\n" * has_partial_line + _encode_row(row).encode())
                file.flush()
                os.fsync(file.fileno())

    def add_job(self, usage: Mapping[str, Any]) -> None:
        """Stores a job's timing and memory usage apart from the rows, which are deterministic."""
        _write_json(self.directory / JOBS_DIRECTORY / f"{uuid.uuid4().hex[:12]}.json", usage)

    def finish(self, order: Iterable[str], summary: Mapping[str, Any]) -> None:
        rows = StoredRun(self.directory).read_rows(order)
        write_lines(self.directory / ROWS_FILE, map(_encode_row, rows))
        _write_json(self.directory / SUMMARY_FILE, summary)


def validate_run_directory(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} already exists and is not a directory; choose another")
    has_files = any(directory.glob("[!.]*"))  # hidden files may be another job's temporaries
    if has_files and "split_episodes" not in (_read_versioned_json(directory / RUN_FILE) or {}):
        raise InputError(
            f"{directory} already exists and is not a run to resume; choose another --out"
        )


def validate_resume(
    directory: Path, description: dict[str, Any], rows: Iterable[Row], legacy_values: dict[str, Any]
) -> None:
    """Raises unless `description` and the one stored in `directory` give the same `rows`.

    `legacy_values` are what format 2 stored for the same inputs, by dotted key.
    """
    stored_config = read_json(directory / RUN_FILE)
    if stored_config["format_version"] < 3:
        stored_config["scene_fingerprints"] = description.get("scene_fingerprints", {})
        current_values = dict(flatten_mapping(description))
        for key, value in list(flatten_mapping(stored_config)):
            if key in legacy_values and value == legacy_values[key]:
                assign_key(stored_config, key, current_values[key], "")
    # Habitat's version affects frames and motion. NumPy's and JAX's change only the rounding,
    # as another device does.
    packages = [name for name in description.get("versions", ()) if name.startswith("habitat")]

    def select_compared_values(values: Mapping[str, Any]) -> dict[str, Any]:
        subset = {key: value for key, value in values.items() if key not in _IGNORED_KEYS}
        subset["versions"] = {name: values["versions"].get(name) for name in packages}
        return subset

    old_run, new_run = select_compared_values(stored_config), select_compared_values(description)
    old_scenes, new_scenes = (each.pop("scene_fingerprints", {}) for each in (old_run, new_run))
    validate_run_config(directory, old_run, new_run, {"settings": Settings().model_dump()})
    if old_scenes == new_scenes:
        return
    # A scene that has no row may change, as when a damaged file is downloaded again.
    for scene_id in (row["scene_id"] for row in rows):
        if old_scenes.get(scene_id) != new_scenes.get(scene_id):
            raise InputError(
                f"cannot resume {directory}: scene {scene_id} has changed since its episodes ran; "
                "restore its files, or choose another --out"
            )


@contextlib.contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Adds `path` to an OSError, because a failed `write` or `fsync` reports no file name."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}; "
            "once it can be written, the same command resumes the run"
        ) from None


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with wrap_write_errors(path), write_file_atomically(path) as staged, staged.open("w") as file:
        file.writelines(lines)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)


def _encode_row(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"


def _read_versioned_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise InputError(f"{path} is not from `adageo eval`")
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; upgrade adageo-jax to read it")
    return content
