"""`adageo sweep`: evaluate every row of one of the paper's tables, or of a custom table."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments, format_flags
from adageo_jax.cli.config_flags import read_config
from adageo_jax.cli.eval import add_run_arguments
from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.eval.tables import TABLE_4, TABLE_5, TableRow
from adageo_jax.workflows.sweep import SweepJob, create_checkpoint_job, run_sweep

COLUMNS = {
    "sr": ("SR", ".1f"),
    "spl": ("SPL", ".1f"),
    "os": ("OS", ".1f"),
    "ne": ("NE", ".2f"),
    "cache_mib": ("cache MiB", ",.2f"),
    "peak_device_mib": ("device MiB", ",.0f"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--table", choices=["3", "4", "5"], help="fusion, retention rules, or their signals")
    add("--configs", nargs="+", metavar="FILE_OR_NAME", help="a custom table, with a row for each")
    help_text = "Table 3: one per row"
    add_shared_arguments(parser, "checkpoint", nargs="+", required=True, help=help_text)
    add_shared_arguments(parser, "out", help="gets a run directory for each row")
    add_run_arguments(parser)
    # With one episode at a time, the rows' peak memory is comparable.
    parser.set_defaults(takes_config=True, in_flight=1)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    if args.table == "3":
        jobs = list(map(create_checkpoint_job, args.checkpoint))
    elif len(args.checkpoint) > 1:
        raise InputError("only --table 3 takes several checkpoints")
    else:
        custom_table = [TableRow(Path(config).stem, config) for config in args.configs or ()]
        table = custom_table or {"4": TABLE_4, "5": TABLE_5}[args.table]
        base_configs = [] if custom_table else ["paper_memory"]
        jobs = [SweepJob(row, args.checkpoint[0], [*base_configs, row.config]) for row in table]
        _validate_overrides(args, [job.configs for job in jobs])
    rows = run_sweep(jobs, args.out, format_flags(args, ["table", "configs", "checkpoint", "out"]))
    return {"rows": rows, "complete": all(row["complete"] for row in rows), "out": str(args.out)}


def format_result(result: dict[str, Any]) -> str:
    lines = [f"{'episodes':>44}" + "".join(f"{title:>12}" for title, _ in COLUMNS.values())]
    for row in result["rows"]:
        count = "{episodes}" if row["complete"] else "ONLY {episodes} of {chosen_episodes}"
        lines.append(_format_row(row["label"], count.format_map(row), row))
        if row["published"]:
            lines.append(_format_row("  in the paper", "", row["published"]))
    in_flight = max(row["in_flight"] or 1 for row in result["rows"])
    lines += [
        "Cache is the mean of each episode's peak geometry KV cache. Device is the peak memory "
        f"in use, with {in_flight} in flight.",
        f"For intervals and paired differences: adageo report {result['out']}/* --out report",
    ]
    return "\n".join(lines)


def _format_row(label: str, episode_count: str, metrics: dict[str, Any]) -> str:
    line = f"{label:<24}{episode_count:>20}"
    for key, (_, format_spec) in COLUMNS.items():
        line += ("-" if metrics.get(key) is None else format(metrics[key], format_spec)).rjust(12)
    return line


def _validate_overrides(args: argparse.Namespace, row_configs: list[Sequence[str]]) -> None:
    """Rejects a flag for a setting that varies by row, and any invalid config, before rows run."""
    configs = []
    for names in row_configs:
        configs.append(dict(item for name in names for item in flatten_mapping(read_config(name))))
    for key in (flag.removeprefix("config.") for flag in vars(args) if flag.startswith("config.")):
        if len({str(config.get(key)) for config in configs}) > 1:
            raise InputError(f"--config.{key} would override a setting that differs between rows")
