"""RxR's guide and follower annotations. R2R's annotations are read as guides."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field

from adageo_jax.core.errors import InputError
from adageo_jax.data.episodes import ExternalSchema, Id
from adageo_jax.data.languages import ALL_LANGUAGES, filter_by_language
from adageo_jax.rxr.files import format_name_preview, read_json_records
from adageo_jax.rxr.graphs import Graph

# A building with this many routes, all of a single viewpoint, belongs to a test split.
_MIN_TEST_ROUTE_COUNT = 10


def _replace_nan(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value


OptionalFloat = Annotated[float | None, pydantic.BeforeValidator(_replace_nan)]
Viewpoints = Annotated[tuple[str, ...], Field(min_length=1)]


class TimedWord(ExternalSchema):
    word: str
    start_time: OptionalFloat = None  # seconds into the recording
    end_time: OptionalFloat = None


class Route(ExternalSchema):
    path_id: Id | None = None
    scan: str
    path: Viewpoints  # a test split gives only the start
    heading: float


class Guide(Route):
    instruction_id: Id  # for R2R, "{path_id}_{index}"
    instruction: str
    language: str = Field(pattern=r"^[A-Za-z]{2,8}(-[A-Za-z0-9]{1,8})*$")
    timed_instruction: tuple[TimedWord, ...] = ()
    edit_distance: OptionalFloat = None
    from_r2r: bool = Field(default=False, exclude=True)
    is_stationary: bool = Field(default=False, exclude=True)  # the route's goal equals its start

    @property
    def has_goal(self) -> bool:
        return len(self.path) > 1 or self.is_stationary

    @property
    def base_language(self) -> str:
        """The language without its region, such as `en` for `en-IN`."""
        return self.language.partition("-")[0].lower()

    def resolve_nodes(self, graph: Graph) -> list[int]:
        return graph.resolve_path(self.path, f"the path of instruction {self.instruction_id}")


class Follower(ExternalSchema):
    demonstration_id: Id
    instruction_id: Id
    path: Viewpoints


class _R2RRoute(Route):
    path_id: Id
    instructions: tuple[str, ...]
    language: str | None = None  # set only in translations of R2R and conversions of RxR


def iterate_guides(path: Path, include_timestamps: bool = True) -> Iterator[Guide]:
    """Streams the guides of `path`. Parsing timed words is slow, so it can be disabled."""
    seen_ids = set()
    for location, values in read_json_records(path):
        for guide in _parse_guides(values, location, include_timestamps):
            if guide.instruction_id in seen_ids:
                raise InputError(
                    f"{location} repeats instruction {guide.instruction_id}; "
                    "if it is a translation, use a separate file for each language"
                )
            seen_ids.add(guide.instruction_id)
            yield guide
    if not seen_ids:
        raise InputError(f"{path} has no instructions")


def read_guides(paths: Sequence[Path], languages: Sequence[str] = ALL_LANGUAGES) -> list[Guide]:
    """Reads guides without their timed words. Files may share ids, as translations do."""
    guides = []
    for path in paths:
        guides += _mark_stationary_routes(list(iterate_guides(path, include_timestamps=False)))
    return select_languages(languages, guides, paths)


def select_languages(
    languages: Sequence[str], guides: list[Guide], paths: Sequence[Path]
) -> list[Guide]:
    split = ", ".join(path.name for path in paths)
    return filter_by_language(languages, guides, split, lambda guide: guide.language)


def read_followers(paths: Sequence[Path], guides: Sequence[Guide]) -> list[tuple[Guide, Follower]]:
    """Pairs each follower with its guide, and with each translation of that guide."""
    followers = []
    for path in paths:
        followers += [Follower.parse(values, source) for source, values in read_json_records(path)]
    by_id = defaultdict(list)
    for guide in guides:
        by_id[guide.instruction_id].append(guide)
    if ids := [record.instruction_id for record in followers if record.instruction_id not in by_id]:
        raise InputError(f"followers refer to unknown instructions {format_name_preview(ids)}")
    return [(guide, record) for record in followers for guide in by_id[record.instruction_id]]


def _mark_stationary_routes(guides: list[Guide]) -> list[Guide]:
    """Marks single-viewpoint routes ("wait there") as stationary, unless they are a test split.

    A test split omits every goal, and its buildings appear in no other split.
    """
    scans_with_goals = {guide.scan for guide in guides if guide.has_goal}
    route_ids = defaultdict(set)
    for guide in guides:
        if guide.scan not in scans_with_goals:
            route_ids[guide.scan].add(guide.path_id or guide.instruction_id)
    if not scans_with_goals or any(len(ids) >= _MIN_TEST_ROUTE_COUNT for ids in route_ids.values()):
        return guides
    update = {"is_stationary": True}
    return [guide if guide.has_goal else guide.model_copy(update=update) for guide in guides]


def _parse_guides(
    values: dict[str, Any], location: str, include_timestamps: bool
) -> Iterator[Guide]:
    if "demonstration_id" in values and "scan" not in values:
        raise InputError(f"{location} is a follower's annotation, expected a guide's")
    if "instructions" not in values:
        words = values.get("timed_instruction") if include_timestamps else None
        yield Guide.parse(values | {"timed_instruction": words or ()}, location)
        return
    route = _R2RRoute.parse(values, location)
    for index, text in enumerate(route.instructions):
        instruction = {"instruction_id": f"{route.path_id}_{index}", "instruction": text}
        labels = {"language": route.language or "en-US", "from_r2r": True}
        yield Guide.parse(vars(route) | instruction | labels, location)
