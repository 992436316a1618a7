"""`adageo dagger`: train, roll out the policy, label its steps, and train again."""

import argparse
from pathlib import Path
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments, get_set_options, validate_counts
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import is_remote_path
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.policy.replica import require_trained_motion
from adageo_jax.train.config import Experiment
from adageo_jax.workflows.dagger import DaggerLoop, is_started_in_format_1
from adageo_jax.workflows.dagger_inputs import DaggerInputs

COLLECT_OPTIONS = "languages", "limit", "scenes", "habitat_python", "image_format", "workers"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "out", type=str)
    add = parser.add_argument
    help_text = "datasets from `adageo collect` (default: the split is collected first)"
    add("--expert-data", nargs="+", action="extend", default=[], metavar="DIR", help=help_text)
    group = parser.add_mutually_exclusive_group()
    add_shared_arguments(group, "init")
    add_shared_arguments(group, "checkpoint", help="a trained policy, to skip the first training")
    add_config_arguments(parser)
    collect_group = parser.add_argument_group("as in `adageo collect`")
    add_shared_arguments(collect_group, "data", "split", required=True)
    add_shared_arguments(collect_group, *COLLECT_OPTIONS)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    if is_remote_path(args.out):
        raise InputError(f"--out must be a local directory, not {args.out}")
    validate_counts(args, "workers")
    init = Checkpoint(args.checkpoint or args.init) if args.checkpoint or args.init else None
    is_upgraded = is_started_in_format_1(Path(args.out))
    if is_upgraded and args.config:
        args.config = args.config[-1:]  # format 1 applied only the last --config
    base = Experiment.from_checkpoint(init.manifest) if init and not is_upgraded else Experiment()
    experiment = base.override(parse_config_overrides(args, training=True))
    experiment.validate_storable()
    if init and args.checkpoint:
        if experiment.train.stream_frames != init.manifest.stream_frames:
            raise InputError(
                f"{init.directory} has another layout than the config: stream_frames="
                f"{init.manifest.stream_frames}, expected {experiment.train.stream_frames}; "
                "remove the layout from the config, or use --init to train for it"
            )
        require_trained_motion(init, experiment.settings, "omit `motion`", has_override_flag=False)
    if not init:
        experiment.train.validate_random_initialization()

    # A camera value equal to the base's, as in a copy of `paper`, is not an override.
    camera_overrides = {
        key: value
        for key, value in experiment.camera
        if getattr(args, f"config.camera.{key}", None) is not None
        or (value != getattr(base.camera, key) and not is_upgraded)
    }
    options = get_set_options(args, "data", "split", *COLLECT_OPTIONS)
    inputs = DaggerInputs(options, args.expert_data, init, is_trained=bool(args.checkpoint))
    rounds = DaggerLoop(Path(args.out), experiment, inputs, camera_overrides, is_upgraded).run()
    return {"out": args.out, "checkpoint": rounds[-1]["checkpoint"], "rounds": rounds}


def format_result(result: dict[str, Any]) -> str:
    lines = (f"  round {index}: {row['checkpoint']}" for index, row in enumerate(result["rounds"]))
    return "\n".join([*lines, "The policy is {checkpoint}".format_map(result)])
