"""`adageo plan`: estimate a config's per-device memory and FLOPs, without a device."""

import argparse
import contextlib
import logging
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments, validate_counts
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.settings import MAX_INSTRUCTION_TOKENS
from adageo_jax.train.config import Experiment

logger = logging.getLogger(__name__)

MAX_DEVICES = 1024
TPU_MIB = {"v5p": 95 * 10**9 // 2**20, "v6e": 32 * 10**9 // 2**20}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--job", choices=["train", "step"], default="train", help="(default: %(default)s)")
    help_text = "h100 compiles ahead of time; a TPU estimate sums array sizes"
    help_text += " (default: %(default)s)"
    add("--device", choices=["h100", *TPU_MIB], default="h100", type=str.lower, help=help_text)
    add("--devices", type=int, default=1, metavar="N", help="training devices (default: 1)")
    add_shared_arguments(parser, "checkpoint", help="use its model sizes instead of the config's")
    add_shared_arguments(parser, "instruction_tokens")
    add_config_arguments(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    validate_counts(args, "devices", maximum=MAX_DEVICES)
    validate_counts(args, "instruction_tokens", maximum=MAX_INSTRUCTION_TOKENS)
    checkpoint = Checkpoint(args.checkpoint) if args.checkpoint else None
    base_config = Experiment.from_checkpoint(checkpoint.manifest) if checkpoint else Experiment()
    experiment = base_config.override(parse_config_overrides(args, training=True))

    import jax

    from adageo_jax.bench.cost.spec import CostModelSpec
    from adageo_jax.bench.cost.step_cost import StepPlan
    from adageo_jax.bench.cost.train_cost import TrainingPlan
    from adageo_jax.ops.abstract_devices import MEMORY_BYTES, use_abstract_h100s
    from adageo_jax.ops.target import TPU, use_compilation_target
    from adageo_jax.train.sharding import create_abstract_mesh, create_device_mesh

    jax.config.update("jax_platforms", "cpu")  # allocates no GPU memory
    model_spec = CostModelSpec.from_experiment(experiment, checkpoint, args.instruction_tokens)

    with contextlib.ExitStack() as stack:
        mesh: Any
        if args.device in TPU_MIB:
            stack.enter_context(use_compilation_target(TPU))
            mesh, sharding = create_abstract_mesh(args.devices), None
        else:
            devices = stack.enter_context(use_abstract_h100s(args.devices))
            mesh = create_device_mesh(devices)
            sharding = jax.sharding.SingleDeviceSharding(devices[0])
            logger.info("compiling, which takes a few minutes at the paper's size")
        if args.job == "train":
            metrics = TrainingPlan(experiment, model_spec, mesh).compute_metrics()
        else:
            metrics = StepPlan(experiment, model_spec, sharding).compute_metrics()
    device_mib = TPU_MIB.get(args.device, MEMORY_BYTES // 2**20)
    hardware = {"device": args.device, "devices": args.devices, "device_mib": device_mib}
    return {"job": args.job, **hardware, **metrics}


def format_result(result: dict[str, Any]) -> str:
    rows = dict(result["resident_mib"])
    if working_mib := result.get("program_mib"):
        max_key = max(working_mib, key=working_mib.get)
        rows |= {f"working space ({max_key})": working_mib[max_key], "peak": result["peak_mib"]}
    else:
        rows["counted, without working space"] = result["counted_mib"]
    heading = "{job} on {devices} x {device}, in MiB of {device_mib:,} per device"
    lines = [heading.format_map(result), *(f"  {name:<34}{mib:8,}" for name, mib in rows.items())]
    lines.append("{tflop:.4g} TFLOP per {per}, with padding and recomputation".format_map(result))
    if launch_count := result.get("kernel_launches"):
        lines.append(f"{launch_count:,} kernel launches per step")
    return "\n".join(lines)
