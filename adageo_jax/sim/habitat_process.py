"""The Habitat worker subprocess: startup, remote calls, shutdown and failure diagnosis."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from adageo_jax.core.errors import WorkerError

WORKER_SCRIPT = Path(__file__).with_name("habitat_worker.py")
# Python environment variables that must not leak into Habitat's interpreter.
EXCLUDED_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
ERROR_PATTERN = re.compile(r"error|exception|fail|unable|cannot|not found", re.IGNORECASE)


class HabitatProcess:
    """A Habitat subprocess, called over a dedicated socket since Habitat writes to stdout."""

    def __init__(self, python: str, timeout: float) -> None:
        self._python, self._timeout = python, timeout
        self._socket, worker_socket = socket.socketpair()
        self._socket.settimeout(timeout)
        self._replies = self._socket.makefile("rb")
        self._keep_log = self._interrupted = False
        environment = {key: os.environ[key] for key in os.environ if key not in EXCLUDED_VARIABLES}
        log_descriptor, log_name = tempfile.mkstemp(prefix="adageo-habitat-", suffix=".log")
        self._log_path = Path(log_name)
        with worker_socket, os.fdopen(log_descriptor, "wb") as log:
            try:
                self._process = subprocess.Popen(
                    [python, WORKER_SCRIPT, str(worker_socket.fileno())],
                    stdin=subprocess.PIPE,  # never written: the worker exits when it closes
                    stdout=log,
                    stderr=log,
                    pass_fds=[worker_socket.fileno()],
                    env=environment,
                    start_new_session=True,  # so that `killpg` covers a launcher and its children
                )
            except OSError as error:
                self._release()
                raise WorkerError(f"cannot start Habitat with {python}: {error.strerror}") from None

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls the worker's `method`, and returns a JSON value or a bytearray of pixels."""
        try:
            self._socket.sendall(json.dumps([method, arguments]).encode() + b"\n")
            value, size = json.loads(self._replies.readline())
            pixels = bytearray(size)
            if self._replies.readinto(pixels) == size:
                return pixels or value
        except TimeoutError:
            self._raise_failure(f"did not answer `{method}` in {self._timeout:g} s")
        except (OSError, ValueError):
            pass  # the connection closed before or during the reply
        except BaseException:  # after an interrupt, replies would no longer match requests
            self.close()
            raise
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # wait for the worker to flush its log
        self._raise_failure(f"{_describe_exit(self._process.returncode)} during `{method}`")

    def interrupt(self) -> None:
        """Kills the worker. Thread-safe."""
        self._interrupted = True
        if not self._replies.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # the worker has no state to save

    def close(self) -> None:
        with self._process:
            self.interrupt()
        self._release()

    def _release(self) -> None:
        self._replies.close()
        self._socket.close()
        if not self._keep_log:
            self._log_path.unlink(missing_ok=True)

    def _raise_failure(self, failure: str) -> NoReturn:
        self._keep_log = not self._interrupted
        cause = _extract_cause(self._log_path.read_text(errors="replace"))
        self.close()
        raise WorkerError(
            f"the Habitat worker ({self._python}) {failure}; {cause} (log: {self._log_path})"
        ) from None


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "closed its connection"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _extract_cause(log: str) -> str:
    """Returns the last error message among the final lines of `log`, or else its last line."""
    # Indented lines are stack frames.
    lines = [line for line in log.splitlines() if line[:1].strip()][-8:]
    # `faulthandler` ends its report with every loaded module's name.
    lines = [line for line in lines if not line.startswith("Extension modules:")]
    lines = [*filter(ERROR_PATTERN.search, lines)] or lines
    return f"last output: {lines[-1][:300]}" if lines else "its log is empty"
