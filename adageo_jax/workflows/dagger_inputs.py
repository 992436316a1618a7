"""A DAgger loop's inputs, which a resumed loop identifies by their content."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adageo_jax.collect.plan import take_first
from adageo_jax.core.file_io import read_json
from adageo_jax.data.episodes import read_episodes, read_ground_truth
from adageo_jax.data.languages import ENGLISH, filter_by_language, parse_list
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.eval.selection import hash_episodes
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.sim.scenes import check_scenes, find_scene_directory, hash_scenes

_COMPARED_OPTIONS = ("split", "languages", "limit", "image_format")


@dataclasses.dataclass(frozen=True)
class DaggerInputs:
    collect_options: Mapping[str, Any]  # the given options of `adageo collect`, by attribute name
    expert_data: Sequence[str] = ()  # round 0 collects the split if this is empty
    init: Checkpoint | None = None
    is_trained: bool = False  # whether `init` replaces the training of round 0

    def get_collect_flags(self) -> list[str]:
        return [f"--{key.replace('_', '-')}={value}" for key, value in self.collect_options.items()]

    def compute_identity(self) -> dict[str, Any]:
        """Validates every input, and returns their fingerprints as path-independent JSON."""
        options = self.collect_options
        data, split = Path(options["data"]), options["split"]
        languages = parse_list(options["languages"]) if options.get("languages") else ENGLISH
        split_episodes = filter_by_language(languages, read_episodes(data, split), split)
        episodes = take_first(options.get("limit"), split_episodes)
        scenes = Path(options["scenes"]) if "scenes" in options else find_scene_directory(data)
        check_scenes(scenes, episodes, options.get("habitat_python"))
        truths = read_ground_truth(data, split, episodes, allow_gaps=True) or {}
        return {
            "collect": {name: str(options[name]) for name in _COMPARED_OPTIONS if name in options},
            "simulator": "habitat" if "habitat_python" in options else "built-in",
            "episodes_fingerprint": hash_episodes(episodes, truths),
            "scene_fingerprints": hash_scenes(scenes, episodes),
            "expert_data": [Trajectories(path).fingerprint for path in self.expert_data],
            "init": self.init.fingerprint if self.init else None,
            "trained": self.is_trained,
        }

    def migrate_identity(
        self, stored: dict[str, Any], identity: Mapping[str, Any], output_directory: Path
    ) -> dict[str, Any]:
        """Migrates a format 1 identity from paths to the fingerprints that its stages stored.

        A value that no stage has stored is taken from the current `identity`.
        """
        if stored.get("format_version") != 1 or "episodes" not in stored:
            return stored
        flags = (flag.removeprefix("--").partition("=") for flag in stored["episodes"])
        options = {name.replace("-", "_"): value for name, _, value in flags if name != "data"}
        new_identity = {**stored, "format_version": 2, "upgraded_from": 1, "collect": options}
        del new_identity["episodes"]
        for key in ("simulator", "episodes_fingerprint", "scene_fingerprints"):
            new_identity[key] = identity[key]

        first_round = output_directory / ("round1" if stored["trained"] else "round0")
        training = read_optional_json(first_round / "run/run.json")
        collection = read_optional_json(first_round / "data/command.json")
        dataset_count = len(stored["expert_data"])
        new_identity["expert_data"] = training.get("data", identity["expert_data"])[:dataset_count]
        if stored["init"] and self.init:
            fingerprint = training.get("init", collection.get("checkpoint"))
            is_unchanged = fingerprint in (None, self.init.storage_fingerprint)
            new_identity["init"] = identity["init"] if is_unchanged else fingerprint
        return new_identity


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
