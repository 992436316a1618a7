"""An evaluation: validate the inputs, run the episodes that have no row, and summarise."""

import dataclasses
import functools
import importlib.metadata
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import resolve_path
from adageo_jax.eval import protocols
from adageo_jax.eval.predictions import is_rxr, write_predictions
from adageo_jax.eval.runs import RunWriter, StoredRun, validate_resume, validate_run_directory
from adageo_jax.eval.selection import EpisodeSelection, Shard, hash_episodes
from adageo_jax.eval.summary import summarize_jobs, summarize_rows
from adageo_jax.policy import replica
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.rollout.simulator_factory import SimulatorFactory
from adageo_jax.settings import Settings
from adageo_jax.sim.habitat_simulator import DEFAULT_TIMEOUT_SECONDS
from adageo_jax.sim.scenes import check_scenes, find_scene_directory, hash_scenes, open_simulator
from adageo_jax.sim.simulator import Simulator

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvaluationRequest:
    data: Path
    split: str
    output_directory: Path
    protocol: protocols.EvaluationProtocol
    overrides: Mapping[str, Any]  # setting overrides, including the protocol's
    checkpoint: str | None = None  # None runs the expert
    scenes: Path | None = None
    habitat_python: str | None = None
    episodes: Sequence[str] | None = None
    only_scenes: Sequence[str] | None = None
    limit: int | None = None
    teacher_forced: bool = False
    allow_other_motion: bool = False
    shard: Shard | None = None
    in_flight: int | None = None
    worker_timeout: float = DEFAULT_TIMEOUT_SECONDS
    record: int = 0


