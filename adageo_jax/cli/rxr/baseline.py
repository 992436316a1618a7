"""`adageo rxr baseline`: the simple agents of the RxR paper's Table 4."""

import argparse
import functools
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments, create_integer_parser
from adageo_jax.cli.rxr import shared
from adageo_jax.rxr import BASELINES

format_result = shared.describe_scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", choices=BASELINES, metavar="NAME", help=", ".join(BASELINES))
    shared.add_split_arguments(parser)
    parse_step_count = create_integer_parser(1, 1000)
    add("--steps", type=parse_step_count, metavar="N", help="default: 5 for R2R, 8 for RxR")
    add_shared_arguments(parser, "seed", default=0)
    shared.add_output_argument(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    from adageo_jax.rxr.baselines import run_baseline

    agent = functools.partial(run_baseline, args.name, steps=args.steps, seed=args.seed)
    return shared.evaluate_agent(args, agent)
