"""Executes a plan: locks the directory, writes the missing shards, and reports."""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
from pathlib import Path
from typing import Any

from adageo_jax.collect.plan import DROPPED, FOLLOWED, CollectionPlan, Notes, merge_notes
from adageo_jax.collect.resuming import CHECKSUM_KEY, find_reusable_shards, migrate_command
from adageo_jax.collect.workers import write_shards
from adageo_jax.core.errors import InputError, RunError
from adageo_jax.core.file_io import read_json, write_text_atomically
from adageo_jax.core.output_directory import lock_output_directory
from adageo_jax.core.progress import Progress
from adageo_jax.data import shards
from adageo_jax.settings import Settings

logger = logging.getLogger(__name__)

COMMAND_FILE, REPORT_FILE = "command.json", "report.json"
MAX_DROPPED_FRACTION = 0.02


def collect(out: Path, plan: CollectionPlan, workers: int = 1) -> dict[str, Any]:
    """Fills the directory `out`, which is new or holds an earlier attempt at the same plan."""
    if workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}")
    if message := _describe_excess_drops(plan.notes, plan.episode_count):
        raise InputError(message)
    shard_jobs, command = plan.split_into_shards(), _create_command(plan)
    shard_count, worker_count = len(shard_jobs), workers if plan.supports_workers else 1
    migrate = functools.partial(migrate_command, command=command, output_directory=out, plan=plan)
    defaults = {"settings": Settings().model_dump()}
    with lock_output_directory(out / COMMAND_FILE, command, defaults=defaults, migrate=migrate):
        reused = find_reusable_shards(out, plan)
        missing = {index: jobs for index, jobs in enumerate(shard_jobs) if index not in reused}
        if missing:
            (out / shards.MANIFEST_FILE).unlink(missing_ok=True)
        if reused:
            logger.info("resuming: %d of %d shards are already written", len(reused), shard_count)
        notes = {note: list(episode_ids) for note, episode_ids in plan.notes.items()}
        with (
            contextlib.closing(write_shards(out, plan.generator, missing, worker_count)) as written,
            Progress("collecting", shard_count, "shard", initial=len(reused)) as progress,
        ):
            for shard_index in itertools.chain(reused, written):
                index_path = out / shards.format_index_filename(shard_index)
                merge_notes(notes, shards.ShardIndex.parse(read_json(index_path), index_path).notes)
                if shard_index in missing:
                    progress.update()
                if message := _describe_excess_drops(notes, plan.episode_count):
                    raise RunError(f"{message}; {_write_report(out, notes)} lists them")
        _write_report(out, notes)
        manifest = shards.write_manifest(out, plan.camera, plan.motion, plan.source, shard_count)
    return manifest.model_dump(exclude={"format_version", "index_checksums"}) | {
        "out": str(out),
        "episodes": plan.episode_count,
        "dropped": _count_by_reason(notes, DROPPED),
        "followed": _count_by_reason(notes, FOLLOWED),
        "shards": shard_count,
        "resumed_shards": len(reused),
    }


def _create_command(plan: CollectionPlan) -> dict[str, Any]:
    """The values that determine the content. They include no path, so the inputs may move."""
    checksum = hashlib.sha256()
    for item in plan.items:
        checksum.update(json.dumps(item.model_dump()).encode())
    return {
        "format_version": shards.FORMAT_VERSION,
        "source": plan.source,
        "camera": plan.camera.model_dump(),
        "motion": plan.motion.model_dump(),
        **plan.options,
        "episodes": plan.episode_count,
        CHECKSUM_KEY: checksum.hexdigest()[:16],
    }


def _count_by_reason(notes: Notes, prefix: str) -> dict[str, int]:
    keys = sorted(key for key in notes if key.startswith(prefix))
    return {key.removeprefix(prefix): len(notes[key]) for key in keys}


def _describe_excess_drops(notes: Notes, episode_count: int) -> str | None:
    """None if at most `MAX_DROPPED_FRACTION` of the episodes are dropped."""
    counts = _count_by_reason(notes, DROPPED)
    if sum(counts.values()) <= MAX_DROPPED_FRACTION * episode_count:
        return None
    reasons = "; ".join(
        f"{count} with {reason}, such as {notes[DROPPED + reason][0]}"
        for reason, count in counts.items()
    )
    limit = f"{MAX_DROPPED_FRACTION:.0%} of the {episode_count} episodes"
    return f"over {limit} would be dropped: {reasons}"


def _write_report(output_directory: Path, notes: Notes) -> Path:
    report: dict[str, Any] = {"format_version": shards.FORMAT_VERSION}
    report |= {note: sorted(notes[note]) for note in sorted(notes)}
    write_text_atomically(path := output_directory / REPORT_FILE, json.dumps(report, indent=2))
    return path
