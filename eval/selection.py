"""Selects a run's episodes, and divides them into shards."""

import dataclasses
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Self

from adageo_jax.core.errors import InputError
from adageo_jax.data.episodes import Episode, GroundTruth, read_episodes, read_ground_truth
from adageo_jax.data.languages import filter_by_language
from adageo_jax.eval.predictions import is_rxr, parse_instruction_id
from adageo_jax.eval.protocols import EvaluationProtocol


@dataclasses.dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses "I/N". N/N equals 0/N, so that jobs may be numbered from 0 or from 1."""
        match = re.fullmatch(r"(\d{1,6})/([1-9]\d{0,5})", text.strip())
        if not match or int(match[1]) > int(match[2]):
            raise InputError(f"--shard must be I/N, with I from 0 to N, not {text!r}")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def select_episodes(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Returns a contiguous range in scene order, so that few scenes are loaded by two jobs."""
        sorted_episodes = sorted(episodes, key=lambda episode: episode.scene_id)
        start, stop = ((self.index + i) * len(episodes) // self.count for i in (0, 1))
        return sorted_episodes[start:stop]

    def __str__(self) -> str:
        return f"{self.index}-of-{self.count}"


@dataclasses.dataclass(frozen=True)
class EpisodeSelection:
    episodes: list[Episode]
    truths: Mapping[str, GroundTruth]  # empty if the split has none
    split_episode_count: int  # the episode count after filtering by role and language
    file_episode_count: int

    @classmethod
    def read(
        cls,
        data: Path,
        split: str,
        protocol: EvaluationProtocol,
        ids: Sequence[str] | None = None,
        scenes: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> Self:
        if limit is not None and limit < 1:
            raise InputError(f"--limit must be at least 1, not {limit}")
        file_episodes = read_episodes(data, split, protocol.role)
        split_episodes = filter_by_language(protocol.languages, file_episodes, split)
        episodes = _filter_by_name(
            split_episodes, scenes, "scene", lambda e: PurePosixPath(e.scene_id).stem
        )
        episodes = _filter_by_name(episodes, ids, "episode", lambda e: e.episode_id)[:limit]
        unscored_episodes = [episode for episode in episodes if not episode.goals]
        if 0 < len(unscored_episodes) < len(episodes):
            raise InputError(
                f"split {split!r} cannot be scored: {len(unscored_episodes)} of {len(episodes)} "
                f"episodes have no goals (the first is {unscored_episodes[0].episode_id})"
            )
        for episode in unscored_episodes if is_rxr(episodes) else ():
            parse_instruction_id(episode)
        truths = read_ground_truth(data, split, episodes, protocol.role) or {}
        return cls(episodes, truths, len(split_episodes), len(file_episodes))

    @property
    def has_goals(self) -> bool:
        return bool(self.episodes[0].goals)


def hash_episodes(episodes: Sequence[Episode], truths: Mapping[str, GroundTruth]) -> int:
    """Hashes the parsed episodes and ground truth, independently of file paths and encoding."""
    checksum = 0
    for episode in episodes:
        for part in filter(None, [episode, truths.get(episode.episode_id)]):
            checksum = zlib.crc32(ascii(part.model_dump(exclude_none=True)).encode(), checksum)
    return checksum


def _filter_by_name(
    episodes: list[Episode],
    requested: Sequence[str] | None,
    kind: str,
    get_name: Callable[[Episode], str],
) -> list[Episode]:
    if requested is None:
        return episodes
    names, requested_set = dict.fromkeys(map(get_name, episodes)), set(requested)
    if missing_names := [name for name in requested or [""] if name not in names]:
        raise InputError(
            f"there is no {kind} {missing_names[0]!r} among the selected episodes; "
            f"their {kind}s begin {', '.join(list(names)[:12])}"
        )
    return [episode for episode in episodes if get_name(episode) in requested_set]
