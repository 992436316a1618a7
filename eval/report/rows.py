"""The report's representation of a run, for every input format."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from adageo_jax.core.schema import FrozenSchema
from adageo_jax.eval.metrics import Scores
from adageo_jax.settings import Motion

Rate = Annotated[float, pydantic.Field(ge=0, le=1.000001)]
ActionIndex = Annotated[int, pydantic.Field(ge=0, le=3)]
Point = tuple[float, float, float]


class EpisodeSummary(NamedTuple):
    """The fields of a row that are kept in memory after its steps are written to the page."""

    id: str
    scene: str | None
    route: str | None
    instruction: str | None
    language: str | None
    shortest: float | None
    steps: int | None
    cache_mib: float | None
    scores: Scores
    choices: bytes | None  # the action that the agent selected at each step
    labels: bytes | None  # the ground-truth actions, if the run was teacher-forced
    forced_stop: bool  # the step limit chose the last action, so `choices` omits it
    failed: bool

    def get_metric(self, name: str) -> float | None:
        return getattr(self.scores, "success" if name == "sr" else name)

    def to_row(self) -> dict[str, Any]:
        steps = {"actions": self.labels or b"", "predicted": self.choices or b""}
        return vars(self.scores) | steps | {"cache_mib": self.cache_mib}


class Row(FrozenSchema):
    model_config = pydantic.ConfigDict(extra="ignore", coerce_numbers_to_str=True)

    episode_id: str
    trajectory_id: str | None = None
    scene_id: str | None = None
    instruction: str | None = None
    language: str | None = None
    success: Rate | None
    os: Rate | None = None
    spl: Rate | None = None
    ndtw: Rate | None = None
    sdtw: Rate | None = None
    ne: float | None = None
    path_length: float | None = None
    shortest: float | None = None
    steps: int | None = None
    cache_mib: float | None = None
    forced_stop: bool = False
    failed: bool = False  # the episode ended with an error
    turn_degrees: float | None = None  # set if the turn angle may vary between episodes
    actions: list[ActionIndex] | None = None
    predicted: list[ActionIndex] | None = None
    operated: list[int] | None = None  # the steps at which an operator chose the action
    positions: list[Point] | None = None
    reference: list[Point] | None = None
    goals: list[Point] | None = None
    logprobs: list[tuple[float, float, float, float]] | None = None
    recording: str | None = None

    @property
    def scene_name(self) -> str | None:
        """Other projects' logs have SCAN where episode files have mp3d/SCAN/SCAN.glb."""
        return self.scene_id and re.sub(r"^(?:.*/)?([^/]+)/\1\.glb$", r"\1", self.scene_id)

    def to_summary(self) -> EpisodeSummary:
        agent_actions = self.actions[:-1] if self.actions and self.forced_stop else self.actions
        choices = self.predicted or agent_actions
        return EpisodeSummary(
            id=self.episode_id,
            scene=self.scene_name,
            route=self.trajectory_id,
            instruction=self.instruction,
            language=self.language,
            shortest=self.shortest,
            steps=self.steps,
            cache_mib=self.cache_mib,
            scores=Scores.from_row(vars(self)),
            choices=bytes(choices) if choices else None,
            labels=bytes(self.actions) if self.predicted and self.actions else None,
            forced_stop=self.forced_stop,
            failed=self.failed,
        )


@dataclasses.dataclass
class Source:
    path: Path
    rows: Iterable[Row]  # may be a single-use iterator
    description: dict[str, Any]  # the run's metadata; nearly empty for an external log
    is_finished: bool | None  # None if unknown
    expected_count: int | None  # the episode count of the finished run
    notes: list[str] = dataclasses.field(default_factory=list)
    is_external: bool = False  # the log was written by another project
    status: str | None = None  # replaces the status that the other fields imply

    @property
    def motion(self) -> Motion | None:
        values = self.description.get("settings", {}).get("motion")
        # Not validated: the limits on settings may be stricter than when the run was stored.
        return Motion.model_construct(**values) if values else None
