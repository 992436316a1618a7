"""`adageo rxr predict`: follow a split's instructions with a trained agent."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adageo_jax.cli.rxr import shared
from adageo_jax.rxr.agent import AGENT_FILE
from adageo_jax.rxr.agent.inputs import FeaturePaths

if TYPE_CHECKING:
    from adageo_jax.rxr.annotations import Guide
    from adageo_jax.rxr.graphs import Graphs
    from adageo_jax.rxr.predictions import GraphTrajectory

format_result = shared.describe_scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    help_text = "a directory from `adageo rxr train`, or its agent.safetensors"
    add("--agent", type=_parse_agent_path, required=True, metavar="RUN", help=help_text)
    shared.add_split_arguments(parser)
    shared.add_feature_arguments(parser)
    help_text = "accept features that are not verified to come from the agent's encoders"
    add("--allow-other-features", action="store_true", help=help_text)
    shared.add_output_argument(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    def run_agent(graphs: "Graphs", guides: list["Guide"]) -> list["GraphTrajectory"]:
        from adageo_jax.policy.compilation import enable_compilation_cache
        from adageo_jax.rxr.agent.prediction import predict_paths

        enable_compilation_cache()
        features = FeaturePaths(args.view_features, args.text_features)
        return predict_paths(args.agent, graphs, guides, features, args.allow_other_features)

    return shared.evaluate_agent(args, run_agent)


def _parse_agent_path(text: str) -> Path:
    return shared.parse_existing_file(str(Path(text) / AGENT_FILE) if Path(text).is_dir() else text)
