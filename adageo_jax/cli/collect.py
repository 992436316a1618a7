"""`adageo collect`: render expert trajectories, or import recorded ones, for training."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adageo_jax.cli import arguments
from adageo_jax.cli.arguments import add_shared_arguments, get_set_options
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.collect.collector import COMMAND_FILE, collect
from adageo_jax.collect.plan import CollectionPlan
from adageo_jax.collect.rendering import plan_rendering
from adageo_jax.collect.resuming import is_legacy_run
from adageo_jax.collect.rollouts import Learner
from adageo_jax.core import file_io, memory_usage
from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.data.camera_fit import validate_hfov
from adageo_jax.data.episodes import Episode, get_default_role, read_episodes
from adageo_jax.data.languages import parse_list
from adageo_jax.eval.protocols import PROTOCOLS, detect_benchmark
from adageo_jax.policy import replica
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.rollout.agent import BatchAgent
from adageo_jax.rollout.controllers import DEFAULT_EXPERT_PROBABILITY
from adageo_jax.rollout.errors import exit_without_busy_workers
from adageo_jax.settings import Settings

SPLIT_OPTIONS = ("data", "split", "languages")
SIMULATOR_OPTIONS = ("scenes", "habitat_python", "noise", "seed", "sample")
LEARNER_OPTIONS = ("checkpoint", "expert_share")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "out", type=str)  # Path would collapse a bucket URL's "//"
    add_shared_arguments(parser, *SPLIT_OPTIONS, "limit")
    help_text = "processes, each with one simulator (default: one for each core, up to 8); "
    help_text += "--checkpoint runs batches of episodes in one process instead"
    add_shared_arguments(parser, "workers", help=help_text)
    image_format_help = "png is lossless (default: jpeg, but imported frames lose no quality)"
    add_shared_arguments(parser, "image_format", help=image_format_help)
    add_config_arguments(parser)

    rendering_group = parser.add_argument_group("rendering")
    add_shared_arguments(rendering_group, "scenes", "habitat_python")
    add = rendering_group.add_argument
    add("--noise", type=float, metavar="P", help="the probability of a random move at each step")
    help_text = "DAgger: this policy acts; the expert labels"
    add_shared_arguments(rendering_group, "checkpoint", help=help_text)
    help_text = "DAgger: the probability that a step executes the expert's action"
    help_text += f" (default: {DEFAULT_EXPERT_PROBABILITY})"
    add("--expert-share", type=float, metavar="P", help=help_text)
    add("--sample", type=int, metavar="N", help="use N random episodes")
    add_shared_arguments(rendering_group, "seed")

    import_group = parser.add_argument_group("importing")
    hfov_help = "the frames' horizontal field of view, to reproject them to the config's camera"
    add_shared_arguments(import_group, "hfov", help=hfov_help)
    add = import_group.add_mutually_exclusive_group().add_argument
    add("--janusvln", type=Path, metavar="DIR", help="a directory for each episode of --split")
    add("--streamvln", type=Path, metavar="DIR", help="holds annotations*.json, or is such a file")
    add("--recordings", type=Path, metavar="DIR", help="your own, or from `serve --record`")


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    if file_io.is_remote_path(args.out):
        raise InputError(f"--out must be a local directory; copy it to {args.out} afterwards")
    arguments.validate_counts(args, "workers", "limit", "sample")
    stored_command = _read_stored_command(Path(args.out))
    is_import = args.janusvln or args.streamvln or args.recordings
    plan = (_plan_import if is_import else _plan_rendering)(args, stored_command)
    with exit_without_busy_workers():
        return collect(Path(args.out), plan, args.workers or min(os.cpu_count() or 1, 8))


def format_result(result: dict[str, Any]) -> str:
    camera = "  camera: {width}x{height}, {hfov:g} degrees wide, {elevation:g} m high"
    lines = [
        "{out} holds {routes:,} routes, {frames:,} frames, {instructions:,} instructions "
        "and {samples:,} samples".format_map(result),
        camera.format_map(result["camera"]),
        "  motion: steps of {forward:g} m, turns of {turn:g} degrees".format_map(result["motion"]),
    ]
    for key, label in (("followed", "left to the path follower"), ("dropped", "dropped")):
        for reason, count in result[key].items():
            lines.append(f"  {label}: {count:,} of {result['episodes']:,} episodes, with {reason}")
    return "\n".join(lines)


def _read_stored_command(output_directory: Path) -> dict[str, Any]:
    """Returns the `command.json` of the run to resume, or an empty dict for a new run."""
    if (path := output_directory / COMMAND_FILE).exists():
        return command if isinstance(command := file_io.read_json(path), dict) else {}
    if not (output_directory / file_io.format_temporary_name(COMMAND_FILE)).exists():
        file_io.validate_output_directory(output_directory)
    return {}


def _parse_overrides(args: argparse.Namespace, stored_command: dict[str, Any]) -> dict[str, Any]:
    """A run started by release 0.5.0 keeps its stored settings and applies only the last config."""
    if not (args.config and stored_command and is_legacy_run(Path(args.out))):
        return parse_config_overrides(args)
    last_config = argparse.Namespace(**vars(args) | {"config": args.config[-1:]})
    stored_settings = stored_command.get("settings", {})
    return dict(flatten_mapping(stored_settings)) | parse_config_overrides(last_config)


def _resolve_settings(
    args: argparse.Namespace, episodes: list[Episode] | None, stored_command: dict[str, Any]
) -> Settings:
    """Applies the benchmark protocol's camera and motion, then each config, then the flags."""
    overrides = _parse_overrides(args, stored_command)
    settings = Settings().override(overrides)
    benchmark = episodes and (
        "rxr" if get_default_role(args.data, args.split) else detect_benchmark(episodes)
    )
    # Release 0.5.0 applied no protocol, so its runs resume with their stored field of view.
    if not benchmark or stored_command.get("camera", {}).get("hfov") == settings.camera.hfov:
        return settings
    return Settings().override(PROTOCOLS[benchmark].overrides | overrides)


