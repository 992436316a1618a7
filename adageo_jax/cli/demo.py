"""`adageo demo`: generate houses, train a small policy in them and evaluate it."""

import argparse
from typing import Any

from adageo_jax.cli import config_flags
from adageo_jax.cli.arguments import add_shared_arguments, validate_counts
from adageo_jax.sim.scenes import check_scenes
from adageo_jax.train.config import Experiment
from adageo_jax.workflows.demo import Demo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "out")
    add_shared_arguments(parser, "limit", help="evaluate only the first N test episodes")
    add_shared_arguments(parser, "habitat_python", help="also evaluate the policy in Habitat")
    help_text = "train and evaluate with one fixed instruction, as a baseline"
    parser.add_argument("--without-instructions", action="store_true", help=help_text)
    config_flags.add_config_arguments(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    validate_counts(args, "limit")
    args.config = args.config or ["demo_stream"]
    check_scenes(args.out, [], args.habitat_python)
    experiment = Experiment().override(config_flags.parse_config_overrides(args, training=True))
    experiment.validate_storable()
    uses_instructions = not args.without_instructions
    demo = Demo(args.out, experiment, config_flags.format_config_flags(args), uses_instructions)
    return demo.run(args.limit, args.habitat_python)


def format_result(result: dict[str, Any]) -> str:
    labels = {
        "sr": "with its instruction",
        "sr_wrong_instruction": "with another route's",
        "sr_habitat": "in Habitat",
    }
    minutes = sum(result["seconds"].values()) / 60
    lines = [f"Success on {result['episodes']} episodes in unseen houses ({minutes:.0f} minutes)"]
    for key, label in labels.items():
        if result[key] is not None:
            lines.append(f"  {label:<24}{result[key]:5.1f}")
    lines.append(f"The policy is {result['checkpoint']}")
    lines.append("Its VGGT is small and untrained, so the effect of geometry is not measured.")
    return "\n".join(lines)