class Evaluation:
    def __init__(self, request: EvaluationRequest) -> None:
        """Validates `request`, without importing JAX or writing any file."""
        self.request = request
        validate_run_directory(request.output_directory)
        if request.teacher_forced and not request.checkpoint:
            raise InputError("--teacher-forced needs a --checkpoint")
        self.checkpoint = Checkpoint(request.checkpoint) if request.checkpoint else None
        base_settings = self.checkpoint.manifest.settings if self.checkpoint else Settings()
        self.settings = base_settings.override(request.overrides)
        if self.checkpoint and not request.allow_other_motion:
            replica.require_trained_motion(self.checkpoint, self.settings, "give --protocol own")

        data, split, protocol = request.data, request.split, request.protocol
        self.selection = EpisodeSelection.read(
            data, split, protocol, request.episodes, request.only_scenes, request.limit
        )
        if not self.selection.has_goals and (request.teacher_forced or not request.checkpoint):
            raise InputError(
                f"split {request.split!r} has no goals, so there is no path to follow; "
                "a test split needs --checkpoint, without --teacher-forced"
            )
        self.scenes = request.scenes or find_scene_directory(request.data)
        check_scenes(self.scenes, self.selection.episodes, request.habitat_python)
        self.scene_fingerprints = hash_scenes(self.scenes, self.selection.episodes)

        self._legacy_values: dict[str, Any] = {
            f"settings.{key}": plugin.legacy_label
            for key, plugin in self.settings.memory.plugins.items()
        }
        if self.checkpoint:
            self._legacy_values["checkpoint_fingerprint"] = self.checkpoint.storage_fingerprint
        if (stored_run := StoredRun(request.output_directory)).read_finished_ids():
            rows = stored_run.read_rows()
            validate_resume(stored_run.directory, self._description, rows, self._legacy_values)
        logger.info("protocol: %s\nsettings: %s", request.protocol.name, self.settings)

    def run(self) -> dict[str, Any]:
        """Returns the metrics of all finished episodes, including those of other jobs."""
        from adageo_jax.eval.job import Job  # imports SciPy and PyAV

        request, episodes = self.request, self.selection.episodes
        shard_episodes = request.shard.select_episodes(episodes) if request.shard else episodes
        writer = Job(self, shard_episodes).run()

        stored = StoredRun(request.output_directory)
        ids = [episode.episode_id for episode in episodes]
        finished_ids = stored.read_finished_ids()
        summary = (
            {"complete": finished_ids.issuperset(ids)}
            | summarize_rows(stored.read_rows(filter(finished_ids.__contains__, ids)))
            | summarize_jobs(stored.read_jobs())
            | writer.description
        )
        del summary["scene_fingerprints"]
        requested_ids = filter(finished_ids.__contains__, ids[: request.record])
        if unrecorded_count := sum(not row["recording"] for row in stored.read_rows(requested_ids)):
            logger.warning(
                "WARNING: %(count)d episodes had already finished with no recording; to record "
                "them, run --limit %(record)d --record %(record)d into another directory",
                {"count": unrecorded_count, "record": request.record},
            )
        if summary["complete"]:
            if not self.selection.has_goals:
                path = write_predictions(stored, episodes, self.settings.motion.turn)
                summary["predictions"] = path.name
                summary["not_for_leaderboard"] = self._find_leaderboard_violation()
            if stored.summary is None or finished_ids != writer.finished_ids:
                writer.finish(ids, summary)
        return summary

    def create_simulator_factory(self, gpu_index: int) -> SimulatorFactory:
        request, camera, motion = self.request, self.settings.camera, self.settings.motion
        python, timeout = request.habitat_python, request.worker_timeout
        body = request.protocol.body
        open_on_gpu = functools.partial(
            open_simulator, self.scenes, camera, motion, python, body, gpu_index, timeout
        )
        return SimulatorFactory(open_on_gpu, use_threads=bool(request.habitat_python))

    def create_writer(self, simulator: Simulator) -> RunWriter:
        versions = self._description["versions"] | simulator.versions
        description = self._description | {"versions": versions}
        shard = str(self.request.shard) if self.request.shard else None
        return RunWriter(self.request.output_directory, description, shard, self._legacy_values)

    def _find_leaderboard_violation(self) -> str | None:
        protocol, episodes = self.request.protocol, self.selection.episodes
        if len(episodes) < (file_count := self.selection.file_episode_count):
            return f"they cover {len(episodes):,} of the file's {file_count:,} episodes"
        official_protocol = protocols.PROTOCOLS["rxr-habitat"]
        changes = protocols.list_differences(protocol, self.settings, official_protocol)
        if is_rxr(episodes) and changes:
            return f"RxR's leaderboard needs --protocol rxr-habitat. {changes[0]}"
        return None

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        """The content of `run.json`, without the simulator's versions."""
        request, episodes, checkpoint = self.request, self.selection.episodes, self.checkpoint
        protocol, settings = request.protocol, self.settings
        departures = list(protocols.list_departures(protocol, settings, request.split, episodes))
        departures += ["It is teacher-forced."] * request.teacher_forced
        packages = ("adageo-jax", "numpy", *(("jax", "jaxlib", "flax") if checkpoint else ()))
        return {
            "agent": "policy" if checkpoint else "expert",
            "checkpoint": checkpoint and str(resolve_path(checkpoint.directory)),
            "checkpoint_fingerprint": checkpoint and checkpoint.fingerprint,
            "simulator": "habitat" if request.habitat_python else "built-in",
            "data": str(request.data.absolute()),
            "split": request.split,
            "protocol": protocol.model_dump(mode="json", exclude={"conditions"}),
            "split_episodes": self.selection.split_episode_count,
            "chosen_episodes": len(episodes),
            "episodes_fingerprint": hash_episodes(episodes, self.selection.truths),
            "scene_fingerprints": self.scene_fingerprints,
            "settings": settings.model_dump(),
            "teacher_forced": request.teacher_forced,
            "versions": {name: importlib.metadata.version(name) for name in packages},
            "benchmark": None if departures else protocols.detect_benchmark(episodes),
            "departures": departures,
        }