def _load_learner(args: argparse.Namespace, overrides: dict[str, Any]) -> tuple[Settings, Learner]:
    probability = DEFAULT_EXPERT_PROBABILITY if args.expert_share is None else args.expert_share
    if not 0 <= probability <= 1:
        raise InputError(f"--expert-share must be from 0 to 1, not {probability}")
    if args.noise:
        raise InputError("--noise cannot be used with --checkpoint")
    memory_usage.reserve_device_memory(memory_usage.HABITAT_MEMORY_FRACTION)
    checkpoint = Checkpoint(args.checkpoint)
    settings = checkpoint.manifest.settings.override(overrides)
    settings.validate_storable()
    replica.require_trained_motion(checkpoint, settings, "set no `motion`", has_override_flag=False)

    def create_agents(
        instructions: list[str], pending_count: int
    ) -> Sequence[tuple[BatchAgent, int]]:
        import jax

        devices = jax.local_devices()
        replicas = replica.load_replicas(checkpoint, settings, devices[:pending_count])
        uses_habitat = bool(args.habitat_python)
        plan = replica.plan_batches(replicas, instructions, len(devices), None, uses_habitat)
        return replica.create_agents(replicas, plan, pending_count)

    fingerprint, storage_fingerprint = checkpoint.fingerprint, checkpoint.storage_fingerprint
    return settings, Learner(create_agents, fingerprint, probability, storage_fingerprint)


def _plan_rendering(args: argparse.Namespace, stored_command: dict[str, Any]) -> CollectionPlan:
    if args.hfov is not None:
        raise InputError("--hfov describes imported frames; to render, set --config.camera.hfov")
    if args.expert_share is not None and not args.checkpoint:
        raise InputError("--expert-share needs --checkpoint")
    options = _read_split_options(args) | get_set_options(args, *SIMULATOR_OPTIONS, "image_format")
    if args.checkpoint:
        settings, options["pupil"] = _load_learner(args, _parse_overrides(args, stored_command))
    else:
        settings = _resolve_settings(args, options["split_episodes"], stored_command)
    return plan_rendering(settings=settings, **options)


def _plan_import(args: argparse.Namespace, stored_command: dict[str, Any]) -> CollectionPlan:
    from adageo_jax.collect.external_datasets import read_janusvln, read_streamvln
    from adageo_jax.collect.importing import HFOV_OPTION, plan_import
    from adageo_jax.collect.recordings import read_recordings

    [(kind, directory)] = get_set_options(args, "janusvln", "streamvln", "recordings").items()
    denied_options = *SIMULATOR_OPTIONS, *LEARNER_OPTIONS, *(() if args.janusvln else SPLIT_OPTIONS)
    for name in get_set_options(args, *denied_options):
        raise InputError(f"{arguments.format_flag_name(name)} cannot be used with --{kind}")
    hfov = validate_hfov(args.hfov)
    options = _read_split_options(args) if args.janusvln else {}
    settings = _resolve_settings(args, options.get("split_episodes"), stored_command)
    if args.janusvln:
        sources = read_janusvln(directory, motion=settings.motion, **options)
    else:
        sources = (read_streamvln if args.streamvln else read_recordings)(directory, args.limit)
    keep_size = bool(stored_command) and HFOV_OPTION not in stored_command and hfov is None
    origin = f"imported with --{kind}"
    return plan_import(origin, sources, settings, args.image_format, hfov, keep_size=keep_size)


def _read_split_options(args: argparse.Namespace) -> dict[str, Any]:
    if not (args.data and args.split):
        if args.janusvln:
            raise InputError("--janusvln needs --data and --split, for the instructions")
        raise InputError("give --data and --split to render, or a directory to import (see --help)")
    options = get_set_options(args, "data", "split", "limit")
    if args.languages:
        options["languages"] = parse_list(args.languages)
    return options | {"split_episodes": read_episodes(args.data, args.split)}
