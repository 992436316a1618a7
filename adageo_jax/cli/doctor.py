"""`adageo doctor`: check the devices, Habitat, the data and a checkpoint."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments, format_flag_name
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.core import memory_usage
from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import is_remote_path
from adageo_jax.doctor import installation
from adageo_jax.doctor.check_result import CheckResult
from adageo_jax.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "habitat_python", help="render a test frame with this interpreter")
    add_shared_arguments(parser, "data", help="check its episodes, and that their scenes exist")
    add_shared_arguments(parser, "split", help="check only this split (default: all)")
    add_shared_arguments(parser, "scenes")
    add_shared_arguments(parser, "checkpoint", help="run a few steps, and check its action tokens")
    add_config_arguments(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    if not args.data and (args.split or args.scenes):
        raise InputError("--split and --scenes need --data")
    Settings().override(parse_config_overrides(args))
    if args.checkpoint and not is_remote_path(args.checkpoint):
        Path(args.checkpoint).expanduser().stat()  # a missing path is an argument error
    memory_usage.reserve_device_memory(memory_usage.HABITAT_MEMORY_FRACTION)
    checks = list(_run_checks(args))
    inputs = "habitat_python", "data", "checkpoint"
    return {
        "ok": all(check.status != "failed" for check in checks),
        "findings": [check._asdict() for check in checks],
        "not_checked": [format_flag_name(name) for name in inputs if not getattr(args, name)],
    }


def format_result(result: dict[str, Any]) -> str:
    lines = []
    for check in result["findings"]:
        lines.append("{status:<8}{subject}: {detail}".format_map(check))
        if check["remedy"]:
            lines.append("        Remedy: {remedy}".format_map(check))
    if result["not_checked"]:
        lines.append(f"To check more, give {', '.join(result['not_checked'])}")
    return "\n".join(lines)


def _run_checks(args: argparse.Namespace) -> Iterator[CheckResult]:
    yield from installation.check_packages()
    device_checks = list(installation.check_devices())
    yield from device_checks
    if args.data:
        from adageo_jax.doctor.data import check_data
        from adageo_jax.sim.scenes import find_scene_directory

        yield from check_data(args.data, args.split, args.scenes or find_scene_directory(args.data))
    is_jax_available = len(device_checks) > 1  # kernels are checked only if JAX starts
    if not (args.habitat_python or (args.checkpoint and is_jax_available)):
        return
    from adageo_jax.doctor.checkpoint import check_checkpoint
    from adageo_jax.doctor.habitat import check_habitat, list_habitat_gpus
    from adageo_jax.sim.houses.dataset import sample_episode

    with tempfile.TemporaryDirectory(prefix="adageo-doctor-") as directory:
        scenes = Path(directory)
        episode = sample_episode(scenes)
        if args.habitat_python:
            for gpu in list_habitat_gpus() if is_jax_available else [0]:
                yield from check_habitat(args.habitat_python, scenes, episode, gpu)
        if args.checkpoint and is_jax_available:
            overrides = parse_config_overrides(args)
            yield from check_checkpoint(args.checkpoint, overrides, scenes, episode)
