"""Locks an output directory, and checks that a resumed run has the same config."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etils import epath

from adageo_jax.core import file_io
from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import flatten_mapping


@contextlib.contextmanager
def lock_output_directory(
    config_path: epath.PathLike,
    run_config: Mapping[str, Any],
    is_primary_host: bool = True,
    defaults: Mapping[str, Any] | None = None,
    migrate: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> Iterator[None]:
    """Rejects a directory that another process has locked, or that holds another `run_config`.

    `run_config` is the JSON that determines the content; the primary host stores it at
    `config_path`. `defaults` fill in the keys that an earlier release did not store. `migrate`
    converts a stored config of an earlier format; if the result matches, `run_config` replaces it.
    """
    path = epath.Path(config_path)
    directory = path.parent
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} already exists and is not a directory; choose another")
    with contextlib.ExitStack() as stack:
        if is_primary_host and not file_io.is_remote_path(directory):
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            _acquire_lock(descriptor, directory)
        names = {entry.name for entry in directory.iterdir()} if directory.exists() else set()
        is_current = False
        if path.name in names:
            stored = file_io.read_json(path)
            new_config = migrate(dict(stored)) if migrate and isinstance(stored, dict) else stored
            validate_run_config(directory, new_config, run_config, defaults)
            is_current = new_config == stored
        elif names - {file_io.format_temporary_name(path.name)}:
            file_io.validate_output_directory(directory)  # raises: the directory is not empty
        if is_primary_host and not is_current:
            file_io.write_text_atomically(path, json.dumps(run_config, indent=2))
        yield


def validate_run_config(
    output_directory: epath.PathLike,
    stored_config: Any,
    expected_config: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
) -> None:
    new_values, default_values = _flatten_as_json(expected_config), _flatten_as_json(defaults or {})
    stored = {key: default_values[key] for key in new_values if key in default_values}
    if isinstance(stored_config, dict):
        stored.update(flatten_mapping(stored_config))
    changes = []
    for key in new_values | stored:
        if stored.get(key) != new_values.get(key):
            changes.append(f"{key} was {stored.get(key)}, and is now {new_values.get(key)}")
    if changes:
        raise InputError(
            f"{output_directory} was made by another command ({'; '.join(changes[:3])}); "
            "restore those values to resume it, or choose another --out"
        )


def _flatten_as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    return dict(flatten_mapping(json.loads(json.dumps(config))))


def _acquire_lock(descriptor: int, directory: epath.Path) -> None:
    """Takes an exclusive flock, which is released when `descriptor` closes, even on SIGKILL."""
    with contextlib.suppress(OSError):  # some cluster file systems do not support flock
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another command is writing to {directory}") from None
