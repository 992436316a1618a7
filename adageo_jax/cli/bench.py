"""`adageo bench`: time this package and a PyTorch baseline, on random weights."""

import argparse
import importlib.util
import json
import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adageo_jax.bench.results import compare_results
from adageo_jax.bench.results import format_result as format_result
from adageo_jax.bench.sizes import create_benchmark_experiment
from adageo_jax.cli import arguments
from adageo_jax.cli.arguments import add_shared_arguments, format_flag_name, validate_counts
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.core import memory_usage
from adageo_jax.core.errors import InputError, RunError
from adageo_jax.core.subprocesses import run_commands_concurrently
from adageo_jax.settings import MAX_INSTRUCTION_TOKENS

if TYPE_CHECKING:
    from adageo_jax.bench.spec import BenchmarkSpec

logger = logging.getLogger(__name__)

COUNT_FLAGS = {
    "cycles": "8-step cycles of the window to time",
    "baseline_steps": "steps of the baseline to time",
    "passes": "training microbatches to time on each side",
}
TRAINING_LAYERS = 8  # the full model and its optimizer state do not fit one device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", choices=["step", "train", "eval"])
    add("--size", choices=["paper", "medium", "small"], default="small", help="(default: small)")
    add("--side", choices=["ours", "baseline"], help="run only this implementation")
    add(
        "--layers",
        type=int,
        metavar="N",
        help="decoder layers; the towers, the KV cache and the vocabulary scale with them "
        f"(default: 32 for the paper's step and evaluation, and otherwise {TRAINING_LAYERS})",
    )
    for name, description in COUNT_FLAGS.items():
        help_text = f"{description} (default: by device and size)"
        add(format_flag_name(name), type=int, metavar="N", help=help_text)
    add_shared_arguments(parser, "instruction_tokens")
    add("--cold", action="store_true", help="disable the persistent compilation cache")
    add_shared_arguments(parser, "habitat_python", help="eval: the interpreter that runs Habitat")
    add("--in-flight", type=int, metavar="N", help="eval: concurrent episodes (default: what fits)")
    add("--workload", type=Path, help=argparse.SUPPRESS)  # set for the baseline subprocess
    add_config_arguments(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    counts = {name: getattr(args, name) for name in COUNT_FLAGS}
    if args.workload:
        from adageo_jax.bench import baseline
        from adageo_jax.bench.workload import Workload

        workload = Workload.parse(json.loads(args.workload.read_text()), args.workload)
        return baseline.run_baseline(args.job, workload, args.size, counts)

    validate_counts(args, *COUNT_FLAGS, maximum=10**4)
    validate_counts(args, "in_flight", maximum=32)
    validate_counts(args, "instruction_tokens", maximum=MAX_INSTRUCTION_TOKENS)
    layer_count = TRAINING_LAYERS if args.layers is None and args.job == "train" else args.layers
    overrides = parse_config_overrides(args, training=True)
    experiment = create_benchmark_experiment(args.size, layer_count, overrides)
    from adageo_jax.bench.spec import BenchmarkSpec

    benchmark = BenchmarkSpec(experiment, args.instruction_tokens)
    result: dict[str, Any] = {"job": args.job, "size": args.size, **benchmark.summarize()}

    jax_metrics = baseline_metrics = None
    if args.side != "ours" and (reason := _check_baseline_support(args.job, benchmark)):
        if args.side:
            raise InputError(reason)
        logger.info("%s; timing ours alone", reason)
        args.side = "ours"
    if args.side == "ours":
        jax_metrics = _time_ours(args, benchmark, counts)
    else:
        workload = benchmark.create_workload()
        command = ["bench", args.job, *arguments.format_flags(args, ["job", "side"])]
        if not args.side:  # time JAX in a subprocess, to free its memory before the baseline runs
            jax_metrics = run_commands_concurrently([[*command, "--side=ours"]])[0]["ours"]
        try:
            baseline_metrics = _time_baseline(command, workload.model_dump_json(), jax_metrics)
        except RunError as error:
            if not jax_metrics:
                raise
            logger.error("the baseline failed: %s", error)
            result["ok"] = False
    return result | compare_results(jax_metrics, baseline_metrics)


def _check_baseline_support(job: str, benchmark: "BenchmarkSpec") -> str | None:
    training = benchmark.experiment.train
    if job == "eval":
        return "evaluation has no baseline"
    if job == "train" and (training.lora.rank or training.vision_blocks):
        return "the baseline trains only as the paper does, with no LoRA and frozen vision blocks"
    if not importlib.util.find_spec("torch"):
        return "the baseline needs PyTorch (the `torch` extra)"
    return None


def _time_ours(
    args: argparse.Namespace, benchmark: "BenchmarkSpec", counts: dict[str, int | None]
) -> dict[str, Any]:
    memory_fraction = 0.92 if args.job == "train" else memory_usage.HABITAT_MEMORY_FRACTION
    memory_usage.reserve_device_memory(memory_fraction)
    import jax

    from adageo_jax.bench.timing import TimingConfig

    if args.cold:
        jax.config.update("jax_enable_compilation_cache", False)
    config = TimingConfig.from_platform(jax.default_backend(), args.size, **counts)
    if args.job == "step":
        from adageo_jax.bench.step_benchmark import time_steps

        return time_steps(benchmark, config)
    if args.job == "train":
        from adageo_jax.bench.train_benchmark import time_training

        return time_training(benchmark, config)
    from adageo_jax.bench.eval_benchmark import time_evaluation

    return time_evaluation(benchmark, config, args.habitat_python, args.in_flight)


def _time_baseline(
    command: list[str], workload: str, ours: dict[str, Any] | None
) -> dict[str, Any]:
    environment = {"CUDA_VISIBLE_DEVICES": ""} if ours and ours["platform"] == "cpu" else {}
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "workload.json")).write_text(workload)
        return run_commands_concurrently([[*command, f"--workload={path}"]], environment)[0]
