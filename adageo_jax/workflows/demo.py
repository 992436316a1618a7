"""The end-to-end pipeline: generate houses, collect, train, and evaluate in unseen houses.

Each stage is an `adageo` command in a separate process, logged when it starts.
"""

import contextlib
import dataclasses
import functools
import gzip
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json
from adageo_jax.core.output_directory import lock_output_directory
from adageo_jax.core.subprocesses import run_commands_concurrently
from adageo_jax.data.episodes import get_split_path, read_episodes
from adageo_jax.sim.scenes import check_scenes, find_scene_directory
from adageo_jax.train.config import Experiment

FORMAT_VERSION = 1
ROUTES = ("--fewest-rooms", 2, "--most-rooms", 3, "--shortest", 5)
# The test set was fixed before any tuning, and tuning used other seeds.
TEST_SEED, TEST_HOUSES, TEST_ROUTES = 2027, 20, 6
TRAINING_SEEDS = (2, 3)  # two datasets, generated concurrently
ROUTES_PER_HOUSE, INSTRUCTIONS, WINDOWS_PER_ROUTE, NOISE = 36, 3, 18, 0.1
MAX_HOUSES = 280  # per dataset; a longer run takes more epochs
NO_INSTRUCTION = "Go."
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # commands share a GPU
    # A small model runs faster on one CPU thread, and if glibc does not release freed memory.
    "PJRT_NPROC": "1",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**31),
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
}

_run_stages = functools.partial(run_commands_concurrently, environment=ENVIRONMENT)


