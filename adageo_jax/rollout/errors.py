"""How a run of rollouts ends early: with failed episodes, or on a stop signal."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from adageo_jax.core.errors import AdaGeoError, RunError
from adageo_jax.core.signals import StoppedBySignal

logger = logging.getLogger(__name__)


class FailedEpisodesError(RunError):
    """Every episode has run, and those in `errors` failed."""

    def __init__(self, errors: Sequence[AdaGeoError]) -> None:
        super().__init__(errors)  # so that it can be pickled
        self.errors = errors

    def __str__(self) -> str:
        return (
            f"{len(self.errors)} of the episodes failed, so the run is incomplete; "
            f"the same command resumes it. The first was {self.errors[0]}"
        )


class StoppedWithBusyWorkers(StoppedBySignal):
    """A thread is still in its step, which may be compiling."""


@contextlib.contextmanager
def exit_without_busy_workers() -> Iterator[None]:
    """XLA cannot cancel a compilation, and a normal exit would wait minutes for its threads."""
    try:
        yield
    except StoppedWithBusyWorkers as stop:
        logger.info("adageo: %s", stop)
        os._exit(128 + stop.signal_number)


def get_stop_signal() -> int:
    """The signal whose exception is propagating in this thread, or 0."""
    error = sys.exception()
    while error and not isinstance(error, StoppedBySignal | KeyboardInterrupt):
        error = error.__context__
    return getattr(error, "signal_number", signal.SIGINT) if error else 0
