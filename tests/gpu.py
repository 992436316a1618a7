"""Runs every check that needs a GPU, within a time limit and with no network. See docs/bench.md.

It installs the package into a temporary directory, for the Python that runs it.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = {
    "parity": ["tests/policy/test_oracle.py", "tests/train/test_gradients.py", "-k", "not server"],
    "kernels": [
        *("tests/gpu_kernels.py", "tests/ops/test_kernels.py", "tests/ops/test_ops.py"),
        *("-k", "gpu_kernels or _kernels or device_kernel or fp8 or on_a_gpu or pillow"),
    ],
}
JAX_ONLY = "--side=ours"
BENCHMARKS = {
    "step": ["step"],
    "step_warm": ["step", JAX_ONLY],
    "stream": ["step", JAX_ONLY, "--config.train.layout=stream"],
    "fp8": ["step", JAX_ONLY, "--config.quantization=fp8"],
    "eval": ["eval"],
    "train": ["train"],
}
# The fraction of the time limit at which a part is stopped. Unused time goes to the next part.
DEADLINES = dict.fromkeys(TESTS, 0.35) | {
    "step": 0.55,
    "step_warm": 0.62,
    "stream": 0.7,
    "fp8": 0.78,
    "eval": 0.87,
    "train": 1.0,
}
SINGLE_ITERATION = "--cycles=1", "--passes=1", "--baseline-steps=1"
# Triton's kernels depend only on the head shapes, so a narrow model fills its cache.
NARROW_BASELINE = "--side=baseline", "--layers=8", "--config.train.sizes.decoder.width=256"


class CheckRunner:
    def __init__(self, output_directory, size, timeout_seconds, site_directory):
        self.output_directory, self.site_directory = output_directory, site_directory
        self.size = size
        self.start_time, self.timeout_seconds = time.monotonic(), timeout_seconds
        self.outcomes, self.lock = {}, threading.Lock()
        search_path = filter(None, [str(site_directory), os.environ.get("PYTHONPATH")])
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(search_path),
            "PYTHONUNBUFFERED": "1",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "false",
            # Empty, so that `step` measures a cold start and `step_warm` a warm one.
            "JAX_COMPILATION_CACHE_DIR": str(site_directory / "compilation_cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }

    def install_packages(self, wheel_directory):
        """Also copies the tests, because the repository root would shadow the installed package."""
        pip = "pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target"
        for packages in filter(None, [sorted(wheel_directory.glob("*.whl")), [ROOT]]):
            command = [sys.executable, "-m", *pip.split(), self.site_directory, "--no-compile"]
            subprocess.run([*command, *packages], env=self.environment, check=True)
        shutil.copytree(ROOT / "tests", self.site_directory / "tests", dirs_exist_ok=True)
        shutil.copy(ROOT / "pyproject.toml", self.site_directory)

    def run_tests(self, parts):
        """Runs the test parts and the slowest compilations concurrently; neither is timed."""
        pytest = "pytest", "-q", "-rP", "--tb=short", "--dist=worksteal"
        cpu_count = len(os.sched_getaffinity(0))
        worker_counts = {"parity": min(cpu_count // 2, 8), "kernels": min(cpu_count // 4, 4)}
        commands = {
            name: [*pytest, f"--numprocesses={worker_counts[name]}", *arguments]
            for name, arguments in TESTS.items()
            if name in parts
        }
        for job in {"step", "train"}.intersection(parts):
            commands[f"compiling the baseline's {job}"] = self.build_bench_command(
                job, *NARROW_BASELINE, *SINGLE_ITERATION
            )
        if "train" in parts:
            commands["compiling train"] = self.build_bench_command(
                "train", JAX_ONLY, *SINGLE_ITERATION
            )

        def run_sharing_device(name):
            variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            self.run_command(name, commands[name], DEADLINES["parity"], variables)

        with ThreadPoolExecutor(len(commands) or 1) as pool:
            list(pool.map(run_sharing_device, commands))

    def run_benchmark(self, name):
        command = self.build_bench_command(*BENCHMARKS[name])
        if output := self.run_command(name, command, DEADLINES[name], {}):
            (self.output_directory / f"{name}.json").write_text(output)
            times = {key: value for key, value in json.loads(output).items() if key.endswith("_ms")}
            print(name, times, flush=True)

    def build_bench_command(self, job, *flags):
        return ["adageo_jax", "bench", job, f"--size={self.size}", "--json", *flags]

    def run_command(self, name, arguments, deadline, variables):
        """Saves the outcome and the log. Returns the standard output if it ended in time."""
        start_time = time.monotonic()
        timeout = self.start_time + deadline * self.timeout_seconds - start_time
        with subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=self.site_directory,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        ) as process:
            try:
                output, log = process.communicate(timeout=max(0, timeout))
                status = "failed" if process.returncode else "passed"
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
                os.killpg(process.pid, signal.SIGKILL)
                if isinstance(error, KeyboardInterrupt):
                    raise
                (output, log), status = process.communicate(), "timed out"
        with self.lock:
            self.outcomes[name] = {
                "status": status,
                "seconds": round(time.monotonic() - start_time),
            }
            print(name, self.outcomes[name], flush=True)
            (self.output_directory / "checks.json").write_text(json.dumps(self.outcomes, indent=2))
            with (self.output_directory / "log.txt").open("a") as file:
                file.write(f"==== {name}: {status}\n{log}{output}\n")
        return "" if status == "timed out" else output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the directory for the results")
    parser.add_argument("--size", default="paper")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument(
        "--parts", nargs="+", choices=[*DEADLINES, "tests"], default=list(DEADLINES)
    )
    parser.add_argument("--wheels", type=Path, default=ROOT / ".whl", help="installed first")
    args = parser.parse_args()
    parts = {*args.parts, *(TESTS if "tests" in args.parts else ())} - {"tests"}
    args.out.mkdir(parents=True, exist_ok=True)
    for name in ("log.txt", "checks.json", *(f"{part}.json" for part in parts)):
        (args.out / name).unlink(missing_ok=True)

    with tempfile.TemporaryDirectory() as site_directory:
        runner = CheckRunner(args.out, args.size, 60 * args.minutes, Path(site_directory))
        runner.install_packages(args.wheels)
        runner.run_tests(parts)
        # A cold start includes the first-use checks, which the tests have passed.
        shutil.rmtree(
            Path(site_directory, "compilation_cache/verified_kernels"), ignore_errors=True
        )
        for name in BENCHMARKS:
            if name in parts:
                runner.run_benchmark(name)
    return any(runner.outcomes[part]["status"] != "passed" for part in parts)


if __name__ == "__main__":
    sys.exit(main())
