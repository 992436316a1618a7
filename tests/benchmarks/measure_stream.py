"""The stream layout's measurements that `adageo bench` does not take. Not a pytest test.

    python -m tests.benchmarks.measure_stream houses SCRATCH
    python -m tests.benchmarks.measure_stream arms SCRATCH LAYOUT SEED    # for each layout and seed
    python -m tests.benchmarks.measure_stream table SCRATCH
    python -m tests.benchmarks.measure_stream flat SIZE

`arms` keeps one core busy for 40 minutes, and resumes.
"""

import functools
import sys
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from adageo_jax.bench.full_state import fill_episode, wait_for_step
from adageo_jax.bench.sizes import create_benchmark_experiment
from adageo_jax.bench.spec import BenchmarkSpec
from adageo_jax.bench.step_benchmark import start_full_episode
from adageo_jax.bench.timing import generate_random_frames, measure_latency_ms
from adageo_jax.core.subprocesses import run_commands_concurrently
from adageo_jax.eval.report.intervals import compute_bootstrap_interval
from adageo_jax.policy.policy import Policy
from adageo_jax.workflows import demo
from tests.support.generated import read_result_rows

CONFIGS = {"window": "demo", "stream": "demo_stream"}
# Step counts with equal wall time in both layouts. A continuation takes half as long as "first".
STEPS = {
    "window": {"first": 4600, "expert": 2300, "dagger": 2300},
    "stream": {"first": 1560, "expert": 780, "dagger": 740, "third": 520},
}
SEEDS, ROLLOUT_COUNT = (0, 1), 1200
TEST_SEED, TEST_HOUSES = 2028, 84  # not used for tuning

run_commands = functools.partial(run_commands_concurrently, environment=demo.ENVIRONMENT)


def generate_data(work_directory):
    def build_houses_command(name, seed, train, unseen, routes, texts):
        sizes = "--train-houses", train, "--val-houses", unseen, "--routes", routes
        flags = "--seed", seed, *sizes, "--instructions", texts, *demo.ROUTES
        return ["houses", "--out", Path(work_directory, name), *flags]

    def build_collect_command(seed):
        source = "--data", Path(work_directory, f"houses{seed}"), "--split=train", "--config=demo"
        flags = "--image-format=png", f"--noise={demo.NOISE}", "--workers=1"
        return ["collect", "--out", Path(work_directory, f"data{seed}"), *source, *flags]

    sizes = demo.MAX_HOUSES, 1, demo.ROUTES_PER_HOUSE, demo.INSTRUCTIONS
    run_commands(
        build_houses_command(f"houses{seed}", seed, *sizes) for seed in demo.TRAINING_SEEDS
    )
    run_commands([build_houses_command("test", TEST_SEED, 1, TEST_HOUSES, demo.TEST_ROUTES, 1)])
    run_commands(map(build_collect_command, demo.TRAINING_SEEDS))


def train_arms(work_directory, layout, seed):
    """Trains an initial run, and two continuations that differ only in their data."""
    work_directory, seed, steps = Path(work_directory), int(seed), STEPS[layout]
    out, config = work_directory / f"{layout}{seed}", f"--config={CONFIGS[layout]}"
    data = [work_directory / f"data{data_seed}" for data_seed in demo.TRAINING_SEEDS]

    def run_and_evaluate(arm, *command):
        [result] = run_commands([[*command, config, "--out", out / arm]])
        test = "--data", work_directory / "test", "--split=val_unseen", "--out", out / f"{arm}_eval"
        run_commands([["eval", "--checkpoint", result["checkpoint"], *test]])
        return result["checkpoint"]

    def train_and_evaluate(arm, seed, *flags):
        overrides = f"--config.train.steps={steps[arm]}", f"--config.train.seed={seed}"
        return run_and_evaluate(arm, "train", "--data", *data, *overrides, *flags)

    seed *= 10  # the DAgger round uses the next seed
    first_result = train_and_evaluate("first", seed)
    train_and_evaluate("expert", seed + 1, "--init", first_result)
    dagger_settings = {"seed": seed, "dagger.rounds": 1, "dagger.episodes": ROLLOUT_COUNT}
    dagger_settings["dagger.steps"] = steps["dagger"]
    flags = [f"--config.train.{key}={value}" for key, value in dagger_settings.items()]
    flags += ["--data", work_directory / "houses2", "--split=train", "--image-format=png"]
    flags += ["--expert-data", *data]
    run_and_evaluate("dagger", "dagger", "--checkpoint", first_result, *flags)
    if "third" in steps:
        train_and_evaluate("third", seed)


def print_table(work_directory):
    """Prints success rates with intervals that resample routes, pooling both seeds' outcomes."""

    @functools.cache
    def read_outcomes(layout, arm):
        runs = (
            read_result_rows(Path(work_directory, f"{layout}{seed}", f"{arm}_eval"))
            for seed in SEEDS
        )
        outcomes = [{row["episode_id"]: row["success"] for row in rows} for rows in runs]
        return np.array([[run[key] for key in sorted(outcomes[0])] for run in outcomes])

    def print_row(name, values, *extra_columns):
        routes = np.indices(values.shape)[1].ravel()
        interval = 100 * np.array(compute_bootstrap_interval(values.ravel(), routes, None))
        seed_means = (100 * values.mean(axis=1)).round(1)
        print(
            name,
            values.shape,
            seed_means,
            f"{100 * values.mean():.1f}",
            interval.round(1),
            *extra_columns,
        )

    for layout, steps in STEPS.items():
        for arm in steps:
            run = "dagger/round1/run" if arm == "dagger" else arm
            seconds = [
                _estimate_training_seconds(Path(work_directory, f"{layout}{seed}", run))
                for seed in SEEDS
            ]
            print_row(f"{layout} {arm}", read_outcomes(layout, arm), "seconds:", seconds)
        print_row(
            f"{layout}, dagger - expert",
            read_outcomes(layout, "dagger") - read_outcomes(layout, "expert"),
        )
    for arm in STEPS["stream"]:
        baseline = read_outcomes("window", "first" if arm == "third" else arm)
        print_row(f"{arm}, stream - window", read_outcomes("stream", arm) - baseline)


def _estimate_training_seconds(run):
    """Uses the median step time, which excludes startup, compilation and pauses."""
    events = EventAccumulator(str(run / "logs")).Reload().Scalars("train/loss")
    times, steps = np.diff([(event.wall_time, event.step) for event in events], axis=0).T
    return round(np.median(times / steps) * events[-1].step)


def time_early_and_late_steps(size, rounds=2):
    """Alternates between early and late steps of an episode, with a full geometry cache."""
    overrides = {"train.layout": "stream", "max_steps": 2000}
    spec = BenchmarkSpec(create_benchmark_experiment(size, None, overrides), 40)
    camera, early_count = spec.experiment.camera, spec.count_warmup_frames(1)
    frames = generate_random_frames(camera.height, camera.width)
    policy = Policy.from_checkpoint(spec.checkpoint, spec.experiment.settings)
    episode, _ = start_full_episode(policy, spec, early_count, frames)
    for frame_count in [early_count, 1999, 1999, early_count] * int(rounds):
        fill_episode(episode, frame_count)
        latency_ms = measure_latency_ms(
            lambda: episode.step(next(frames)), lambda: wait_for_step(episode)
        )
        print(f"step {episode.steps}: {latency_ms:.0f} ms", flush=True)


if __name__ == "__main__":
    commands = {
        "houses": generate_data,
        "arms": train_arms,
        "table": print_table,
        "flat": time_early_and_late_steps,
    }
    commands[sys.argv[1]](*sys.argv[2:])
