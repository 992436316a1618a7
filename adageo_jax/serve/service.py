"""Holds the open episodes and assigns each to a policy replica."""

import importlib.metadata
import logging
import secrets
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from adageo_jax.data.served import RecordingDirectory
from adageo_jax.policy.policy import release_freed_memory
from adageo_jax.policy.replica import CHECKED_STEP_COUNT, PolicyReplica
from adageo_jax.serve.episode_worker import EpisodeWorker
from adageo_jax.serve.frames import CompiledSizes
from adageo_jax.serve.protocol import Info, Limits, Opened, Opening, RequestError
from adageo_jax.serve.sessions import Session, create_ended_error
from adageo_jax.settings import Settings

logger = logging.getLogger(__name__)

VERSION = importlib.metadata.version("adageo-jax")
MAX_DEFAULT_EPISODES = 16  # per device, whose compute time the episodes share
_MAX_END_REASONS = 1024


class Service:
    """Rejects requests until `warm_up_replicas` returns. Async methods need the event loop."""

    def __init__(
        self, settings: Settings, limits: Limits, recordings: RecordingDirectory | None = None
    ) -> None:
        self.settings, self.limits, self._recordings = settings, limits, recordings
        self._replicas: Sequence[PolicyReplica] = ()
        self._compiled_sizes = CompiledSizes(settings.camera)
        self._sessions: dict[str, Session] = {}
        self._end_reasons: dict[str, str] = {}  # by episode id, oldest first
        self._episode_count = self._ended_step_count = 0

    def warm_up_replicas(self, replicas: Sequence[PolicyReplica]) -> None:
        """Compiles the step on every device, and sets `limits.episodes` if it is None."""
        for replica in replicas:
            self._run_warmup_steps(replica)
        max_episodes = self.limits.episodes or len(replicas) * min(
            replica.count_fitting_episodes(len(replicas), MAX_DEFAULT_EPISODES)
            for replica in replicas
        )
        self.limits = self.limits.model_copy(update={"episodes": max_episodes})
        self._executor = ThreadPoolExecutor(max_episodes, "episode")  # one thread per episode
        self._replicas = replicas

    def require_ready(self) -> None:
        if not self._replicas:
            raise RequestError("starting", "the server is loading and compiling the policy")

    def get_info(self) -> Info:
        self.require_ready()
        return Info(
            version=VERSION,
            camera=self.settings.camera,
            motion=self.settings.motion,
            max_steps=self.settings.max_steps,
            limits=self.limits,
            open_episodes=len(self._sessions),
            recording=self._recordings is not None,
        )

    def get_totals(self) -> dict[str, int]:
        open_step_count = sum(len(session.responses) for session in self._sessions.values())
        return {"episodes": self._episode_count, "steps": self._ended_step_count + open_step_count}

    async def open_episode(self, request: Opening) -> Opened:
        self.require_ready()
        session = self._find_session(request) or self._create_session(request)
        await session.start_episode()
        episode_id, writer = session.worker.episode_id, session.worker.writer
        return Opened(episode_id=episode_id, recording=writer.name if writer else None)

    async def close_episode(self, episode_id: str) -> None:
        if episode_id not in self._end_reasons:
            await self.get_session(episode_id).close()

    def get_session(self, episode_id: str) -> Session:
        if episode_id in self._sessions:
            return self._sessions[episode_id]
        if episode_id in self._end_reasons:
            raise create_ended_error(self._end_reasons[episode_id])
        message = "episode_id is unknown: the server may have restarted; open a new episode"
        raise RequestError("unknown_episode", message)

    def _run_warmup_steps(self, replica: PolicyReplica) -> None:
        """Compiles the step and runs the replica's slow checks before the first client request."""
        camera = self.settings.camera
        grey_frame = np.full((camera.height, camera.width, 3), 128, np.uint8)
        with replica.use_device():
            episode = replica.policy.start("Walk forward and stop.")
            for _ in range(min(CHECKED_STEP_COUNT, self.settings.max_steps)):
                replica.step(episode, grey_frame)

    def _find_session(self, request: Opening) -> Session | None:
        for session in self._sessions.values() if request.request_id else ():
            if session.worker.request == request:
                return session
            if session.worker.request.request_id == request.request_id:
                raise RequestError("conflict", "this request_id has opened a different episode")
        return None

    def _create_session(self, request: Opening) -> Session:
        settings, limits = self.settings, self.limits
        if len(self._sessions) == limits.episodes:
            raise RequestError(
                "full",
                f"the server has its limit of {limits.episodes} open episodes; an episode ends "
                f"when it is closed, or after {limits.idle_seconds:g} s with no request",
            )
        episode_counts = Counter(session.worker.replica for session in self._sessions.values())
        replica = min(self._replicas, key=lambda replica: episode_counts[replica])
        episode_id = secrets.token_hex(16)  # random, so that ids stay unique across restarts
        writer = None
        if self._recordings:
            writer = self._recordings.create_writer(episode_id, request.instruction, request.hfov)
        max_pixels = limits.frame_pixels
        worker = EpisodeWorker(
            episode_id, request, replica, settings, max_pixels, self._compiled_sizes, writer
        )
        self._sessions[episode_id] = Session(worker, limits, self._executor, self._remove_session)
        self._episode_count += 1
        return self._sessions[episode_id]

    def _remove_session(self, session: Session, end_reason: str) -> None:
        episode_id, step_count = session.worker.episode_id, len(session.responses)
        del self._sessions[episode_id]
        self._end_reasons[episode_id] = end_reason
        if len(self._end_reasons) > _MAX_END_REASONS:
            del self._end_reasons[next(iter(self._end_reasons))]
        self._executor.submit(release_freed_memory)  # or thread heaps stay at their peak size
        self._ended_step_count += step_count
        logger.info("episode %.8s, of %d steps, %s", episode_id, step_count, end_reason)
