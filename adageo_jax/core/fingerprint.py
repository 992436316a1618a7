"""Content fingerprints, by which a resumed run identifies its inputs at any path."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import write_file_atomically

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_DIGEST_LENGTH = 16  # hexadecimal digits
# A file modified within this interval could change again without changing its timestamps.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


def hash_bytes(chunks: Iterable["ReadableBuffer"]) -> str:
    """Hashes `chunks` with length prefixes, so that chunk boundaries affect the digest."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(memoryview(chunk).nbytes.to_bytes(8))
        digest.update(chunk)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def hash_json(value: Any) -> str:
    return hash_bytes([json.dumps(value, sort_keys=True).encode()])


def hash_files(paths: Sequence[str | os.PathLike[str]]) -> str:
    """Hashes the contents of the local files `paths`, in order.

    The result is cached under the files' inodes, sizes and timestamps, as Git's index does, so a
    repeated call costs one `stat` per file.
    """
    try:
        metadata = [
            (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for stat in map(os.stat, paths)
        ]
        is_stable = all(time.time_ns() - row[-1] > _TIMESTAMP_RESOLUTION_NS for row in metadata)
        key = [list(map(str, paths)), metadata]
        return get_cached_fingerprint(key, lambda: hash_bytes(map(_hash_file, paths)), is_stable)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def get_cached_fingerprint(key: Any, compute: Callable[[], str], store: bool = True) -> str:
    """Returns `compute()`, cached on disk under `key`, a JSON value that determines the result."""
    cache_path = platformdirs.user_cache_path("adageo") / "fingerprints" / hash_json(key)
    with contextlib.suppress(OSError):
        return cache_path.read_text()
    fingerprint = compute()
    if store:
        with contextlib.suppress(OSError):  # with a read-only cache, the value is recomputed
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            with write_file_atomically(cache_path) as temporary_path:
                temporary_path.write_text(fingerprint)
    return fingerprint


def _hash_file(path: str | os.PathLike[str]) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
