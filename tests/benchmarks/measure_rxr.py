"""Compares the language-only agent with random-heading on R2R's 11 val_unseen buildings.

python -m tests.benchmarks.measure_rxr GRAPHS R2R_val_unseen.json OUT

Two agents each train on half of the buildings and predict on the other half. OUT stores their
runs, so that the same command resumes.
"""

import json
import sys
from pathlib import Path

from adageo_jax.cli.main import main
from adageo_jax.core.file_io import read_json

TRAIN_STEP_COUNT = 600  # half of the buildings have only about 1,200 instructions


def run_rxr_command(*arguments):
    if status := main(["rxr", *map(str, arguments)]):
        sys.exit(status)


def measure_agents(graphs, annotations, output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    routes, trajectories = read_json(annotations), []
    scans = sorted({route["scan"] for route in routes})
    for half in 0, 1:
        subset = [route for route in routes if route["scan"] in scans[half::2]]
        (output_directory / f"half{half}.json").write_text(json.dumps(subset))
    for half in 0, 1:
        run_directory = output_directory / f"run{half}"
        predictions = output_directory / f"predictions{half}.json"
        train_split = "--graphs", graphs, "--annotations", output_directory / f"half{half}.json"
        test_split = "--graphs", graphs, "--annotations", output_directory / f"half{1 - half}.json"
        config_flags = "--config=small_r2r", f"--config.train.steps={TRAIN_STEP_COUNT}"
        run_rxr_command("train", *train_split, *config_flags, "--out", run_directory)
        if not predictions.exists():
            run_rxr_command("predict", *test_split, "--agent", run_directory, "--out", predictions)
        trajectories += read_json(predictions)
    (output_directory / "predictions.json").write_text(json.dumps(trajectories))
    full_split = "--graphs", graphs, "--annotations", annotations
    print("Language only, on each agent's held-out buildings:")
    run_rxr_command("score", *full_split, "--predictions", output_directory / "predictions.json")
    print("Random heading, then straight:")
    run_rxr_command("baseline", "random-heading", *full_split)


if __name__ == "__main__":
    measure_agents(*map(Path, sys.argv[1:]))
