"""A replica's throughput, idle time and action probability mass."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from adageo_jax.core.actions import LOW_ACTION_PROBABILITY
from adageo_jax.policy.results import ActionProbabilityMass

logger = logging.getLogger(__name__)

CHECKED_STEP_COUNT = 4  # each check is a matmul with the whole output head


class UsageMonitor:
    """A thread-safe step timer. Timing excludes the first step, which compiles."""

    def __init__(self) -> None:
        self.on_first_step: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._running_count = self._step_count = self._untimed_step_count = self._check_count = 0
        self._start_time = self._last_end_time = self._idle_seconds = 0.0
        self._action_masses: list[float] = []

    @contextlib.contextmanager
    def measure_step(self, slot_count: int) -> Iterator[None]:
        with self._lock:
            if self._step_count and not self._running_count:
                self._idle_seconds += time.monotonic() - self._last_end_time
            self._running_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._running_count -= 1
                self._last_end_time = time.monotonic()
                if not self._step_count:
                    self._start_time, self._untimed_step_count = self._last_end_time, slot_count
                    self.on_first_step()
                self._step_count += slot_count

    def check_action_mass(
        self, episode_step_count: int, compute_mass: Callable[[], ActionProbabilityMass]
    ) -> None:
        """Calls `compute_mass` once for each of the first `CHECKED_STEP_COUNT` step indices."""
        with self._lock:
            if self._check_count >= min(CHECKED_STEP_COUNT, episode_step_count):
                return
            self._check_count += 1
        mass = compute_mass()
        if mass.is_low and min(self._action_masses, default=1) >= LOW_ACTION_PROBABILITY:
            logger.warning("WARNING: %s", mass)
        self._action_masses.append(mass.total)

    def get_metrics(self) -> dict[str, Any]:
        return {
            "steps": self._step_count,
            "untimed_steps": self._untimed_step_count,
            "seconds": self._last_end_time - self._start_time,
            "waited": self._idle_seconds,
            "action_shares": self._action_masses,
        }
