"""The on-disk format of a trajectory dataset, and its writer.

A shard is an ArrayRecord file with one encoded image per record, and an index of its routes that is
written after it. The manifest is written last, so only a finished dataset has one.
"""

import io
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image
from pydantic import Field

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError, RunError
from adageo_jax.core.file_io import sync_file, write_text_atomically
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.data.images import RgbArray
from adageo_jax.settings import Camera, Motion

FORMAT_VERSION = 1  # the version of a collection's command.json and report.json
MANIFEST_VERSION = 2  # version 1 is the same, except that every frame has a label
MANIFEST_FILE = "manifest.json"
ImageFormat = Literal["jpeg", "png"]
# Evaluation uses uncompressed frames, so JPEG chroma subsampling is disabled.
ENCODER_OPTIONS = {"jpeg": {"quality": 95, "subsampling": 0}, "png": {"compress_level": 1}}


class Route(FrozenSchema):
    name: str
    # actions[i] is the label of frame i. An unlabelled frame (None) is used only as history.
    actions: tuple[Action | None, ...] = Field(min_length=1)
    instructions: tuple[str, ...] = Field(min_length=1)

    @property
    def label_count(self) -> int:
        return len(self.actions) - self.actions.count(None)


class ShardIndex(FrozenSchema):
    routes: tuple[Route, ...]  # in the order of their frames
    images_checksum: int
    notes: Mapping[str, Sequence[str]]  # episode names by event, such as being dropped


class Manifest(FrozenSchema):
    format_version: int = MANIFEST_VERSION
    camera: Camera
    motion: Motion
    source: str
    routes: int
    instructions: int
    frames: int
    samples: int  # pairs of a labelled frame and an instruction
    index_checksums: tuple[int, ...]  # one for each shard
    fingerprint: int


def format_images_filename(shard_index: int) -> str:
    return f"{shard_index:05}.array_record"


def format_index_filename(shard_index: int) -> str:
    return f"{shard_index:05}.json"


def hash_dataset(camera: Camera, motion: Motion, index_checksums: Sequence[int]) -> int:
    parts = camera.model_dump_json(), motion.model_dump_json(), *map(str, index_checksums)
    return zlib.crc32(" ".join(parts).encode())


def encode_image(frame: RgbArray, image_format: ImageFormat) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, image_format, **ENCODER_OPTIONS[image_format])
    return buffer.getvalue()


class ShardWriter:
    """Writes one shard, which is complete only after `finish` has written its index."""

    def __init__(self, directory: Path, shard_index: int) -> None:
        self._images_path = directory / format_images_filename(shard_index)
        self._index_path = directory / format_index_filename(shard_index)
        self._index_path.unlink(missing_ok=True)
        self._routes: list[Route] = []
        self._checksum = 0
        self._writer = ArrayRecordWriter(str(self._images_path), "group_size:1,uncompressed")

    def add(self, route: Route, images: Iterable[bytes]) -> None:
        frame_count = 0
        for image in images:
            self._call_writer("write", image)
            self._checksum = zlib.crc32(image, self._checksum)
            frame_count += 1
        if frame_count != (action_count := len(route.actions)):
            raise InputError(f"{route.name} has {frame_count} frames but {action_count} actions")
        self._routes.append(route)

    def finish(self, notes: Mapping[str, Sequence[str]]) -> None:
        self._call_writer("close")
        sync_file(self._images_path)
        index = ShardIndex(routes=tuple(self._routes), images_checksum=self._checksum, notes=notes)
        index_json = json.dumps(index.model_dump(), separators=(",", ":"))
        write_text_atomically(self._index_path, index_json)

    def _call_writer(self, method: str, *arguments: bytes) -> None:
        try:
            getattr(self._writer, method)(*arguments)
        except RuntimeError as error:
            raise RunError(f"cannot write {self._images_path}: {error}") from None


def write_manifest(
    directory: Path, camera: Camera, motion: Motion, source: str, shard_count: int
) -> Manifest:
    index_names = map(format_index_filename, range(shard_count))
    indexes = [(directory / name).read_bytes() for name in index_names]
    routes = [route for index in indexes for route in ShardIndex(**json.loads(index)).routes]
    if not routes:
        raise InputError(f"there are no routes to store in {directory}")
    checksums = tuple(map(zlib.crc32, indexes))
    manifest = Manifest(
        camera=camera,
        motion=motion,
        source=source,
        routes=len(routes),
        instructions=sum(len(route.instructions) for route in routes),
        frames=sum(len(route.actions) for route in routes),
        samples=sum(route.label_count * len(route.instructions) for route in routes),
        index_checksums=checksums,
        fingerprint=hash_dataset(camera, motion, checksums),
    )
    write_text_atomically(directory / MANIFEST_FILE, manifest.model_dump_json(indent=2))
    return manifest
