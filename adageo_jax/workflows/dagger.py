"""DAgger: train on the expert's trajectories, and then, in rounds, on the policy's own as well.

Each stage is an `adageo` command in a separate process, and resumes independently.
"""

import dataclasses
import functools
import pprint
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adageo_jax.core.file_io import read_json, write_json, write_text_atomically
from adageo_jax.core.output_directory import lock_output_directory, validate_run_config
from adageo_jax.core.subprocesses import run_commands_concurrently
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.train.config import Experiment
from adageo_jax.workflows.dagger_inputs import DaggerInputs, read_optional_json

FORMAT_VERSION = 2  # format 1 identified the inputs by their paths
LOOP_FILE, RESULT_FILE = "dagger.json", "result.json"


def is_started_in_format_1(output_directory: Path) -> bool:
    stored = read_optional_json(output_directory / LOOP_FILE)
    return isinstance(stored, dict) and 1 in map(stored.get, ("format_version", "upgraded_from"))


@dataclasses.dataclass(frozen=True)
class DaggerLoop:
    output_directory: Path
    experiment: Experiment
    inputs: DaggerInputs
    # The camera keys that the user set. The other keys come from the policy's checkpoint.
    camera_overrides: Mapping[str, Any]
    is_upgraded: bool = False  # started in format 1, where rollouts use checkpoint settings

    def run(self) -> list[dict[str, Any]]:
        """Returns each round's result. Round 0 trains on expert data only."""
        dagger, input_identity = self.experiment.train.dagger, self.inputs.compute_identity()
        identity = {
            "format_version": FORMAT_VERSION,
            **({"upgraded_from": 1} if self.is_upgraded else {}),
            **self.experiment.run_config,
            "dagger": dagger.model_dump(exclude={"rounds"}),  # a resumed loop may add rounds
            **input_identity,
        }
        migrate = functools.partial(
            self.inputs.migrate_identity, identity=identity, output_directory=self.output_directory
        )
        rounds: list[dict[str, Any]] = []
        defaults, has_run_round = Experiment().model_dump(), False
        config_path = self.output_directory / LOOP_FILE
        with lock_output_directory(config_path, identity, defaults=defaults, migrate=migrate):
            for index in range(dagger.rounds + 1):
                if not (path := self._get_round_directory(index) / RESULT_FILE).exists():
                    if has_run_round:  # hours may have passed since the inputs were read
                        current_identity = self.inputs.compute_identity()
                        validate_run_config(self.output_directory, input_identity, current_identity)
                    path.parent.mkdir(exist_ok=True)
                    write_json(path, self._run_round(rounds) if index else self._run_first_round())
                    has_run_round = True
                rounds.append(self._read_result(index))
        return rounds

    def _read_result(self, round_index: int) -> dict[str, Any]:
        """Resolves paths against the current location of the loop and its inputs."""
        directory, init = self._get_round_directory(round_index), self.inputs.init
        result = read_json(directory / RESULT_FILE)
        if round_index == 0 and init and self.inputs.is_trained:
            checkpoint = str(init.directory)
        else:  # format 1 stored a path that included the output directory
            checkpoint = str(directory.joinpath(*Path(result["checkpoint"]).parts[-3:]))
        return result | {"data": self._get_datasets(round_index), "checkpoint": checkpoint}

    def _run_first_round(self) -> dict[str, Any]:
        init = self.inputs.init
        if not self.inputs.expert_data:
            settings = self.experiment.settings.model_dump()
            if not (init or self.is_upgraded):  # `collect` defaults to the benchmark's camera
                settings["camera"] = dict(self.camera_overrides)
            self._run_collect(0, settings)
        if self.inputs.is_trained:
            return {}
        flags = [f"--init={init.directory}"] if init else []
        return self._run_train(0, self._get_datasets(0), flags)

    def _run_round(self, earlier_rounds: Sequence[dict[str, Any]]) -> dict[str, Any]:
        training, index = self.experiment.train, len(earlier_rounds)
        dagger, seed = training.dagger, training.seed + index
        policy = earlier_rounds[-1]["checkpoint"]
        flags = [f"--checkpoint={policy}", f"--expert-share={dagger.expert_share}"]
        flags += [f"--seed={seed}", *([f"--sample={dagger.episodes}"] if dagger.episodes else [])]
        settings = {} if self.is_upgraded else self.experiment.settings.model_dump()
        self._run_collect(index, settings | {"camera": dict(self.camera_overrides)}, flags)

        expert_data = self._get_datasets(0)
        policy_data = [self._get_datasets(round_index)[0] for round_index in range(1, index + 1)]
        is_stream_layout = training.is_stream_layout
        weights = compute_dataset_weights(expert_data, 1 - dagger.data_share, is_stream_layout)
        weights += compute_dataset_weights(policy_data, dagger.data_share, is_stream_layout)
        flags = [f"--init={policy}", f"--config.train.seed={seed}", "--weights", *map(str, weights)]
        flags += [f"--config.train.steps={dagger.steps}"] if dagger.steps else []
        return self._run_train(index, [*expert_data, *policy_data], flags)

    def _run_collect(
        self, round_index: int, settings: Mapping[str, Any], flags: Sequence[str] = ()
    ) -> None:
        directory = self._get_round_directory(round_index)
        config = _write_config(directory / "collect_config.py", settings)
        options = [*self.inputs.get_collect_flags(), f"--config={config}", *flags]
        run_commands_concurrently([["collect", "--out", directory / "data", *options]])

    def _run_train(
        self, round_index: int, data: Sequence[str], flags: Sequence[str]
    ) -> dict[str, Any]:
        directory = self._get_round_directory(round_index)
        config = _write_config(directory / "train_config.py", self.experiment.model_dump())
        command = ["train", "--out", directory / "run", f"--config={config}", *flags]
        [result] = run_commands_concurrently([[*command, "--data", *data]])
        relative_path = Path(*Path(result["checkpoint"]).parts[-3:])  # run/checkpoints/STEP
        return {"checkpoint": str(relative_path), "figures": result["figures"]}

    def _get_datasets(self, round_index: int) -> list[str]:
        if round_index == 0 and self.inputs.expert_data:
            return list(self.inputs.expert_data)
        return [str(self._get_round_directory(round_index) / "data")]

    def _get_round_directory(self, round_index: int) -> Path:
        return self.output_directory / f"round{round_index}"


def compute_dataset_weights(datasets: Sequence[str], fraction: float, streams: bool) -> list[float]:
    """Returns weights that give `datasets` a `fraction` of the labels. Streams sample episodes."""
    manifests = [Trajectories(dataset).manifest for dataset in datasets]
    label_count = sum(manifest.samples for manifest in manifests)
    draw_counts = (manifest.instructions if streams else manifest.samples for manifest in manifests)
    return [fraction * count / label_count for count in draw_counts]


def _write_config(path: Path, values: Mapping[str, Any]) -> Path:
    """Writes resolved values for a stage, so that config edits do not affect a running loop."""
    write_text_atomically(path, f"def get_config():\n    return {pprint.pformat(values)}")
    return path
