"""`adageo rxr houses`: generated houses whose routes come from the two-level sampler."""

import argparse
from typing import Any

from adageo_jax.cli import houses
from adageo_jax.rxr.houses.config import GraphDatasetConfig

format_result = houses.format_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    houses.add_arguments(parser, GraphDatasetConfig)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    config = houses.parse_config(args, GraphDatasetConfig)
    from adageo_jax.rxr.houses.dataset import write_dataset

    episode_counts = write_dataset(args.out, config)
    return {"out": str(args.out), **config.model_dump(), "episodes": episode_counts}
