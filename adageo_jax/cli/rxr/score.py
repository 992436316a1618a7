"""`adageo rxr score`: PL, NE, SR, SPL, nDTW and SDTW of paths on navigation graphs."""

import argparse
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments
from adageo_jax.cli.rxr import shared
from adageo_jax.core.file_io import validate_output_directory
from adageo_jax.rxr.files import format_name_preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_split_arguments(parser)
    add = parser.add_argument
    help_text = "in R2R's or RxR's leaderboard format, or follower annotations"
    file_type = shared.parse_existing_file
    add("--predictions", type=file_type, required=True, metavar="FILE", help=help_text)
    add("--partial", action="store_true", help="allow omitted instructions, and list them")
    add_shared_arguments(parser, "out", required=False, help="a new directory, for `adageo report`")


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    if args.out:
        validate_output_directory(args.out)
    from adageo_jax.rxr import scoring
    from adageo_jax.rxr.annotations import read_guides, select_languages
    from adageo_jax.rxr.graphs import Graphs
    from adageo_jax.rxr.predictions import read_walks

    graphs, all_guides = Graphs(args.graphs), read_guides([args.annotations])
    guides = select_languages(args.languages, all_guides, [args.annotations])
    scoring.require_goals(guides)
    rows = scoring.rows_of(read_walks(args.predictions, graphs, guides, all_guides, args.partial))
    if args.out:
        metadata = {"agent": str(args.predictions), "data": str(args.annotations)}
        scoring.write_run(args.out, rows, len(all_guides), metadata)
    scored_ids = {row.episode_id for row in rows}
    omitted = [guide.instruction_id for guide in guides if guide.instruction_id not in scored_ids]
    return scoring.figures(rows) | {"omitted": omitted, "out": args.out and str(args.out)}


def format_result(result: dict[str, Any]) -> str:
    text = shared.describe_scores(result)
    if omitted := result["omitted"]:
        preview = format_name_preview(omitted)
        text += f"\nPARTIAL: this score omits {len(omitted):,} instructions: {preview}"
    return text
