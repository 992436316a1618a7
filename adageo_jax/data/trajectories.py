"""Datasets of routes for training: frames, the action at each, and instructions."""

import io
import itertools
import json
import threading
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from etils import epath
from PIL import Image

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import write_directory_atomically
from adageo_jax.data import shards
from adageo_jax.data.images import RgbArray
from adageo_jax.data.shards import Manifest, Route, ShardIndex
from adageo_jax.settings import Camera, Motion


class Trajectories:
    """A finished dataset on disk or in a bucket. Instances are thread-safe and picklable."""

    def __init__(self, folder: epath.PathLike) -> None:
        self.directory = epath.Path(folder)
        self.manifest = _read_manifest(self.directory)
        self.camera, self.motion = self.manifest.camera, self.manifest.motion
        self.fingerprint = self.manifest.fingerprint
        shard_indices = range(len(self.manifest.index_checksums))
        with ThreadPoolExecutor(16) as executor:  # overlaps the latency of bucket reads
            routes_by_shard = list(executor.map(self._read_routes, shard_indices))
        self.routes: Sequence[Route] = tuple(itertools.chain(*routes_by_shard))
        self._route_offsets: list[tuple[_ShardReader, int]] = []
        for shard_index, routes in enumerate(routes_by_shard):
            lengths = (len(route.actions) for route in routes)
            *offsets, record_count = itertools.accumulate(lengths, initial=0)
            path = self.directory / shards.format_images_filename(shard_index)
            reader = _ShardReader(str(path), record_count)
            self._route_offsets += [(reader, offset) for offset in offsets]

    def frame(self, route: int, step: int) -> RgbArray:
        if not 0 <= step < len(self.routes[route].actions):
            raise IndexError(f"route {route} has no step {step}")
        reader, offset = self._route_offsets[route]
        try:
            content = reader.read_record(offset + step)
            with Image.open(io.BytesIO(content), formats=("JPEG", "PNG")) as image:
                if image.size != (self.camera.width, self.camera.height):
                    raise ValueError(f"the image is {image.width}x{image.height}")
                return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        except (OSError, RuntimeError, SyntaxError, ValueError) as error:
            raise InputError(
                f"{reader.path} is damaged: cannot read step {step} of route {route} "
                f"({self.routes[route].name}): {error}"
            ) from None

    def _read_routes(self, shard_index: int) -> tuple[Route, ...]:
        path = self.directory / shards.format_index_filename(shard_index)
        content = _read_bytes(path)
        if zlib.crc32(content) != self.manifest.index_checksums[shard_index]:
            raise InputError(f"{path} is damaged: its checksum differs from the manifest's")
        return ShardIndex.parse(json.loads(content), path).routes


def write_trajectories(
    out: Path, camera: Camera, motion: Motion, routes: Iterable[tuple[Route, Iterable[RgbArray]]]
) -> None:
    """Stores routes and their frames, losslessly, in the new directory `out`."""

    def encode_frame(route: Route, frame: RgbArray) -> bytes:
        if (frame.dtype, frame.shape) != (np.uint8, (camera.height, camera.width, 3)):
            raise InputError(
                f"{route.name} has a {frame.dtype} frame of shape {frame.shape}; "
                f"expected uint8 of shape {(camera.height, camera.width, 3)}"
            )
        return shards.encode_image(frame, "png")

    with write_directory_atomically(out) as directory:
        writer = shards.ShardWriter(directory, 0)
        for route, frames in routes:
            writer.add(route, (encode_frame(route, frame) for frame in frames))
        writer.finish({})
        shards.write_manifest(directory, camera, motion, "write_trajectories", 1)


class _ShardReader:
    """One shard's records. The file is opened lazily, once per process."""

    def __init__(self, path: str, record_count: int) -> None:
        self.path, self._record_count = path, record_count
        self._reader: ArrayRecordReader | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _ShardReader, (self.path, self._record_count)

    def read_record(self, record_index: int) -> bytes:
        with self._lock:
            # A read error leaves a reader unusable, so it is cached again only on success.
            reader, self._reader = self._reader or self._open_reader(), None
            [content] = reader.read([record_index])
            self._reader = reader
        return content

    def _open_reader(self) -> ArrayRecordReader:
        options = "readahead_buffer_size:0,max_parallelism:0"
        reader = ArrayRecordReader(self.path, options, file_reader_buffer_size=32_768)
        if reader.num_records() != self._record_count:
            reader.close()  # raises with the cause if the file could not be opened
            raise ValueError(f"the file does not hold {self._record_count} records")
        return reader


def _read_manifest(directory: epath.Path) -> Manifest:
    path = directory / shards.MANIFEST_FILE
    if not path.exists():
        if not directory.exists():
            raise InputError(f"the dataset {directory} does not exist")
        raise InputError(
            f"{directory} is not a finished dataset: it has no {path.name}. "
            "`adageo collect` makes one, and resumes when given the same command again"
        )
    try:
        values = json.loads(_read_bytes(path))
        version = values["format_version"]
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError):
        raise InputError(f"{path} is damaged, or was not written by `adageo collect`") from None
    if version not in (1, shards.MANIFEST_VERSION):
        raise InputError(f"{path} has format version {version}; upgrade adageo-jax to read it")
    manifest = Manifest.parse(values, f"{path} is not a manifest of trajectories")
    expected_hash = shards.hash_dataset(manifest.camera, manifest.motion, manifest.index_checksums)
    if manifest.fingerprint != expected_hash:
        raise InputError(f"{path} is damaged or was edited: its fingerprint does not match")
    return manifest


def _read_bytes(path: epath.Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
