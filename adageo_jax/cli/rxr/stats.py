"""`adageo rxr stats`: instruction and route statistics for each language."""

import argparse
from typing import Any

from adageo_jax.cli.rxr import shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_graphs_argument(parser)
    shared.add_annotations_argument(parser, **shared.MULTIPLE_VALUES)
    shared.add_plot_argument(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    from adageo_jax.rxr.corpus import compute_route_statistics, read_corpora
    from adageo_jax.rxr.graphs import Graphs

    graphs, corpora = Graphs(args.graphs), read_corpora(args.annotations)
    statistics, summaries = {}, {}
    for name, corpus in corpora.items():
        statistics[name] = compute_route_statistics(graphs, corpus.routes.values())
        summaries[name] = corpus.summarize() | statistics[name].summarize()
    if args.plot:
        from adageo_jax.rxr.plots import plot_routes

        word_counts = {name: corpus.word_counts for name, corpus in corpora.items()}
        plot_routes(args.plot, statistics, word_counts)
    return {"languages": summaries}


def format_result(result: dict[str, Any]) -> str:
    return shared.format_columns(result["languages"])
