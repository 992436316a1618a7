"""JSON input and atomic output, for local paths and buckets."""

import contextlib
import gzip
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from adageo_jax.core.errors import InputError

if TYPE_CHECKING:
    from etils import epath

PathType = TypeVar("PathType", Path, "epath.Path")


def read_decompressed(path: "Path | epath.Path") -> bytes:
    """Detects gzip by its magic number, since a browser may decompress a .gz and keep its name."""
    content = path.read_bytes()
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def read_json(path: "Path | epath.Path", **options: Any) -> Any:
    """Parses a plain or gzipped JSON file. `options` are passed to `json.loads`."""
    try:
        return json.loads(read_decompressed(path), **options)
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from None


def is_remote_path(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def resolve_path(path: "epath.Path") -> "epath.Path":
    """Makes a local path absolute. `epath.Path.absolute` would treat a bucket URL as relative."""
    return path if is_remote_path(path) else path.absolute()


def sync_file(path: str | os.PathLike[str]) -> None:
    with Path(path).open("rb") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def write_file_atomically(path: PathType, temporary_name: str | None = None) -> Iterator[PathType]:
    """Yields a temporary path, which is synced and renamed to `path` if the block succeeds.

    The default `temporary_name` is unique, so concurrent writers are safe, and keeps the suffix.
    """
    if is_remote_path(path):  # an object upload is already atomic
        yield path
        return
    unique_name = f".partial-{uuid.uuid4().hex[:8]}-{path.name}"
    temporary_path = path.with_name(temporary_name or unique_name)
    try:
        yield temporary_path
        sync_file(temporary_path)
        Path(temporary_path).replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def format_temporary_name(file_name: str) -> str:
    return f".{file_name}.partial"


def write_text_atomically(path: PathType, text: str) -> None:
    """Writes `text` and a newline. Only for a single writer, such as a directory lock's owner.

    The temporary name is fixed, so a resumed run overwrites what a killed one left.
    """
    with write_file_atomically(path, format_temporary_name(path.name)) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def write_json(path: PathType, content: Any) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def validate_output_directory(path: "Path | epath.Path") -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not an empty directory; choose another")


@contextlib.contextmanager
def build_directory_atomically(path: PathType, temporary_name: str) -> Iterator[PathType]:
    """Yields an empty directory, which is synced and renamed to `path` if the block succeeds.

    By then `path` must be missing or empty. A bucket cannot rename a directory, so there `path`
    itself is cleared and yielded, and the caller must mark completion with its last file.
    """
    staging_directory = path if is_remote_path(path) else path.with_name(temporary_name)
    _remove_directory(staging_directory)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        if staging_directory != path:
            for file_path in filter(Path.is_file, Path(staging_directory).rglob("*")):
                sync_file(file_path)
            Path(staging_directory).replace(path)
    except BaseException:
        _remove_directory(staging_directory)
        raise


def write_directory_atomically(path: Path) -> contextlib.AbstractContextManager[Path]:
    """`build_directory_atomically` for a new output directory, under a unique temporary name."""
    validate_output_directory(path)
    path = path.resolve()
    unique_name = f"{format_temporary_name(path.name)}-{uuid.uuid4().hex[:8]}"
    return build_directory_atomically(path, unique_name)


def _remove_directory(directory: "Path | epath.Path") -> None:
    if isinstance(directory, Path):
        shutil.rmtree(directory, ignore_errors=True)
    elif directory.exists():
        directory.rmtree()
