"""The saved training states that a run resumes from, for any model."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from etils import epath

from adageo_jax.core.errors import RunError
from adageo_jax.core.file_io import resolve_path
from adageo_jax.policy.commit_marker import clear_commit_marker

_RETAINED_STATE_COUNT = 2  # a training state is several times the size of a checkpoint

Tree = TypeVar("Tree")


class TrainStateStore:
    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._saved_step: int | None = None
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_RETAINED_STATE_COUNT,
            cleanup_tmp_directories=True,
            # Orbax would match hosts by their save count, but only host 0 writes checkpoints.
            async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
        )
        self._manager = ocp.CheckpointManager(resolve_path(directory) / "state", options=options)

    @property
    def is_saving(self) -> bool:
        return self._manager.is_saving_in_progress()

    def restore(self, target: Tree) -> tuple[int, Tree] | None:
        """The latest step and its state, in the shardings of `target`."""
        step = self._manager.latest_step()
        if step is None:
            return None
        try:
            state = self._manager.restore(step, args=ocp.args.StandardRestore(target))
        except Exception as error:  # Orbax raises no more specific exception type
            raise RunError(
                f"cannot resume from {self._manager.directory / str(step)}; if it is damaged, "
                f"delete it to resume from the previous save ({_format_error(error)})"
            ) from None
        return step, state

    def save(self, step: int, state: Any) -> None:
        """Starts an asynchronous save, and returns once `state` is copied to host memory."""
        self._manager.save(step, args=ocp.args.StandardSave(state), force=True)
        self._saved_step = step

    def wait(self) -> None:
        self._manager.wait_until_finished()
        if self._saved_step and jax.process_index() == 0:
            step_directory = self._manager.directory / str(self._saved_step)
            for directory in (step_directory, step_directory / "default"):  # Orbax's item name
                clear_commit_marker(directory)

    def close(self) -> None:
        self._manager.close()

    @contextlib.contextmanager
    def wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many exception types
            raise RunError(
                f"cannot save in {self._directory} (is the disk full?); earlier saves are intact, "
                f"and the same command resumes from the last ({_format_error(error)})"
            ) from None


def _format_error(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
