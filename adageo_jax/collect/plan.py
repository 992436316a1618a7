"""The interface between a source of trajectories and the collector."""

import abc
import dataclasses
import math
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from adageo_jax.core.errors import InputError
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.data.shards import Route
from adageo_jax.settings import Camera, Motion

MAX_SHARDS = 128  # a reader keeps them all open
DROPPED, FOLLOWED = "dropped: ", "followed: "

T = TypeVar("T")
Notes = dict[str, list[str]]  # episode ids, keyed by DROPPED or FOLLOWED plus the reason


class JobItem(FrozenSchema):
    """One episode. Its dump is part of the checksum that a resumed run compares."""

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """Identifies the episode in messages and stored files, with no absolute path."""


Job = Sequence[JobItem]  # the episodes that may have identical frames


class JobResult(NamedTuple):
    routes: Iterable[tuple[Route, Iterable[bytes]]]  # each with its encoded frames
    notes: Notes


class RouteGenerator(abc.ABC):
    """Converts jobs to routes. Each worker process gets a pickled copy."""

    @abc.abstractmethod
    def generate_routes(self, jobs: Sequence[Any]) -> Generator[JobResult | None, None, None]:
        """In the order of `jobs`. A failed job gives None, and an error after the last result."""

    def close(self) -> None:  # noqa: B027
        """Releases the resources that `generate_routes` acquired."""


@dataclasses.dataclass(frozen=True)
class CollectionPlan:
    source: str
    camera: Camera
    motion: Motion
    options: dict[str, Any]  # the other values that determine the content
    generator: RouteGenerator
    batches: Sequence[Sequence[Job]]  # a batch is never split between workers
    episode_count: int  # those in the batches and those already dropped
    notes: Notes
    # The name and content fingerprint of each input from which an episode's frames are made.
    hash_sources: Callable[[Any], Iterable[tuple[str, str]]] = lambda _: ()
    is_import: bool = False  # the frames are files, and need no simulator
    legacy_options: dict[str, Any] = dataclasses.field(default_factory=dict)  # as in release 0.5.0
    supports_workers: bool = True  # False if `generator` must run in the main process

    @property
    def items(self) -> list[JobItem]:
        return [item for batch in self.batches for job in batch for item in job]

    def split_into_shards(self) -> list[list[Job]]:
        """Packs complete batches, independently of the number of workers."""
        min_job_count = math.ceil(sum(map(len, self.batches)) / MAX_SHARDS)
        shards: list[list[Job]] = []
        for batch in self.batches:
            if not shards or len(shards[-1]) >= min_job_count:
                shards.append([])
            shards[-1] += batch
        return shards


def merge_notes(notes: Notes, new_notes: Mapping[str, Sequence[str]]) -> None:
    for note, episode_ids in new_notes.items():
        notes.setdefault(note, []).extend(episode_ids)


def split_into_batches(jobs: Sequence[Job], size: int) -> list[Sequence[Job]]:
    return [jobs[start : start + size] for start in range(0, len(jobs), size)]


def take_first(limit: int | None, episodes: list[T]) -> list[T]:
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, not {limit}")
    return episodes[:limit]


def group_by_key(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Items with equal keys, in the order in which the keys first occur."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
