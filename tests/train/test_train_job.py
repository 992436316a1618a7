"""The checks of `adageo train` before it loads weights: settings, dataset order and errors."""

import json
import subprocess
import sys

import pytest

from adageo_jax.data.trajectories import Trajectories
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.train import trainer
from adageo_jax.train.config import Experiment
from tests.support.training import build_train_arguments, write_random_dataset


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """Returns two dataset paths in descending order of fingerprint."""
    directory = tmp_path_factory.mktemp("datasets")
    paths = [write_random_dataset(directory / str(seed), 1, seed) for seed in range(2)]
    return sorted(paths, key=lambda path: Trajectories(path).fingerprint, reverse=True)


@pytest.fixture
def prepare_run(cli, monkeypatch):
    """Runs `adageo train` until it has written run.json, and returns its job and initializer."""
    calls = []

    def record_call(job, initializer):
        calls.append((job, initializer))
        with job.lock_directory(is_primary_host=True):
            return {}

    monkeypatch.setattr(trainer, "train_policy", record_call)

    def prepare(*flags):
        cli.json(*flags)
        return calls[-1]

    return prepare


def test_dataset_order_does_not_affect_job(datasets, tmp_path, prepare_run, cli):
    first, second = datasets
    results = [
        prepare_run(*build_train_arguments(first, tmp_path, "--data", second, "--weights", 1, 3)),
        prepare_run(*build_train_arguments(second, tmp_path, "--data", first, "--weights", 3, 1)),
    ]
    for job, _ in results:
        assert [dataset.directory.name for dataset in job.datasets] == [second.name, first.name]
        assert job.weights == [3, 1]
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == 2
    swapped_weights = build_train_arguments(second, tmp_path, "--data", first, "--weights", 1, 3)
    assert "weights" in cli.error(*swapped_weights)


def test_format_1_run_resumes_with_format_1_rules(datasets, tiny_checkpoint, tmp_path, prepare_run):
    checkpoint = Checkpoint(tiny_checkpoint)
    experiment = Experiment().override({"train.fusion": None})
    assert checkpoint.manifest.settings != experiment.settings
    stored_config = experiment.run_config | {
        "format_version": 1,
        "init": checkpoint.storage_fingerprint,
        "data": [Trajectories(path).fingerprint for path in datasets],
        "weights": None,
    }
    del stored_config["min_pixels"]  # 0.5.0 had no such setting
    (tmp_path / "run.json").write_text(json.dumps(stored_config))
    flags = "--init", tiny_checkpoint, "--config=lora", "--config=nav_900k", "--out", tmp_path
    for paths in (datasets, datasets[::-1]):
        job, _ = prepare_run("train", "--data", *paths, *flags, "--config.train.fusion=None")
        assert job.experiment == experiment
        assert [dataset.directory.name for dataset in job.datasets] == [
            path.name for path in datasets
        ]
    assert (tmp_path / "run.json").read_text() == json.dumps(stored_config)


def test_argument_errors_come_before_jax_is_imported(datasets, tmp_path, prepare_run):
    data, new_directory = datasets[0], tmp_path / "new"
    prepare_run(*build_train_arguments(data, tmp_path / "run"))
    cases = {
        "unknown setting": build_train_arguments(data, new_directory, batch=1),
        "does not exist": build_train_arguments(tmp_path / "missing", new_directory),
        "no checkpoint": build_train_arguments(data, new_directory, "--init", tmp_path / "missing"),
        "give --init": ["train", f"--data={data}", f"--out={new_directory}"],
        "--weights": build_train_arguments(data, new_directory, "--weights=nan"),
        "already exists": build_train_arguments(data, data),
        "train.seed": build_train_arguments(data, tmp_path / "run", seed=1),
    }
    hosts = ["--coordinator=127.0.0.1:1", "--processes=2", "--process-id=1"]
    program = f"""
import sys
from adageo_jax.cli.main import main

sys.modules["jax"] = None  # importing it now raises
for command in {list(cases.values())}:
    assert main(command + {hosts}) == 1
"""
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for expected_text, line in zip(cases, result.stderr.splitlines(), strict=True):
        assert expected_text in line
    assert not new_directory.exists()
