"""Asynchronous saving of a step: a checkpoint for inference, and the state to resume from."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from etils import epath

from adageo_jax.core.file_io import build_directory_atomically
from adageo_jax.policy.checkpoint import MANIFEST_FILE, write_checkpoint
from adageo_jax.train.initialization import ModelInitializer
from adageo_jax.train.parameters import ParameterPartition
from adageo_jax.train.sharding import compute_max_over_hosts, to_host
from adageo_jax.train.state_store import TrainStateStore
from adageo_jax.train.train_step import TrainState

logger = logging.getLogger(__name__)


class CheckpointSaver:
    """Saves checkpoints in the background, deleting old ones only after a new one is complete."""

    def __init__(
        self,
        output_directory: epath.Path,
        initializer: ModelInitializer,
        partition: ParameterPartition,
        initial_weights: Mapping[str, np.ndarray],
    ) -> None:
        """`initial_weights` supplies the frozen weights of each checkpoint."""
        self._directory = output_directory / "checkpoints"
        self._initializer, self._partition = initializer, partition
        self._is_primary_host = jax.process_index() == 0
        self._initial_weights = initial_weights if self._is_primary_host else {}
        self._store = TrainStateStore(output_directory)
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def get_checkpoint_path(self, step: int) -> epath.Path:
        return self._directory / str(step)

    def restore(self, target: TrainState) -> tuple[int, TrainState] | None:
        """The latest step and its state, in the shardings of `target`."""
        if not (restored_state := self._store.restore(target)):
            return None
        step, state = restored_state
        if compute_max_over_hosts(not (self.get_checkpoint_path(step) / MANIFEST_FILE).exists()):
            self._start_write(step, state)  # the run was killed after saving only the state
        return step, state

    def save(self, step: int, state: TrainState) -> None:
        """Starts an asynchronous save of `state`. A later call raises if the write fails."""
        self._wait_for_save()
        with self._store.wrap_errors():
            self._store.save(step, state)
            self._start_write(step, state)

    def raise_if_failed(self) -> None:
        """Raises the error of a failed background save, without waiting for a save in progress."""
        if self._pending_write and self._pending_write.done() and not self._store.is_saving:
            self._wait_for_save()

    def close(self) -> None:
        self._wait_for_save()
        self._executor.shutdown()
        self._store.close()

    def _wait_for_save(self) -> None:
        pending_write, self._pending_write = self._pending_write, None
        with self._store.wrap_errors():
            try:
                self._store.wait()
            finally:
                if pending_write:
                    pending_write.result()

    def _start_write(self, step: int, state: TrainState) -> None:
        # Every host takes part in each gather, but only the primary host keeps the result.
        host_weights = ((name, to_host(weight)) for name, weight in state.weights.items())
        trained = {name: weight for name, weight in host_weights if self._is_primary_host}
        if self._is_primary_host:
            self._pending_write = self._executor.submit(self._write_checkpoint, step, trained)

    def _write_checkpoint(self, step: int, trained: Mapping[str, np.ndarray]) -> None:
        path, initializer = self.get_checkpoint_path(step), self._initializer
        with build_directory_atomically(path, ".partial") as staging_path:
            weights = self._partition.get_checkpoint_weights(trained, self._initial_weights)
            write_checkpoint(staging_path, initializer.metadata, initializer.tokenizer, weights)
            if staging_path != path and path.exists():  # left by the run before it resumed
                _delete_checkpoint(path)
        logger.info("step %d: saved checkpoint %s", step, path)
        names = [entry.name for entry in self._directory.iterdir()]
        saved_steps = sorted(int(name) for name in names if name.isdecimal() and int(name) <= step)
        for old_step in saved_steps[: -self._partition.training.keep]:
            _delete_checkpoint(self.get_checkpoint_path(old_step))


def _delete_checkpoint(directory: epath.Path) -> None:
    """Deletes the manifest first, so that a partly deleted checkpoint cannot be opened."""
    (directory / MANIFEST_FILE).unlink(missing_ok=True)
    directory.rmtree()
