"""Measures evaluation for `docs/measurements.md`. Not a pytest test.

python -m tests.benchmarks.measure_eval scale SCRATCH
python -m tests.benchmarks.measure_eval waiting SCRATCH HABITAT_PYTHON
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from adageo_jax.data.episodes import read_episodes, read_ground_truth
from adageo_jax.eval.evaluation import Evaluation, EvaluationRequest
from adageo_jax.eval.protocols import PROTOCOLS
from adageo_jax.policy import replica
from tests.support.agents import ScriptedPolicy, write_random_checkpoint

SPLIT = "val_unseen"


def run_and_measure(*arguments):
    """Runs `adageo`, and prints its time, and its resident memory at each quarter."""
    start, sizes = time.monotonic(), []
    command = [sys.executable, "-m", "adageo_jax", *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes.append(process.memory_info().rss // 2**20)
            time.sleep(0.05)
    assert process.returncode == 0, command
    quarters = [sizes[len(sizes) * quarter // 4] for quarter in (1, 2, 3)]
    print(f"{arguments[0]}: {time.monotonic() - start:.1f} s; MiB {quarters}, peak {max(sizes)}")


def measure_scaling(scratch):
    for count, instructions in (1839, 2), (18390, 20):
        data, run = scratch / f"houses{count}", scratch / f"run{count}"
        if not data.exists():
            sizes = "--train-houses=1", "--val-houses=46", "--routes=20"
            run_and_measure("houses", "--out", data, *sizes, f"--instructions={instructions}")
        print(count, "episodes")
        flags = "--agent=expert", "--split", SPLIT, "--limit", count
        run_and_measure("eval", "--data", data, "--out", run, *flags)
        run_and_measure("report", run, "--out", scratch / f"report{count}")


def measure_idle_time(scratch, habitat_python):
    data = scratch / "houses"
    run_and_measure("houses", "--out", data, "--instructions=1")
    episodes = read_episodes(data, SPLIT)
    truths = read_ground_truth(data, SPLIT, episodes)
    scripts = {e.instruction.instruction_text: truths[e.episode_id].actions for e in episodes}
    policy = ScriptedPolicy(scripts, seconds=0.04)
    policy.max_batch_size = 1  # as at the paper's size
    checkpoint = str(write_random_checkpoint(scratch / "weights"))
    policy.before_step, replica.load_replicas = lambda rgb: None, policy.load_replicas
    protocol_arguments = PROTOCOLS["r2r"], PROTOCOLS["r2r"].overrides
    for in_flight in None, 1:
        setup = data, SPLIT, scratch / f"run{in_flight}", *protocol_arguments, checkpoint
        result = Evaluation(
            EvaluationRequest(*setup, habitat_python=habitat_python, in_flight=in_flight)
        ).run()
        keys = "in_flight", "episodes", "sr", "policy_waiting", "steps_per_second"
        print({key: result[key] for key in keys})


if __name__ == "__main__":
    stage, scratch, *arguments = sys.argv[1:]
    Path(scratch).mkdir(exist_ok=True)
    {"scale": measure_scaling, "waiting": measure_idle_time}[stage](Path(scratch), *arguments)
