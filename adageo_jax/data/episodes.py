"""Episodes and their ground truth, in the format and directory layout of VLN-CE."""

import marshal
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import pydantic
from pydantic import Field

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import read_json
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.data import split_files
from adageo_jax.data.split_files import find_episode_files

Metres = Annotated[float, Field(ge=-1e6, le=1e6)]
Point = tuple[Metres, Metres, Metres]  # x, y, z with y up
LOOK_UP, LOOK_DOWN = 4, 5  # the camera tilt actions of RxR-CE
ROLES = ("guide", "follower")  # whose path an RxR-CE episode follows
_MAX_START_OFFSET = 1.0  # max metres between an episode's start and its ground truth's start


def _convert_integral_float(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


# 7, 7.0 and "7" are one id, which the ground truth stores as "7".
Id = Annotated[str, pydantic.BeforeValidator(_convert_integral_float)]


class ExternalSchema(FrozenSchema):
    """A record of a third-party file: ids may be numbers, and other fields may be present."""

    model_config = pydantic.ConfigDict(extra="ignore", coerce_numbers_to_str=True)


class Instruction(ExternalSchema):
    instruction_text: str
    language: str | None = None  # RxR: en-IN, en-US, hi-IN or te-IN
    # Used only for RxR's leaderboard. Episode checksums exclude it, since it affects no rollout.
    instruction_id: Id | None = Field(default=None, exclude=True)


class Goal(ExternalSchema):
    position: Point


class Episode(ExternalSchema):
    episode_id: Id
    trajectory_id: Id | None = None  # shared by the instructions of one route
    scene_id: str = Field(min_length=1)
    start_position: Point
    start_rotation: tuple[float, float, float, float]  # a quaternion: x, y, z, w
    instruction: Instruction
    goals: tuple[Goal, ...] | None = None  # a test split has neither goals nor paths
    reference_path: tuple[Point, ...] | None = None

    @pydantic.field_validator("start_rotation")
    @classmethod
    def _validate_unit_norm(cls, rotation: tuple[float, ...]) -> tuple[float, ...]:
        if not math.isclose(math.hypot(*rotation), 1, abs_tol=0.01):
            raise ValueError("not a unit quaternion")
        return rotation

    @property
    def start_yaw(self) -> float:
        """The start heading in radians, counterclockwise from the -z axis."""
        _, y, _, w = self.start_rotation
        return 2 * math.atan2(y, w)

    def get_scene_path(self, scenes: Path) -> Path:
        # Some datasets prefix habitat-lab's default directory, which habitat-lab strips too.
        return scenes / PurePosixPath(self.scene_id.removeprefix("data/scene_datasets/"))


class GroundTruth(ExternalSchema):
    locations: tuple[Point, ...] = Field(min_length=1)  # the start, then one per forward move
    actions: tuple[Action, ...] = ()

    @pydantic.field_validator("actions", mode="before")
    @classmethod
    def _drop_tilt_actions(cls, actions: Any) -> Any:
        """Removes LOOK_UP and LOOK_DOWN: the camera is fixed, and they do not move the agent."""
        if not isinstance(actions, list):
            return actions
        return [action for action in actions if action not in (LOOK_UP, LOOK_DOWN)]


class PackedGroundTruths(Mapping[str, GroundTruth]):
    """Ground truth by episode id. Lazy unmarshalling takes a tenth of the memory."""

    def __init__(self, path: Path, packed: Mapping[str, Any]) -> None:
        self._path, self._packed = path, packed

    def __getitem__(self, episode_id: str) -> GroundTruth:
        packed_truth = self._packed[episode_id]
        values = marshal.loads(packed_truth) if isinstance(packed_truth, bytes) else packed_truth
        return GroundTruth.parse(values, f"{self._path}, episode {episode_id}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)


def get_split_path(data: Path, split: str, ending: str = ".json.gz") -> Path:
    return data / split / f"{split}{ending}"


def list_splits(data: Path) -> list[str]:
    if not data.is_dir():
        raise InputError(f"the data directory {data} does not exist")
    names = sorted(directory.name for directory in data.iterdir())
    return [name for name in names if any(find_episode_files(data, name, role) for role in ROLES)]


def get_default_role(data: Path, split: str) -> str | None:
    paths = find_episode_files(data, split, None)
    has_role = any("guide" in split_files.parse_name_tags(path, split) for path in paths)
    return "guide" if has_role else None


def read_episodes(data: Path, split: str, role: str | None = None) -> list[Episode]:
    """Reads the episodes of `data/split/split.json.gz`, or RxR-CE's `split_role.json.gz`, in order.

    Without that file, those whose names start with `split` are read, and must agree.
    """
    paths = find_episode_files(data, split, role)
    standard_path = get_split_path(data, split, f"_{role}.json.gz" if role else ".json.gz")
    if not paths:
        raise InputError(
            f"no split {split!r}{f' for the {role}' if role else ''}: {standard_path} does not "
            f"exist; the splits in {data} are: {', '.join(list_splits(data)) or 'none'}"
        )
    episodes = _read_episode_file(paths[0])
    for path in paths[1:]:
        if _read_episode_file(path) != episodes:
            raise InputError(
                f"split {split!r} is ambiguous: {paths[0]} and {path} hold different episodes; "
                f"link or rename the file to read to {standard_path.name}"
            )
    return episodes


def read_ground_truth(
    data: Path,
    split: str,
    episodes: list[Episode],
    role: str | None = None,
    *,
    allow_gaps: bool = False,
) -> Mapping[str, GroundTruth] | None:
    """Returns the ground truth of `episodes` by id, or None if the split has no such file."""
    role = role or get_default_role(data, split)
    path = split_files.find_ground_truth_file(data, split, role)
    if path is None:
        return None
    stored = _read_object(path, _pack_ground_truth)
    # A derived file may renumber its episodes, and keep the original ground truth beside it.
    is_derived = split_files.find_standard_file(data, split, role) is None
    episode_ids = [episode.episode_id for episode in episodes]
    if not allow_gaps and (missing_ids := [key for key in episode_ids if key not in stored]):
        raise InputError(f"{path} has no ground truth for episode {missing_ids[0]}")
    truths = PackedGroundTruths(path, {key: stored[key] for key in episode_ids if key in stored})
    for episode in episodes:
        if episode.episode_id in stored:
            start = truths[episode.episode_id].locations[0]  # validated before any rollout
            if is_derived and math.dist(start, episode.start_position) > _MAX_START_OFFSET:
                raise InputError(
                    f"{path} belongs to other episodes: its episode {episode.episode_id} starts "
                    f"at {start}, expected start_position={episode.start_position}"
                )
    return truths


def _read_episode_file(path: Path) -> list[Episode]:
    episodes = _read_object(path, _drop_instruction_extras).get("episodes")
    if not episodes or not isinstance(episodes, list):
        raise InputError(f"{path} has no list of episodes")
    for index, values in enumerate(episodes):  # in place, to limit peak memory
        episodes[index] = Episode.parse(values, f"{path}, episodes[{index}]")
    [(episode_id, count)] = Counter(episode.episode_id for episode in episodes).most_common(1)
    if count > 1:
        raise InputError(f"{path} has {count} episodes with the id {episode_id}")
    return episodes


def _read_object(path: Path, object_hook: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    content = read_json(path, object_hook=object_hook)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a VLN-CE file: it should hold one JSON object")
    return content


def _drop_instruction_extras(values: dict[str, Any]) -> dict[str, Any]:
    """Drops instruction tokens and word timestamps, which dominate a published file's memory."""
    if "instruction_text" not in values:
        return values
    return {name: values[name] for name in Instruction.model_fields if name in values}


def _pack_ground_truth(values: dict[str, Any]) -> Any:
    return marshal.dumps(values) if "locations" in values else values
