"""`adageo rxr sample`: sample routes with RxR's two-level sampler."""

import argparse
from collections import Counter
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments, create_integer_parser
from adageo_jax.cli.rxr import shared
from adageo_jax.core.errors import InputError

_RXR_PAPER = {"mean_length": 14.9, "mean_edges": 8.0, "not_shortest": 44.5, "mean_excess": 27.4}
format_result = shared.format_columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_graphs_argument(parser)
    add = parser.add_argument
    help_text = "a directory of .house or .panorama_to_region.txt files, or vp2room_label.json"
    add("--regions", type=shared.parse_existing_path, required=True, metavar="PATH", help=help_text)
    add("--out", type=shared.parse_output_path, metavar="FILE", help="a new JSON lines file")
    help_text = "default: all, or those of --compare"
    add("--scans", metavar="SCAN", help=help_text, **shared.MULTIPLE_VALUES)
    add("--routes", type=int, default=500, metavar="N", help="maximum per building (default: 500)")
    add_shared_arguments(parser, "seed", type=create_integer_parser(0, 2**64 - 1), default=0)
    help_text = "annotations whose routes to compare with the sampled routes"
    add("--compare", type=shared.parse_existing_file, metavar="FILE", help=help_text)
    shared.add_plot_argument(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    from adageo_jax.core.progress import track_progress
    from adageo_jax.rxr.annotations import Route, read_guides
    from adageo_jax.rxr.corpus import compute_route_statistics
    from adageo_jax.rxr.files import write_json_lines
    from adageo_jax.rxr.graphs import Graphs
    from adageo_jax.rxr.regions import Regions
    from adageo_jax.rxr.sampler import sample_routes

    graphs, regions = Graphs(args.graphs), Regions(args.regions)
    guides = read_guides([args.compare]) if args.compare else []
    references = {(guide.scan, guide.path): guide for guide in guides}
    reference_counts = Counter(scan for scan, _ in references)
    scans = sorted(set(args.scans or reference_counts or graphs.scans))
    sampled_routes, matched_routes = list[Route](), list[Route]()
    for scan in track_progress(scans, "sampling", "building"):
        routes = sample_routes(graphs[scan], regions.read(graphs[scan]), args.seed, args.routes)
        sampled_routes += routes
        matched_routes += routes[: reference_counts[scan]]
    if not sampled_routes:
        raise InputError(f"--graphs {args.graphs} has no pair of connected viewpoints")
    route_sets = {"sampled": sampled_routes}
    if references:
        # Coverage grows with the route count for any sampler, so compare at equal counts too.
        route_sets["as_many"] = matched_routes
        route_sets["compared"] = [guide for guide in references.values() if guide.scan in scans]
    statistics = {
        name: compute_route_statistics(graphs, routes) for name, routes in route_sets.items()
    }
    if args.plot:
        from adageo_jax.rxr.plots import plot_routes

        plot_routes(args.plot, statistics)
    if args.out:
        records = (route.model_dump() | {"path_id": n} for n, route in enumerate(sampled_routes, 1))
        write_json_lines(args.out, records)
    summaries = {name: entry.summarize() for name, entry in statistics.items()}
    return summaries | {"rxr_paper": _RXR_PAPER}
