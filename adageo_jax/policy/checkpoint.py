"""A checkpoint on disk: a manifest, the tokenizer and the weights.

JAX and Orbax are imported only when weights are read or written.
"""

import functools
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, Literal

import numpy as np
from etils import epath
from pydantic import Field, field_validator, model_validator

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json, resolve_path
from adageo_jax.core.fingerprint import get_cached_fingerprint, hash_json
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.models.config import NavigatorConfig
from adageo_jax.policy.checkpoint_search import MANIFEST_FILE as MANIFEST_FILE
from adageo_jax.policy.checkpoint_search import find_checkpoint_directory
from adageo_jax.policy.weight_fingerprint import hash_stored_weights, hash_weights
from adageo_jax.settings import MAX_PIXELS, Settings

FORMAT_VERSION: Final = 3  # 2 added `stream_frames`, and 3 added `weights_fingerprint`
TOKENIZER_FILE, WEIGHTS_DIRECTORY = "tokenizer.json", "weights"
MAX_STREAM_FRAMES = 256


class CheckpointMetadata(FrozenSchema):
    """A checkpoint's model configuration and default settings."""

    model: NavigatorConfig
    settings: Settings  # run defaults, including the training camera and motion
    min_pixels: int = Field(gt=0, le=MAX_PIXELS)  # smaller frames are enlarged
    # The stream layout's attention window, in frames. None selects the paper's window layout.
    stream_frames: int | None = Field(default=None, ge=1, le=MAX_STREAM_FRAMES)

    @model_validator(mode="before")
    @classmethod
    def _store_min_pixels_setting(cls, values: Any) -> Any:
        """The `min_pixels` setting of a conversion or a training run becomes the stored value."""
        settings = values.get("settings") if isinstance(values, dict) else None
        if not isinstance(settings, Settings) or settings.min_pixels is None:
            return values
        cleared_settings = settings.model_copy(update={"min_pixels": None})
        return values | {"settings": cleared_settings, "min_pixels": settings.min_pixels}

    @field_validator("settings")
    @classmethod
    def _reject_plugins(cls, settings: Settings) -> Settings:
        settings.validate_storable()
        return settings


class Manifest(CheckpointMetadata):
    format_version: Literal[1, 2, 3]
    checksums: dict[str, int]  # CRC-32 of `model`, and of each other file by its path
    weights_fingerprint: str | None = None


def write_checkpoint(
    directory: epath.PathLike,
    metadata: CheckpointMetadata,
    tokenizer: str,
    weights: Mapping[str, np.ndarray],
) -> None:
    """Writes into an existing empty directory. The manifest, written last, marks completion."""
    from adageo_jax.policy.weight_storage import save_weights

    root = epath.Path(directory)
    (root / TOKENIZER_FILE).write_text(tokenizer, encoding="utf-8")
    save_weights(resolve_path(root) / WEIGHTS_DIRECTORY, weights)
    model_checksum = _compute_json_checksum(metadata.model.model_dump())
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        checksums={"model": model_checksum, **_compute_checksums(root, sorted(_list_files(root)))},
        weights_fingerprint=hash_weights(weights, weights.__getitem__),
        **dict(metadata),
    )
    (root / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1) + "\n")


class Checkpoint:
    """Verifies the manifest and tokenizer on opening, and the weight files before their use."""

    def __init__(self, directory: epath.PathLike) -> None:
        """`directory` may also be a training run directory, which selects its latest checkpoint."""
        self.directory = root = find_checkpoint_directory(epath.Path(directory).expanduser())
        self._error_prefix = f"checkpoint {root} is corrupt"
        content = read_json(root / MANIFEST_FILE)
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"{root} has format version {version}; upgrade adageo-jax to read it")
        self.manifest = Manifest.parse(content, self._error_prefix)

        self._unverified_files = sorted(self.manifest.checksums.keys() - {"model", TOKENIZER_FILE})
        for name in [TOKENIZER_FILE, *self._unverified_files]:
            if not (root / name).is_file():
                raise InputError(f"{self._error_prefix}: {name} is missing")
        # Weight shapes cannot reveal a wrong head count, so `model` has its own checksum.
        self._verify_checksums({"model": _compute_json_checksum(content["model"])})
        self._verify_checksums(_compute_checksums(root, [TOKENIZER_FILE]))

    @functools.cached_property
    def fingerprint(self) -> int:
        """A content hash, equal for checkpoints that compute the same function."""
        manifest, camera = self.manifest, self.manifest.settings.camera
        weights_fingerprint = manifest.weights_fingerprint or get_cached_fingerprint(
            ["weights", manifest.checksums],
            lambda: hash_stored_weights(self._verify_weights_directory()),
        )
        content = {
            "weights": weights_fingerprint,
            "model": manifest.model.model_dump(exclude_defaults=True),
            "stream_frames": manifest.stream_frames,
            "tokenizer": self.read_tokenizer(),
            "frame_limits": [manifest.min_pixels, camera.width, camera.height],
        }
        return int(hash_json(content), 16) % 2**53  # a JSON number holds 53 bits exactly

    @property
    def storage_fingerprint(self) -> int:
        """A hash of the file checksums, as stored in runs and recordings of release 0.5.0."""
        return _compute_json_checksum(self.manifest.checksums)

    def read_tokenizer(self) -> str:
        return (self.directory / TOKENIZER_FILE).read_text(encoding="utf-8")

    def read_weights(self, abstract_weights: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the weights named in `abstract_weights`, on the host, in their stored dtypes."""
        from adageo_jax.policy.weight_storage import restore_weights

        return restore_weights(self._verify_weights_directory(), abstract_weights)

    def _verify_weights_directory(self) -> epath.Path:
        """Verifies checksums: Orbax misses bit flips, and logs excessively on truncated files."""
        self._verify_checksums(_compute_checksums(self.directory, self._unverified_files))
        self._unverified_files = []
        return resolve_path(self.directory) / WEIGHTS_DIRECTORY

    def _verify_checksums(self, checksums: Mapping[str, int]) -> None:
        for name, checksum in checksums.items():
            if checksum != self.manifest.checksums.get(name):
                raise InputError(f"{self._error_prefix}: {name} has changed since it was written")


def _list_files(root: epath.Path) -> Iterator[str]:
    for entry in root.iterdir():
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in _list_files(entry))
        else:
            yield entry.name


def _compute_checksums(root: epath.Path, files: Sequence[str]) -> dict[str, int]:
    def compute_checksum(name: str) -> int:
        checksum = 0
        with (root / name).open("rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
        return checksum

    with ThreadPoolExecutor() as pool:
        return dict(zip(files, pool.map(compute_checksum, files), strict=True))


def _compute_json_checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
