"""Orders the requests of one open episode, which may be delayed, repeated or concurrent.

A session runs on the event loop. Only its worker's methods run in the executor.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from typing import TypeVar

from adageo_jax.core.actions import Action
from adageo_jax.serve.episode_worker import EpisodeWorker
from adageo_jax.serve.protocol import Limits, RequestError

T = TypeVar("T")


class Session:
    def __init__(
        self,
        worker: EpisodeWorker,
        limits: Limits,
        executor: Executor,
        on_end: Callable[["Session", str], None],
    ) -> None:
        self.worker, self._limits, self._executor, self._on_end = worker, limits, executor, on_end
        self.responses: list[tuple[bytes, str]] = []  # by step: the frame's digest and the JSON
        self._operator_actions: dict[int, Action] = {}
        self._lock, self._request_count = asyncio.Lock(), 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_started = False
        self._end_reason: str | None = None

    async def start_episode(self) -> None:
        with self._track_request():
            async with self._lock:
                self._require_open()
                if not self._is_started:
                    await self._run_in_executor(self.worker.start_episode)
                    self._is_started = True

    async def run_step(self, step_index: int, read_body: Callable[[], Awaitable[bytes]]) -> str:
        """Returns the `Answer` as JSON. A retry waits for the original and gets the same text."""
        with self._track_request():
            upload = await read_body()  # read before locking, so a stalled upload blocks nothing
            digest = hashlib.sha256(upload).digest()
            async with self._lock:
                self._require_open()
                if step_index >= len(self.responses):
                    self._require_next_step(step_index)
                    answer = await self._run_in_executor(self.worker.run_step, step_index, upload)
                    self.responses.append((digest, answer.model_dump_json()))
                original_digest, response = self.responses[step_index]
                if original_digest != digest:
                    raise RequestError(
                        "conflict",
                        f"step {step_index} was answered for another frame; resend the same "
                        f"bytes, or continue with step {len(self.responses)}",
                    )
                return response

    async def record_operator_action(self, step_index: int, action: Action) -> None:
        with self._track_request():
            async with self._lock:
                self._require_open()
                if self.worker.writer is None:
                    raise RequestError("not_recording", "the server runs without --record")
                if step_index >= len(self.responses):
                    raise RequestError("out_of_order", f"step {step_index} has not been answered")
                if step_index not in self._operator_actions:
                    await self._run_in_executor(self.worker.record_override, step_index, action)
                    self._operator_actions[step_index] = action
                if (recorded_action := self._operator_actions[step_index]) != action:
                    message = f"step {step_index} has the operator action {recorded_action.name}"
                    raise RequestError("conflict", message)

    async def close(self) -> None:
        """Ends the episode after any running step, which still uses the episode's KV caches."""
        async with self._lock:
            self._finish_episode("was closed")

    async def _run_in_executor(self, function: Callable[..., T], *arguments: object) -> T:
        """Runs `function`. A server error ends the episode, whose state may be partly updated."""
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._executor, function, *arguments)
        except RequestError as error:
            if error.status_code >= 500 or not self._is_started:
                self._finish_episode(f"ended: {error.detail}")
            raise
        except Exception:
            self._finish_episode("ended: the server failed")
            raise

    @contextlib.contextmanager
    def _track_request(self) -> Iterator[None]:
        """Counts a request and pauses the idle timer, so an episode never expires in a step."""
        if self._request_count >= self._limits.requests_per_episode:
            message = f"the episode has its limit of {self._request_count} concurrent requests"
            raise RequestError("too_many_requests", message)
        self._request_count += 1
        self._cancel_idle_timer()
        try:
            yield
        finally:
            self._request_count -= 1
            if not self._request_count and self._end_reason is None:
                timeout = self._limits.idle_seconds
                self._idle_timer = asyncio.get_running_loop().call_later(
                    timeout, self._finish_episode, f"expired after {timeout:g} s with no request"
                )

    def _require_open(self) -> None:
        if self._end_reason is not None:
            raise create_ended_error(self._end_reason)

    def _require_next_step(self, step_index: int) -> None:
        next_index = len(self.responses)
        if next_index == self.worker.settings.max_steps:
            raise RequestError("out_of_order", f"the episode has reached max_steps={next_index}")
        if step_index != next_index:
            raise RequestError("out_of_order", f"the next step is {next_index}, not {step_index}")

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()

    def _finish_episode(self, reason: str) -> None:
        if self._end_reason is None:
            self._end_reason = reason
            self._cancel_idle_timer()
            self.worker.release_episode()
            self._on_end(self, reason)


def create_ended_error(reason: str) -> RequestError:
    return RequestError("episode_ended", f"the episode {reason}; open a new episode")
