"""A training run's inputs, opened and validated without importing JAX."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json
from adageo_jax.core.output_directory import lock_output_directory
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.train.config import Experiment

# The run directory's format. A run of format 1 keeps that format and its rules: settings
# override the defaults and not the checkpoint's, and the order of the datasets matters.
FORMAT_VERSION = 2
RUN_FILE = "run.json"


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: epath.Path
    stored_config: Mapping[str, Any]  # empty for a new run

    @classmethod
    def open(cls, path: epath.PathLike) -> "RunDirectory":
        """Opens a new or existing run directory without writing. Rejects any other content."""
        directory = epath.Path(path).expanduser()
        run_path = directory / RUN_FILE
        if not (directory.is_dir() and run_path.exists()):
            with lock_output_directory(run_path, {}, False):
                return cls(directory, {})
        stored_config = read_json(run_path)
        if not isinstance(stored_config, dict) or "train" not in stored_config:
            raise InputError(f"{run_path} was not written by `adageo train`; change --out")
        return cls(directory, stored_config)

    @property
    def format_version(self) -> int:
        return 1 if self.stored_config.get("format_version") == 1 else FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    experiment: Experiment
    directory: RunDirectory
    datasets: Sequence[Trajectories]
    weights: Sequence[float] | None  # each dataset's fraction of the samples
    validation_datasets: Sequence[Trajectories]
    init: Checkpoint | None

    def lock_directory(self, is_primary_host: bool) -> contextlib.AbstractContextManager[None]:
        """Locks the run directory on the primary host. Rejects a run with a different config."""
        version, init = self.directory.format_version, self.init
        run_config = {
            "format_version": version,
            **self.experiment.run_config,
            "init": init and (init.storage_fingerprint if version == 1 else init.fingerprint),
            "data": [dataset.fingerprint for dataset in self.datasets],
            "weights": self.weights,
        }
        run_path, defaults = self.directory.path / RUN_FILE, Experiment().model_dump()
        return lock_output_directory(run_path, run_config, is_primary_host, defaults)


def create_job(
    directory: RunDirectory,
    overrides: Mapping[str, Any],
    data_paths: Sequence[epath.PathLike],
    weights: Sequence[float] | None = None,
    validation_paths: Sequence[epath.PathLike] = (),
    init_path: epath.PathLike | None = None,
) -> TrainingJob:
    """Validates the arguments, cheapest check first, and opens the datasets and checkpoint."""
    experiment = Experiment().override(overrides)
    experiment.validate_storable()
    if weights and (len(weights) != len(data_paths) or not all(0 < w < math.inf for w in weights)):
        raise InputError(
            f"--weights needs a positive number for each of {len(data_paths)} datasets, "
            f"but got {list(weights)}"
        )
    datasets = list(map(Trajectories, data_paths))
    validation_datasets = list(map(Trajectories, validation_paths))
    init = Checkpoint(init_path) if init_path else None
    if init is None:
        experiment.train.validate_random_initialization()
    if directory.format_version > 1:
        if init:
            experiment = Experiment.from_checkpoint(init.manifest).override(overrides)
        validation_datasets.sort(key=lambda dataset: dataset.fingerprint)

    _validate_motion(experiment, [*datasets, *validation_datasets])
    order = _sort_datasets([dataset.fingerprint for dataset in datasets], weights, directory)
    datasets = [datasets[index] for index in order]
    weights = [weights[index] for index in order] if weights else None
    return TrainingJob(experiment, directory, datasets, weights, validation_datasets, init)


def _sort_datasets(
    fingerprints: list[Any], weights: Sequence[float] | None, directory: RunDirectory
) -> list[int]:
    """Returns the dataset order: sorted by fingerprint, or the stored order for format 1."""
    indices = list(range(len(fingerprints)))
    if directory.format_version > 1:
        return sorted(indices, key=lambda i: (fingerprints[i], weights[i] if weights else 0))
    stored_fingerprints = directory.stored_config.get("data", [])
    if stored_fingerprints == fingerprints or set(stored_fingerprints) != set(fingerprints):
        return indices
    return sorted(indices, key=lambda index: stored_fingerprints.index(fingerprints[index]))


def _validate_motion(experiment: Experiment, datasets: Sequence[Trajectories]) -> None:
    first = datasets[0]
    for dataset in datasets:
        if dataset.motion != first.motion:
            raise InputError(
                f"cannot mix motions: {first.directory} has {first.motion}, "
                f"but {dataset.directory} has {dataset.motion}"
            )
    if first.motion != experiment.motion:
        flags = " ".join(f"--config.motion.{key}={value:g}" for key, value in first.motion)
        raise InputError(
            f"the config has {experiment.motion}, but {first.directory} has {first.motion}; "
            f"to train for that motion, give {flags}"
        )
