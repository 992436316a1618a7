"""Arguments and table formatting shared by the `adageo rxr` subcommands."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adageo_jax.cli.arguments import add_shared_arguments
from adageo_jax.core.errors import InputError
from adageo_jax.data.languages import parse_list

if TYPE_CHECKING:
    from adageo_jax.rxr.annotations import Guide
    from adageo_jax.rxr.predictions import GraphTrajectory

MULTIPLE_VALUES: dict[str, Any] = {"nargs": "+", "action": "extend"}
_METRIC_LABELS = {
    "path_length": "PL (m)",
    "ne": "NE (m)",
    "sr": "SR",
    "spl": "SPL",
    "ndtw": "nDTW",
    "sdtw": "SDTW",
}


def add_graphs_argument(parser: argparse.ArgumentParser) -> None:
    add, help_text = parser.add_argument, "the directory of SCAN_connectivity.json files"
    add("--graphs", type=parse_existing_directory, required=True, metavar="DIR", help=help_text)


def add_annotations_argument(parser: argparse.ArgumentParser, **options: Any) -> None:
    options |= {"required": True, "metavar": "FILE", "help": "RxR's guide annotations, or R2R's"}
    parser.add_argument("--annotations", type=parse_existing_file, **options)


def add_split_arguments(parser: argparse.ArgumentParser) -> None:
    add_graphs_argument(parser)
    add_annotations_argument(parser)
    help_text = "such as hi,te or en-US (default: all)"
    add_shared_arguments(parser, "languages", type=parse_list, default=["all"], help=help_text)


def add_feature_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    help_text = "36 views of each viewpoint, as TSV"
    add("--view-features", type=parse_existing_file, metavar="FILE", help=help_text)
    help_text = "RxR's text_features directory"
    add("--text-features", type=parse_existing_directory, metavar="DIR", help=help_text)


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "a new file for the paths, in the leaderboard's format"
    parser.add_argument("--out", type=parse_output_path, metavar="FILE", help=help_text)


def add_plot_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "a new .png, .svg or .pdf file for the plot"
    parser.add_argument("--plot", type=_parse_plot_path, metavar="FILE", help=help_text)


def parse_existing_path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text)


def parse_existing_file(text: str) -> Path:
    if parse_existing_path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a directory, expected a file")
    return Path(text)


def parse_existing_directory(text: str) -> Path:
    if not parse_existing_path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a file, expected a directory")
    return Path(text)


def parse_output_path(text: str) -> Path:
    if Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} already exists; choose another name")
    return Path(text)


def _parse_plot_path(text: str) -> Path:
    if Path(text).suffix not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    return parse_output_path(text)


def evaluate_agent(
    args: argparse.Namespace, agent: Callable[[Any, list["Guide"]], list["GraphTrajectory"]]
) -> dict[str, Any]:
    """Runs `agent`, writes its paths to `args.out` if set, and scores them if there are goals."""
    from adageo_jax.rxr import scoring
    from adageo_jax.rxr.annotations import read_guides
    from adageo_jax.rxr.graphs import Graphs
    from adageo_jax.rxr.predictions import write_predictions

    graphs, guides = Graphs(args.graphs), read_guides([args.annotations], args.languages)
    has_goals = all(guide.has_goal for guide in guides)
    if not (has_goals or args.out):
        raise InputError(f"{args.annotations} has no goals to score against; pass --out")
    trajectories = agent(graphs, guides)
    if args.out:
        write_predictions(args.out, trajectories)
    metrics = scoring.figures(scoring.rows_of(trajectories)) if has_goals else {}
    return metrics | {"episodes": len(trajectories), "out": args.out and str(args.out)}


def describe_scores(result: dict[str, Any]) -> str:
    lines = []
    if languages := result.get("languages"):
        groups = languages | ({"all": result} if len(languages) > 1 else {})
        rows: list[list[Any]] = [["", "episodes", *_METRIC_LABELS.values(), "SR's 95% interval"]]
        for name, group in groups.items():
            interval = "{:.1f} to {:.1f}".format(*group["intervals"]["sr"])
            rows.append([name, group["episodes"], *map(group.get, _METRIC_LABELS), interval])
        lines.append(format_table(rows))
    if result["out"]:
        lines.append(f"Wrote {result['out']}")
    return "\n".join(lines)


def format_columns(columns: dict[str, dict[str, Any]]) -> str:
    rows: list[list[Any]] = [["", *columns]]
    for name in next(iter(columns.values())):
        rows.append([name, *(metrics.get(name) for metrics in columns.values())])
    return format_table(rows)


def format_table(rows: Iterable[Sequence[Any]]) -> str:
    cells = [[_format_cell(value) for value in row] for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ([name.ljust(name_width), *map(str.rjust, values, widths)] for name, *values in cells)
    return "\n".join(map("  ".join, lines))


def _format_cell(value: Any) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
