"""Parses one file of another project's log into records that have this project's key names."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_decompressed

_KEY_ALIASES = {
    "id": "episode_id",
    "episode_instruction": "instruction",
    "distance_to_goal": "ne",
    "oracle_success": "os",
    "steps_taken": "steps",
    "trajectory_length": "path_length",
    "peak_vggt_kv_mb": "cache_mib",  # the authors' "mb" is 2**20 bytes
}
_NON_WHITESPACE = re.compile(r"\S")


class LogRecord(NamedTuple):
    location: str  # the path and the line, item or key, for error messages
    values: dict[str, Any]

    @property
    def is_summary(self) -> bool:
        keys = self.values.keys()
        return "episode_id" not in keys and not keys.isdisjoint({"sucs_all", "success"})


class LogFile(NamedTuple):
    path: Path
    records: list[LogRecord]
    is_keyed_by_id: bool  # a log keyed by episode id is written once, when its process ends
    truncated_line_number: int | None


def read_log_file(path: Path) -> LogFile:
    try:
        content = read_decompressed(path)
        text = content.decode(json.detect_encoding(content))
    except (gzip.BadGzipFile, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None

    # A summary has no trailing newline, so a resumed run appends to the same line.
    records: list[LogRecord] = []
    decoder, line_number, start, end, is_keyed = json.JSONDecoder(), 1, 0, 0, False
    while match := _NON_WHITESPACE.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if records and "\n" not in text[start:]:
                return LogFile(path, records, is_keyed, line_number)
            message = f"cannot read {path}: not JSON from line {line_number}: {error}"
            raise InputError(message) from None
        is_keyed = isinstance(value, dict) and all(isinstance(v, dict) for v in value.values())
        for position, entry in _label_entries(value, is_keyed, line_number).items():
            if not isinstance(entry, dict):
                raise InputError(f"{path}, {position} is not an episode's result")
            records.append(LogRecord(f"{path}, {position}", _normalize_keys(entry)))
    return LogFile(path, records, is_keyed, None)


def _label_entries(value: Any, is_keyed: bool, line_number: int) -> dict[str, Any]:
    if is_keyed:
        return {f"episode {key}": {"episode_id": key, **entry} for key, entry in value.items()}
    if isinstance(value, list):
        return {f"item {item_number}": entry for item_number, entry in enumerate(value, 1)}
    return {f"line {line_number}": value}


def _normalize_keys(entry: dict[str, Any]) -> dict[str, Any]:
    if isinstance(entry.get("metrics"), dict):
        entry = entry | entry["metrics"]
    return {key: entry[alias] for alias, key in _KEY_ALIASES.items() if alias in entry} | entry
