"""`adageo houses`: generate scenes and episodes that need no licence or download."""

import argparse
from typing import Any, TypeVar

from adageo_jax.cli.arguments import add_shared_arguments, format_flag_name
from adageo_jax.core.file_io import validate_output_directory
from adageo_jax.sim.houses.config import HouseDatasetConfig

Config = TypeVar("Config", bound=HouseDatasetConfig)


def add_arguments(
    parser: argparse.ArgumentParser, config_class: type[HouseDatasetConfig] = HouseDatasetConfig
) -> None:
    add_shared_arguments(parser, "out", help="a new directory")
    for name, field in config_class.model_fields.items():
        flag, help_text = format_flag_name(name), f"{field.description} (default: %(default)s)"
        parser.add_argument(flag, type=int, default=field.default, metavar="N", help=help_text)


def parse_config(args: argparse.Namespace, config_class: type[Config]) -> Config:
    options = {name: getattr(args, name) for name in config_class.model_fields}
    config = config_class.parse(options, "bad option")
    validate_output_directory(args.out)
    return config


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    config = parse_config(args, HouseDatasetConfig)
    from adageo_jax.sim.houses.dataset import write_dataset

    episode_counts = write_dataset(args.out, config)
    return {"out": str(args.out), **config.model_dump(), "episodes": episode_counts}


def format_result(result: dict[str, Any]) -> str:
    splits = " and ".join(f"{count} {split}" for split, count in result["episodes"].items())
    house_count = result["train_houses"] + result["val_houses"]
    return f"Wrote {house_count} houses with {splits} episodes to {result['out']}"
