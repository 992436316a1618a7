"""`adageo rxr train`: train the RxR paper's agent, or resume a run."""

import argparse
from typing import Any

from adageo_jax.cli import config_flags
from adageo_jax.cli.arguments import add_shared_arguments
from adageo_jax.cli.rxr import shared
from adageo_jax.cli.train import describe_training, filter_save_tracebacks
from adageo_jax.rxr.agent.config import Experiment
from adageo_jax.rxr.agent.inputs import FeaturePaths, TrainingJob

RXR_CONFIGS = config_flags.list_shipped_configs("rxr")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_graphs_argument(parser)
    shared.add_annotations_argument(parser, **shared.MULTIPLE_VALUES)
    add = parser.add_argument
    options: dict[str, Any] = {"type": shared.parse_existing_file, "metavar": "FILE"}
    options |= shared.MULTIPLE_VALUES
    add("--followers", help="RxR's follower annotations", default=[], **options)
    add("--validation", help="annotations to report scores on", default=[], **options)
    shared.add_feature_arguments(parser)
    help_text = "RxR's pose traces, for attention supervision"
    add("--pose-traces", type=shared.parse_existing_directory, metavar="DIR", help=help_text)
    add_shared_arguments(parser, "out")
    config_flags.add_config_arguments(parser, RXR_CONFIGS, "train.languages=hi")


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    overrides = config_flags.parse_config_overrides(args, training=True, shipped=RXR_CONFIGS)
    job = TrainingJob(
        experiment=Experiment().override(overrides),
        graphs=args.graphs,
        annotations=args.annotations,
        out=args.out,
        followers=args.followers,
        features=FeaturePaths(args.view_features, args.text_features),
        pose_traces=args.pose_traces,
        validation=args.validation,
    )
    from adageo_jax.rxr.agent.trainer import train_agent

    filter_save_tracebacks()
    return train_agent(job)


def format_result(result: dict[str, Any]) -> str:
    return f"{describe_training(result)}\nThe agent is {result['agent']}"
