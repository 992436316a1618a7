"""Benchmark protocols, and whether a run is comparable with the paper's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from adageo_jax.core.schema import FrozenSchema, flatten_mapping
from adageo_jax.data.episodes import Episode
from adageo_jax.data.languages import ALL_LANGUAGES, ENGLISH
from adageo_jax.settings import Camera, Motion, Settings
from adageo_jax.sim.simulator import Body


class Conditions(FrozenSchema):
    camera: Camera = Camera()
    motion: Motion = Motion()
    max_steps: int = 400


class EvaluationProtocol(FrozenSchema):
    name: str
    conditions: Conditions | None  # None uses the checkpoint's settings
    body: Body = Body()
    force_stop: bool = True  # execute STOP at `max_steps`; if False, such an episode fails
    dtw: Literal["exact", "fastdtw"] = "fastdtw"
    role: str | None = None
    languages: tuple[str, ...] = ALL_LANGUAGES

    @property
    def overrides(self) -> dict[str, Any]:
        return dict(flatten_mapping(self.conditions.model_dump())) if self.conditions else {}


_RXR = Conditions(camera=Camera(hfov=90))
_RXR_HABITAT = Conditions(camera=Camera(elevation=0.88), motion=Motion(turn=30), max_steps=500)
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        EvaluationProtocol(name="own", conditions=None, dtw="exact"),
        EvaluationProtocol(name="r2r", conditions=Conditions()),
        EvaluationProtocol(name="rxr", conditions=_RXR, role="guide", languages=ENGLISH),
        EvaluationProtocol(
            name="rxr-habitat",
            conditions=_RXR_HABITAT,
            body=Body(height=0.88, radius=0.18, slides=False),
            force_stop=False,
            role="guide",
        ),
    )
}
PAPER_SPLIT, PAPER_EPISODE_COUNTS = "val_unseen", {"r2r": 1839, "rxr": 3669}


def detect_benchmark(episodes: Sequence[Episode]) -> str | None:
    if not all("mp3d/" in episode.scene_id for episode in episodes):
        return None
    return "rxr" if episodes[0].instruction.language else "r2r"


def is_r2r_v1_3(episodes: Sequence[Episode]) -> bool:
    """Detects v1-3 by its start headings: multiples of 30 degrees, unlike v1-2's val_unseen."""
    return all(abs(math.remainder(math.degrees(e.start_yaw), 30)) < 0.01 for e in episodes)


def list_departures(
    protocol: EvaluationProtocol, settings: Settings, split: str, episodes: Sequence[Episode]
) -> Iterator[str]:
    """Yields each reason why a run of `episodes` is not comparable with the paper's tables."""
    benchmark = detect_benchmark(episodes)
    if benchmark is None:
        yield "Its scenes are not Matterport's."
        return
    paper_protocol, count = PROTOCOLS[benchmark], PAPER_EPISODE_COUNTS[benchmark]
    if (split, len(episodes)) != (PAPER_SPLIT, count):
        yield f"It has {len(episodes):,} episodes of {split}, not all {count:,} of {PAPER_SPLIT}."
    if benchmark == "r2r" and not is_r2r_v1_3(episodes):
        yield "Its start rotations are not those of R2R-CE v1-3, so it is probably v1-2."
    is_english = all((e.instruction.language or "en").startswith("en") for e in episodes)
    if protocol.role == "follower" or not is_english:
        yield "Its episodes are not the English guides'."
    yield from list_differences(protocol, settings, paper_protocol)


def list_differences(
    protocol: EvaluationProtocol, settings: Settings, other: EvaluationProtocol
) -> list[str]:
    protocol_keys = {"body", "force_stop"}
    values = protocol.model_dump(include=protocol_keys) | settings.model_dump()
    actual = dict(flatten_mapping(values))
    expected = dict(flatten_mapping(other.model_dump(include=protocol_keys))) | other.overrides
    return [f"Its {k} is {actual[k]}, not {v}." for k, v in expected.items() if actual[k] != v]
