"""Graceful shutdown on SIGTERM, SIGHUP and Ctrl-C.

By default the signal raises an exception, so that `with` blocks end child processes and remove
partial files. A loop that has state to save calls `defer_stop_signals` instead.
"""

import contextlib
import dataclasses
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType

SignalHandler = Callable[[int, FrameType | None], object] | signal.Handlers
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
RETRY_DELAY_SECONDS = 0.05


class StoppedBySignal(SystemExit):
    """Exits a command with status 128 + `signal_number`. `detail` describes the saved state."""

    def __init__(self, signal_number: int, detail: str = "") -> None:
        super().__init__(128 + signal_number)
        self.signal_number, self.detail = signal_number, detail

    def __str__(self) -> str:
        message = f"stopped by {signal.Signals(self.signal_number).name}"
        return f"{message}: {self.detail}" if self.detail else message


@dataclasses.dataclass
class StopRequest:
    signal_number: int = 0  # the first stop signal received, or 0


@contextlib.contextmanager
def defer_stop_signals() -> Iterator[StopRequest]:
    """Records a stop signal for the caller to poll. A subsequent Ctrl-C raises immediately."""
    request = StopRequest()

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        if request.signal_number and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = request.signal_number or signal_number
        discard_closed_output()

    with handle_signals(STOP_SIGNALS, record_signal):
        yield request


@contextlib.contextmanager
def raise_on_stop_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP raise `StoppedBySignal`, as Ctrl-C raises `KeyboardInterrupt`."""
    previous_hook = sys.unraisablehook

    def raise_stop(signal_number: int, frame: FrameType | None) -> None:
        discard_closed_output()
        # A scheduler and a parent process may both signal. A repeat must not abort cleanup.
        if not _is_stopping():
            raise StoppedBySignal(signal_number)

    def retry_signal(unraisable: "sys.UnraisableHookArgs") -> None:
        """Resends a signal whose exception was discarded in a finalizer or JAX's `gc` callback."""
        if isinstance(unraisable.exc_value, StoppedBySignal):
            arguments = threading.main_thread().ident, unraisable.exc_value.signal_number
            threading.Timer(RETRY_DELAY_SECONDS, signal.pthread_kill, arguments).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = retry_signal
    try:
        with handle_signals([signal.SIGTERM, signal.SIGHUP], raise_stop):
            yield
    finally:
        sys.unraisablehook = previous_hook


@contextlib.contextmanager
def handle_signals(signal_numbers: Iterable[int], handler: SignalHandler) -> Iterator[None]:
    """Installs `handler` for the block. Does nothing outside the main thread."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers:
                is_ignored = signal.getsignal(signal_number) == signal.SIG_IGN
                if is_ignored and signal_number == signal.SIGHUP:
                    continue  # `nohup` ignores SIGHUP, so keep it ignored
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield


def propagate_stop_status(return_code: int) -> None:
    for signal_number in STOP_SIGNALS:
        if return_code in (128 + signal_number, -signal_number):
            raise StoppedBySignal(signal_number)


def discard_closed_output() -> None:
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, events in poller.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), descriptor)


def _is_stopping() -> bool:
    error = sys.exception()
    while error and not isinstance(error, StoppedBySignal | KeyboardInterrupt):
        error = error.__context__
    return error is not None
