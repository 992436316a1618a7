"""Resolves the path that a user gives to the directory of one checkpoint."""

import logging
import re

from etils import epath

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import is_remote_path

logger = logging.getLogger(__name__)

MANIFEST_FILE = "adageo.json"
_RUN_ENTRIES = ("checkpoints", "state", "logs", "demo.json", "dagger.json")


def find_checkpoint_directory(path: epath.Path) -> epath.Path:
    """`path` is a checkpoint, or the output directory of `train`, `demo` or `dagger`."""
    if path.is_dir():
        if (path / MANIFEST_FILE).exists():
            return path
        if checkpoint := _find_latest_checkpoint(path):
            logger.info("using %s, the latest checkpoint of %s", checkpoint, path)
            return checkpoint
    raise InputError(_describe_invalid_path(path))


def _find_latest_checkpoint(directory: epath.Path) -> epath.Path | None:
    """The manifest is written last, so a checkpoint that has one is complete."""
    if (directory / MANIFEST_FILE).exists():
        return directory
    if directory.name == "checkpoints":
        candidates = _list_numbered_directories(directory, "")
    elif (directory / "dagger.json").exists():
        candidates = _list_numbered_directories(directory, "round")
    else:
        candidates = [directory / "checkpoints"]
        if (directory / "demo.json").exists() or re.fullmatch(r"round\d+", directory.name):
            candidates.append(directory / "run")
    checkpoints = (_find_latest_checkpoint(path) for path in candidates if path.is_dir())
    return next(filter(None, checkpoints), None)


def _list_numbered_directories(directory: epath.Path, prefix: str) -> list[epath.Path]:
    """Returns the entries named `prefix` plus an integer, in descending numeric order."""
    paths = (path for path in directory.iterdir() if re.fullmatch(rf"{prefix}\d+", path.name))
    return sorted(paths, key=lambda path: -int(path.name.removeprefix(prefix)))


def _describe_invalid_path(path: epath.Path) -> str:
    if not path.exists():
        return f"there is no checkpoint directory at {path}"
    for parent in () if is_remote_path(path) else path.parents:
        if (parent / MANIFEST_FILE).exists():
            return f"{path} is inside a checkpoint; give the checkpoint's directory, {parent}"
    if not path.is_dir():
        cause = "it is a file, and a checkpoint is a directory"
    elif path.name == "checkpoints" or any((path / name).exists() for name in _RUN_ENTRIES):
        return f"the training run in {path} has no complete checkpoint yet"
    else:
        cause = f"it has no {MANIFEST_FILE}"
    return (
        f"{path} is not a converted checkpoint: {cause} "
        "(PyTorch checkpoints go through `adageo convert` first)"
    )
