"""Determines which shards of an earlier run still match the inputs."""

import json
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from adageo_jax.collect.plan import CollectionPlan
from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json, write_text_atomically
from adageo_jax.core.fingerprint import hash_json
from adageo_jax.core.progress import track_progress
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.data import shards

logger = logging.getLogger(__name__)

INPUTS_FILE, CHECKSUM_KEY = "inputs.json", "checksum_of_episodes"


class InputFingerprints(FrozenSchema):
    """Keyed by names that contain no absolute path. Release 0.5.0 did not write this file."""

    format_version: int = 1
    episodes: dict[str, str]  # of the actions, instructions and poses
    files: dict[str, str]  # of a scene, or of an episode's frames
    is_legacy: bool = False  # whether release 0.5.0 wrote the first shards


def is_legacy_run(output_directory: Path) -> bool:
    stored = _read_fingerprints(output_directory)
    return stored is None or stored.is_legacy


def migrate_command(
    stored: dict[str, Any], command: dict[str, Any], output_directory: Path, plan: CollectionPlan
) -> dict[str, Any]:
    """Replaces the values of `stored` that differ from `command` though the content is equal."""
    keys = [key for key, value in plan.legacy_options.items() if stored.get(key) == value]
    if stored.get("source") == plan.source and stored.get(CHECKSUM_KEY) != command[CHECKSUM_KEY]:
        fingerprints = _read_fingerprints(output_directory)
        if fingerprints and _is_only_renamed(output_directory, fingerprints.episodes, plan):
            keys.append(CHECKSUM_KEY)
    return stored | {key: command[key] for key in keys}


def _is_only_renamed(output_directory: Path, stored: dict[str, str], plan: CollectionPlan) -> bool:
    """Raises an error that names the first episode that was changed, added or removed."""
    current = _hash_episodes(plan)
    if list(current.values()) == list(stored.values()):
        return list(current) != list(stored)
    for name in current | stored:
        if current.get(name) != stored.get(name):
            change = "changed" if name in current else "removed"
            raise InputError(
                f"cannot resume {output_directory}: the actions or instructions of {name} were "
                f"{change if name in stored else 'added'}; restore the earlier inputs and "
                "options, or choose another --out"
            )
    return False


def find_reusable_shards(output_directory: Path, plan: CollectionPlan) -> list[int]:
    """Raises if a finished shard's input changed. Otherwise stores the current fingerprints.

    Inputs that no finished shard used may change, so that a corrupt frame can be replaced.
    """
    shard_jobs = plan.split_into_shards()
    shard_inputs = [
        [pair for job in jobs for item in job for pair in plan.hash_sources(item)]
        for jobs in track_progress(shard_jobs, "fingerprinting inputs", "shard")
    ]
    files = _merge_fingerprints(pair for pairs in shard_inputs for pair in pairs)
    finished = [shard for shard in range(len(shard_jobs)) if _is_finished(output_directory, shard)]
    is_legacy = bool(finished) and is_legacy_run(output_directory)
    if stored := _read_fingerprints(output_directory):
        # By position, because a directory may have been renamed.
        stored_files = dict(zip(files, stored.files.values(), strict=False))
        for shard in finished:
            for name, _ in shard_inputs[shard]:
                if stored_files.get(name) != files[name]:
                    raise InputError(
                        f"cannot resume {output_directory}: {name} changed after "
                        f"{shards.format_images_filename(shard)} was written; "
                        "restore the earlier input, or choose another --out"
                    )
    elif plan.is_import:
        finished = _discard_outdated_shards(output_directory, plan, finished)
    current = InputFingerprints(episodes=_hash_episodes(plan), files=files, is_legacy=is_legacy)
    if current != stored:
        write_text_atomically(output_directory / INPUTS_FILE, json.dumps(current.model_dump()))
    return finished


def _discard_outdated_shards(
    output_directory: Path, plan: CollectionPlan, finished: list[int]
) -> list[int]:
    """With no stored fingerprints, compares each shard with the images that would be written."""
    reusable, shard_jobs = [], plan.split_into_shards()
    for shard in track_progress(finished, "verifying", "shard"):
        checksum = 0
        for result in plan.generator.generate_routes(shard_jobs[shard]):
            for _, images in result.routes if result else ():
                for image in images:
                    checksum = zlib.crc32(image, checksum)
        index_path = output_directory / shards.format_index_filename(shard)
        if shards.ShardIndex.parse(read_json(index_path), index_path).images_checksum == checksum:
            reusable.append(shard)
        elif (output_directory / shards.MANIFEST_FILE).exists():
            raise InputError(
                f"{output_directory} is a finished dataset whose "
                f"{shards.format_images_filename(shard)} differs from the current frames, "
                "in pixels or metadata; choose another --out"
            )
        else:
            logger.info("%s differs from the current frames, and is rewritten", index_path.stem)
            index_path.unlink()
    return reusable


def _is_finished(output_directory: Path, shard: int) -> bool:
    names = shards.format_index_filename(shard), shards.format_images_filename(shard)
    return all((output_directory / name).exists() for name in names)


def _read_fingerprints(output_directory: Path) -> InputFingerprints | None:
    path = output_directory / INPUTS_FILE
    return InputFingerprints.parse(read_json(path), path) if path.exists() else None


def _hash_episodes(plan: CollectionPlan) -> dict[str, str]:
    return _merge_fingerprints(
        (item.label, hash_json(item.model_dump(exclude={"name"}))) for item in plan.items
    )


def _merge_fingerprints(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Gives one fingerprint for each name, though several inputs may share a name."""
    fingerprints: dict[str, set[str]] = defaultdict(set)
    for name, fingerprint in pairs:
        fingerprints[name].add(fingerprint)
    return {name: "+".join(sorted(values)) for name, values in fingerprints.items()}
