"""Progress on standard error: a bar on a terminal, and periodic log lines in a file or pipe."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Self, TypeVar

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30.0
Item = TypeVar("Item")


class Progress:
    """Counts completed work. `count` is correct whether or not anything is displayed.

    `startup_message` explains why the first item is slow, such as "compiling".
    """

    def __init__(
        self,
        description: str,
        total: int | None,
        unit: str,
        *,
        initial: int = 0,
        startup_message: str | None = None,
        enabled: bool = True,
    ) -> None:
        self.count, self._total, self._description, self._unit = initial, total, description, unit
        self._startup_message, self._enabled = startup_message, enabled
        self._metrics: dict[str, float] = {}
        # The time and count at the first update, so that the rate excludes startup time.
        self._rate_origin: tuple[float, int] | None = None
        self._last_log_time, self._has_logged = time.monotonic(), False
        self._bar: tqdm | None = None
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._enabled and self._startup_message and self.count != self._total:
            self._log(f"{self._description}: {self._startup_message}")
        if self._enabled and sys.stderr.isatty():
            bar_format = "{percentage:3.0f}%|{bar:20}| {desc}" if self._total else "{desc}"
            bar = tqdm(None, str(self), self._total, initial=self.count, bar_format=bar_format)
            self._bar = self._exit_stack.enter_context(bar)
            self._exit_stack.enter_context(logging_redirect_tqdm([logging.getLogger("adageo_jax")]))
        return self

    def __exit__(self, *exception: object) -> None:
        if self._has_logged and self._bar is None:
            self._log(str(self))
        self._exit_stack.close()

    def update(self, increment: int = 1, **metrics: float) -> None:
        """`metrics`, such as `loss`, are displayed until they are replaced."""
        self.count += increment
        self._metrics |= metrics
        now = time.monotonic()
        is_first_update = self._rate_origin is None
        self._rate_origin = self._rate_origin or (now, self.count)
        if self._bar is not None:
            self._bar.set_description_str(str(self), refresh=False)
            self._bar.update(increment)
        elif self._enabled and (
            now - self._last_log_time >= LOG_INTERVAL_SECONDS
            or (is_first_update and self._startup_message)
        ):
            self._log(str(self))

    def __str__(self) -> str:
        total = "" if self._total is None else f"/{self._total}"
        parts = [f"{self._description}: {self.count}{total} {self._unit}s"]
        if self._rate_origin and self.count > self._rate_origin[1]:
            start_time, start_count = self._rate_origin
            rate = (self.count - start_count) / max(time.monotonic() - start_time, 1e-9)
            parts.append(f"{rate:.3g}/s" if rate < 100 else f"{rate:.0f}/s")
            if self._total and self.count < self._total:
                seconds = round((self._total - self.count) / rate)
                parts.append(f"{datetime.timedelta(seconds=seconds)} remaining")
        return ", ".join([*parts, *(f"{key}={value:.4g}" for key, value in self._metrics.items())])

    def _log(self, message: str) -> None:
        logger.info("%s", message)
        self._last_log_time, self._has_logged = time.monotonic(), True


def track_progress(
    items: Iterable[Item],
    description: str,
    unit: str,
    total: int | None = None,
    startup_message: str | None = None,
) -> Iterator[Item]:
    """Yields `items`, and counts each when the caller requests the next."""
    total = len(items) if isinstance(items, Sized) else total
    with Progress(description, total, unit, startup_message=startup_message) as progress:
        for item in items:
            yield item
            progress.update()
