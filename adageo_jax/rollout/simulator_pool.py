"""The simulators of one batch, advanced in the caller's thread or in one thread each."""

import contextlib
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from adageo_jax.rollout.simulator_worker import AgentReply, SimulatorWorker
from adageo_jax.sim.simulator import Frame

# A batch steps without the slots that take longer than this, such as one that loads a scene.
STRAGGLER_TIMEOUT_SECONDS = 0.1


class SimulatorPool:
    """Suits simulators that compute in Python, for which threads would only contend."""

    def __init__(self, workers: Sequence[SimulatorWorker[Any]]) -> None:
        self.workers = workers

    def advance(self, replies: Mapping[int, AgentReply]) -> dict[int, Frame]:
        """The next frames, by slot index. Empty once every worker has finished."""
        frames = {index: self.workers[index].advance(reply) for index, reply in replies.items()}
        return {index: frame for index, frame in frames.items() if frame is not None}

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


class ThreadedSimulatorPool(SimulatorPool):
    def __init__(self, workers: Sequence[SimulatorWorker[Any]]) -> None:
        super().__init__(workers)
        # Each request holds one reply. None ends the thread.
        self._requests = [queue.SimpleQueue[tuple[AgentReply] | None]() for _ in workers]
        self._responses = queue.SimpleQueue[tuple[int, Frame | BaseException | None]]()
        self._pending_count = 0
        self._threads = [
            threading.Thread(target=self._serve_requests, args=[index], daemon=True)
            for index in range(len(workers))
        ]
        for thread in self._threads:
            thread.start()

    def advance(self, replies: Mapping[int, AgentReply]) -> dict[int, Frame]:
        for index, reply in replies.items():
            self._requests[index].put((reply,))
        self._pending_count += len(replies)
        frames: dict[int, Frame] = {}
        deadline = 0.0
        with contextlib.suppress(queue.Empty):
            while self._pending_count:
                timeout = max(deadline - time.monotonic(), 0) if frames else None
                index, response = self._responses.get(timeout=timeout)
                self._pending_count -= 1
                if isinstance(response, BaseException):
                    raise response
                if response is not None:
                    frames[index] = response
                    deadline = deadline or time.monotonic() + STRAGGLER_TIMEOUT_SECONDS
        return frames

    def close(self) -> None:
        for requests in self._requests:
            requests.put(None)
        for thread in self._threads:
            thread.join()

    def _serve_requests(self, index: int) -> None:
        with contextlib.closing(self.workers[index]) as worker:
            while request := self._requests[index].get():
                try:
                    self._responses.put((index, worker.advance(*request)))
                except BaseException as error:
                    self._responses.put((index, error))
