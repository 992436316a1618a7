"""Compares rollout throughput with another release's. Not a pytest test.

python -m tests.benchmarks.measure_rollouts OTHER_ADAGEO CHECKPOINT SCRATCH

Each command runs on 120 episodes (as many as the demo's test set has) and on 360. The difference
gives a rate that excludes imports, tracing and loading. Untimed runs fill the compilation cache.
"""

import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

SPLIT, EPISODE_COUNTS = "val_unseen", (120, 360)
HOUSE_FLAGS = "--seed=2027 --train-houses=1 --val-houses=60 --routes=6 --instructions=1"
ROUTE_FLAGS = "--fewest-rooms=2 --most-rooms=3 --shortest=5"


class Measurement(NamedTuple):
    step_count: int
    wall_seconds: float
    cpu_seconds: float


def run_command(executable, *arguments):
    """Returns the JSON result, and the wall and CPU seconds."""
    start_time = time.monotonic()
    start_cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [*executable, *map(str, arguments), "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu
    return json.loads(process.stdout), time.monotonic() - start_time, cpu_seconds


def read_rows(directory):
    return list(map(json.loads, (directory / "episodes.jsonl").read_text().splitlines()))


def measure_command(executable, arguments, output_directory, episode_count):
    shutil.rmtree(output_directory, ignore_errors=True)
    flags = "--out", output_directory, "--limit", episode_count
    result, wall_seconds, cpu_seconds = run_command(executable, *arguments, *flags)
    step_count = result.get("frames") or sum(row["steps"] for row in read_rows(output_directory))
    rate_text = f", reports {rate:.0f} steps/s" if (rate := result.get("steps_per_second")) else ""
    print(
        f"  {output_directory.name}: {step_count} steps, {wall_seconds:.1f} s, "
        f"{cpu_seconds:.1f} CPU s{rate_text}",
        flush=True,
    )
    return Measurement(step_count, wall_seconds, cpu_seconds)


def compare_rows(directory, other_directory):
    differing_keys, max_error = set(), 0.0
    for row, other in zip(read_rows(directory), read_rows(other_directory), strict=True):
        differing_keys |= {key for key in row if key != "logprobs" and row[key] != other[key]}
        if row["actions"] == other["actions"]:
            max_error = max(max_error, abs(np.subtract(row["logprobs"], other["logprobs"])).max())
    print(f"  differing keys: {sorted(differing_keys)}; logprobs differ by up to {max_error:.4f}")


def compare_shards(directory, other_directory):
    paths = sorted(directory.glob("[0-9]*"))
    equal_count = sum(p.read_bytes() == (other_directory / p.name).read_bytes() for p in paths)
    print(f"  {equal_count} of {len(paths)} shard files are identical")


def main(other_executable, checkpoint, scratch):
    executables = {"this": [sys.executable, "-m", "adageo_jax"], "other": [other_executable]}
    data = scratch / "houses"
    if not data.exists():
        flags = f"{HOUSE_FLAGS} {ROUTE_FLAGS}".split()
        run_command(executables["this"], "houses", "--out", data, *flags)
    source = "--checkpoint", checkpoint, "--data", data, "--split", SPLIT
    for command, flags, compare in (
        ("eval", [], compare_rows),
        ("collect", ["--image-format=png"], compare_shards),
    ):
        print(command)
        rates = {}
        for name, executable in executables.items():
            arguments, prefix = [command, *source, *flags], f"{command}_{name}"
            # This release's cache shapes depend on the episodes, so each count is compiled.
            for count in EPISODE_COUNTS if name == "this" else [1]:
                measure_command(executable, arguments, scratch / f"{prefix}_warmup", count)
            small, large = (
                measure_command(executable, arguments, scratch / f"{prefix}_{count}", count)
                for count in EPISODE_COUNTS
            )
            step_count, *seconds = np.subtract(large, small)
            rates[name] = np.array([*(step_count / seconds), large.step_count / large.wall_seconds])
        wall_ratio, cpu_ratio, total_ratio = rates["this"] / rates["other"]
        print(
            f"  {rates['this'][0]:.0f} against {rates['other'][0]:.0f} steps/s: {wall_ratio:.2f}x "
            f"({cpu_ratio:.2f}x by CPU time; {total_ratio:.2f}x with startup)"
        )
        compare(*(scratch / f"{command}_{name}_{EPISODE_COUNTS[1]}" for name in executables))


if __name__ == "__main__":
    other_executable, checkpoint, scratch = sys.argv[1:]
    Path(scratch).mkdir(parents=True, exist_ok=True)
    main(other_executable, checkpoint, Path(scratch))
