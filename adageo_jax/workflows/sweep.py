"""Evaluates each row of a table in its own process, so that each has its own peak memory."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from adageo_jax.core.errors import InputError
from adageo_jax.core.subprocesses import run_commands_concurrently
from adageo_jax.eval.tables import METRIC_NAMES, TABLE_3, TableRow
from adageo_jax.policy.checkpoint import Checkpoint


class SweepJob(NamedTuple):
    row: TableRow
    checkpoint: str
    configs: Sequence[str] = ()

    @property
    def name(self) -> str:
        return Path(self.row.config).stem


def create_checkpoint_job(checkpoint: str) -> SweepJob:
    geometry = Checkpoint(checkpoint).manifest.model.geometry
    pairs = tuple((branch.level, branch.layer) for branch in geometry.fusion) if geometry else ()
    name = "_".join(f"g{level}l{layer}" for level, layer in pairs)
    return SweepJob(TABLE_3.get(pairs, TableRow(name, name)), checkpoint)


def run_sweep(
    jobs: Sequence[SweepJob], output_directory: Path, eval_flags: Sequence[str]
) -> list[dict[str, Any]]:
    """Returns each job's `adageo eval` result, with the paper's metrics if they are comparable."""
    [(name, count)] = Counter(job.name for job in jobs).most_common(1)
    if count > 1:
        raise InputError(f"{count} rows would share the directory {output_directory / name}")
    overrides_memory = any(flag.startswith("--config.memory") for flag in eval_flags)
    rows = []
    for job in jobs:
        flags = [f"--checkpoint={job.checkpoint}", f"--out={output_directory / job.name}"]
        flags += [f"--config={config}" for config in job.configs]
        [result] = run_commands_concurrently([["eval", *flags, *eval_flags]])
        paper_metrics = None
        if result["complete"] and result["benchmark"] == "r2r" and not overrides_memory:
            paper_metrics = dict(zip(METRIC_NAMES, job.row.published, strict=False)) or None
        rows.append({"label": job.row.label, **result, "published": paper_metrics})
    return rows
