"""Opens simulators, and keeps idle ones for later rollouts."""

import contextlib
from collections.abc import Callable

from adageo_jax.sim.simulator import Simulator


class SimulatorFactory:
    """Thread-safe. Starting Habitat takes seconds, so a released simulator is reused."""

    def __init__(self, open_simulator: Callable[[], Simulator], use_threads: bool = False) -> None:
        self._open_simulator = open_simulator
        self.use_threads = use_threads  # whether the simulators release the GIL for most of a step
        self._idle_simulators: list[Simulator] = []

    def acquire(self) -> Simulator:
        with contextlib.suppress(IndexError):
            return self._idle_simulators.pop()
        return self._open_simulator()

    def release(self, simulator: Simulator) -> None:
        self._idle_simulators.append(simulator)

    def close(self) -> None:
        while self._idle_simulators:
            self._idle_simulators.pop().close()