@dataclasses.dataclass
class Demo:
    output_directory: Path
    experiment: Experiment
    config_flags: Sequence[str]  # the flags that reproduce `experiment` in a child command
    uses_instructions: bool

    def __post_init__(self) -> None:
        training = self.experiment.train
        if training.steps is None or not training.supports_random_initialization:
            raise InputError(
                "the demo needs a config that starts from random weights and sets train.steps, "
                "such as `demo_stream`, `demo` or `small`"
            )
        self.step_count, self.stage_seconds = training.steps, dict[str, float]()

    def run(self, limit: int | None, habitat_python: str | None) -> dict[str, Any]:
        """Runs the pipeline, skipping the stages that an earlier attempt finished."""
        identity = {"format_version": FORMAT_VERSION, "instructed": self.uses_instructions}
        run_config = {**identity, "limit": limit, **self.experiment.run_config}
        config_path = self.output_directory / "demo.json"
        with lock_output_directory(config_path, run_config, defaults=Experiment().model_dump()):
            with self._time_stage("houses"):
                self._generate_houses(limit)
            with self._time_stage("collect"):
                datasets = self._collect_datasets()
            with self._time_stage("train"):
                checkpoint = self._train_policy(datasets)
            with self._time_stage("eval"):
                results = self._evaluate_policy(checkpoint, limit, habitat_python)
        return {
            **{key: results["eval"][key] for key in ("episodes", "sr", "spl", "os", "ne")},
            "sr_wrong_instruction": results["eval_wrong_instruction"]["sr"],
            "sr_habitat": results["eval_habitat"]["sr"] if habitat_python else None,
            "checkpoint": checkpoint,
            "seconds": self.stage_seconds,
            "out": str(self.output_directory),
        }

    def _generate_houses(self, limit: int | None) -> None:
        training = self.experiment.train
        samples_per_route = INSTRUCTIONS if training.is_stream_layout else WINDOWS_PER_ROUTE
        route_count = self.step_count * training.batch_size / samples_per_route
        house_count = math.ceil(route_count / (ROUTES_PER_HOUSE * len(TRAINING_SEEDS)))
        train_sizes = min(house_count, MAX_HOUSES), 1, ROUTES_PER_HOUSE, INSTRUCTIONS
        flag_values = {f"houses{seed}": (seed, *train_sizes) for seed in TRAINING_SEEDS}
        flag_values["test"] = TEST_SEED, 1, TEST_HOUSES, TEST_ROUTES, 1
        flag_names = "--seed", "--train-houses", "--val-houses", "--routes", "--instructions"
        commands = []
        for name, values in flag_values.items():
            directory = self.output_directory / name
            split, episode_limit = ("val_unseen", limit) if name == "test" else ("train", None)
            if _is_split_complete(directory, split, episode_limit):
                continue
            # Regeneration is deterministic. A killed `adageo houses` leaves a hidden directory.
            for path in [directory, *self.output_directory.glob(f".{name}.partial-*")]:
                shutil.rmtree(path, ignore_errors=True)
            flags = map("{}={}".format, flag_names, values)
            commands.append(["houses", "--out", directory, *ROUTES, *flags])
        _run_stages(commands)

    def _collect_datasets(self) -> list[Path]:
        datasets = [self.output_directory / f"data{seed}" for seed in TRAINING_SEEDS]
        worker_count = max(1, min(8, (os.cpu_count() or 1) // len(datasets)))
        flags = ["--image-format=png", f"--noise={NOISE}", f"--workers={worker_count}"]
        flags += [flag for flag in self.config_flags if not flag.startswith("--config.train.")]
        commands = []
        for seed, dataset in zip(TRAINING_SEEDS, datasets, strict=True):
            data = self.output_directory / f"houses{seed}"
            split = self._prepare_split(data, "train")
            commands.append(["collect", "--data", data, "--split", split, "--out", dataset, *flags])
        _run_stages(commands)
        return datasets

    def _train_policy(self, datasets: Sequence[Path]) -> str:
        command = ["train", "--data", *datasets, "--out", self.output_directory / "run"]
        [result] = _run_stages([[*command, *self.config_flags]])
        return result["checkpoint"]

    def _evaluate_policy(
        self, checkpoint: str, limit: int | None, habitat_python: str | None
    ) -> dict[str, dict[str, Any]]:
        data = self.output_directory / "test"
        split = self._prepare_split(data, "val_unseen")
        wrong_split = _write_derived_split(data, split, "wrong_instruction", _rotate_within_house)
        runs = {"eval": ["--split", split], "eval_wrong_instruction": ["--split", wrong_split]}
        if habitat_python:
            runs["eval_habitat"] = ["--split", split, "--habitat-python", habitat_python]
        command = ["eval", "--checkpoint", checkpoint, "--data", data]
        command += [] if limit is None else ["--limit", limit]
        # Finished runs are included, so that `eval` validates their weights, episodes and scenes.
        commands = [[*command, *runs[name], "--out", self.output_directory / name] for name in runs]
        return dict(zip(runs, _run_stages(commands), strict=True))

    def _prepare_split(self, data: Path, split: str) -> str:
        if self.uses_instructions:
            return split
        return _write_derived_split(data, split, "uninstructed", _mask_instructions)

    @contextlib.contextmanager
    def _time_stage(self, stage: str) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        self.stage_seconds[stage] = round(time.monotonic() - start_time, 1)


def _is_split_complete(directory: Path, split: str, limit: int | None) -> bool:
    try:
        check_scenes(find_scene_directory(directory), read_episodes(directory, split)[:limit], None)
        read_json(get_split_path(directory, split, "_gt.json.gz"))
    except InputError:
        return False
    return True


def _mask_instructions(texts: list[str]) -> list[str]:
    return [NO_INSTRUCTION] * len(texts)


def _rotate_within_house(texts: list[str]) -> list[str]:
    """Gives each episode the instruction of the next route in the same house."""
    return [texts[i - i % TEST_ROUTES + (i + 1) % TEST_ROUTES] for i in range(len(texts))]


def _write_derived_split(
    data: Path, split: str, name: str, transform: Callable[[list[str]], list[str]]
) -> str:
    content = read_json(get_split_path(data, split))
    instructions = [episode["instruction"] for episode in content["episodes"]]
    texts = transform([instruction["instruction_text"] for instruction in instructions])
    for instruction, text in zip(instructions, texts, strict=True):
        instruction["instruction_text"] = text
    (data / name).mkdir(exist_ok=True)
    get_split_path(data, name).write_bytes(gzip.compress(json.dumps(content).encode()))
    suffix = "_gt.json.gz"
    shutil.copy(get_split_path(data, split, suffix), get_split_path(data, name, suffix))
    return name
