"""The file formats of RxR and R2R: JSON lines, JSON lists and NumPy archives."""

import contextlib
import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json, write_file_atomically
from adageo_jax.core.fingerprint import hash_json
from adageo_jax.core.progress import track_progress

MAX_ARCHIVE_MIB = 256  # uncompressed; a released pose trace or text feature file is a few MiB
_PREVIEW_NAME_COUNT = 5


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Streams a large text file. Like `read_json`, it detects gzip from the content."""
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek()[:2] == b"\x1f\x8b" else raw
            with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])) as text:
                yield text
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from None


def read_json_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields (location for error messages, object) from a JSON list or from JSON lines."""
    location = None
    for location, value in _iterate_json_values(path):
        if not isinstance(value, dict):
            raise InputError(f"{location} is not a JSON object")
        yield location, value
    if location is None:
        raise InputError(f"{path} is empty")


def _iterate_json_values(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        lines = ((number, line) for number, text in enumerate(file, 1) if (line := text.strip()))
        for index, (number, line) in enumerate(lines):
            if index == 0 and (line[0], line[-1]) != ("{", "}"):  # a single JSON document
                document = read_json(path)
                items = enumerate(document if isinstance(document, list) else [document], 1)
                yield from ((f"{path}, item {count}", item) for count, item in items)
                return
            try:
                yield f"{path}, line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number} is not JSON: {error}") from None


def write_text(path: Path, chunks: Iterable[str]) -> None:
    """Writes `chunks` atomically, compressed with gzip if `path` ends in `.gz`."""
    content = "".join(chunks).encode()
    if path.suffix == ".gz":
        content = gzip.compress(content, 6, mtime=0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    write_text(path, (json.dumps(value, ensure_ascii=False) + "\n" for value in values))


def read_arrays(path: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Reads those of `names` that the .npz file contains. Rejects pickled object arrays."""
    with _open_archive(path) as zip_file:
        if sum(member.file_size for member in zip_file.infolist()) > MAX_ARCHIVE_MIB * 2**20:
            raise ValueError(f"its uncompressed size exceeds {MAX_ARCHIVE_MIB} MiB")
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in names if name in archive}


def hash_archives(paths: Sequence[Path], description: str) -> str | None:
    """Hashes the archives by their stored CRC-32s, since RxR's text features are 142 GB."""
    if not paths:
        return None
    checksums = {}
    for path in track_progress(set(paths), f"fingerprinting {description}", "file"):
        with _open_archive(path) as archive:
            checksums[path.name] = {member.filename: member.CRC for member in archive.infolist()}
    return hash_json(checksums)


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from None


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def decode_strings(array: np.ndarray) -> list[str]:
    """Converts an array of Unicode strings or UTF-8 bytes to a flat list of strings."""
    strings = np.strings.decode(array, errors="replace") if array.dtype.kind == "S" else array
    return strings.ravel().tolist()


def list_archives(directory: Path) -> dict[str, Path]:
    """Maps file names to the .npz files in `directory` and its per-split subdirectories."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    return {path.name: path for pattern in ("*/*.npz", "*.npz") for path in directory.glob(pattern)}


def format_name_preview(names: Sequence[str]) -> str:
    preview, omitted_count = names[:_PREVIEW_NAME_COUNT], len(names) - _PREVIEW_NAME_COUNT
    return ", ".join(preview) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
