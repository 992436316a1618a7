"""`adageo train`: train a policy on trajectories, or resume a run."""

import argparse
import logging
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.core import memory_usage
from adageo_jax.train.distributed import get_cluster_options, join_cluster
from adageo_jax.train.job import RunDirectory, create_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    list_flag: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--data", required=True, metavar="DIR", help="datasets from `adageo collect`", **list_flag)
    add_shared_arguments(parser, "out", type=str)  # may be a bucket URL
    add_shared_arguments(parser, "init")
    help_text = "each dataset's fraction of a batch (default: one shuffled pass over them all)"
    add("--weights", type=float, metavar="W", help=help_text, **list_flag)
    help_text = "datasets to report a loss on"
    add("--validation", default=[], metavar="DIR", help=help_text, **list_flag)
    add_config_arguments(parser)
    add = parser.add_argument_group("multi-host training").add_argument
    add("--distributed", action="store_true", help="detect a SLURM, Open MPI or TPU pod cluster")
    add("--coordinator", metavar="HOST:PORT", help="in other clusters: the address of process 0")
    add("--processes", type=int, metavar="N", help="the process count")
    add("--process-id", type=int, metavar="I", help="this process's index, from 0")


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    cluster_options = get_cluster_options(
        args.distributed, args.coordinator, args.processes, args.process_id
    )
    directory = RunDirectory.open(args.out)
    if directory.format_version == 1 and args.config:
        args.config = args.config[-1:]  # format 1 applied only the last --config
    overrides = parse_config_overrides(args, training=True)
    job = create_job(directory, overrides, args.data, args.weights, args.validation, args.init)
    # This only validates --out. A new directory is created later, once every check has passed.
    is_primary_host = cluster_options is None or args.process_id == 0
    with job.lock_directory(is_primary_host and bool(directory.stored_config)):
        pass

    memory_usage.reserve_device_memory(0.92)
    filter_save_tracebacks()
    from adageo_jax.train.trainer import create_initializer, train_policy

    initializer = create_initializer(job)
    if cluster_options:
        join_cluster(cluster_options)
    return train_policy(job, initializer)


def filter_save_tracebacks() -> None:
    for library in ("absl", "asyncio"):  # on a failed save, these log a traceback per weight
        logging.getLogger(library).setLevel(logging.CRITICAL)


def format_result(result: dict[str, Any]) -> str:
    return f"{describe_training(result)}\nThe policy is {result['checkpoint']}"


def describe_training(result: dict[str, Any]) -> str:
    lines = (f"  {name:<36}{value:10.4g}" for name, value in result["figures"].items())
    heading = "Trained {trained_parameters:,} parameters for {steps} steps".format_map(result)
    return "\n".join([heading, *lines])
