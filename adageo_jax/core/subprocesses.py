"""Running `adageo` commands in child processes, which end when their parent does."""

import contextlib
import json
import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from adageo_jax.core.errors import RunError
from adageo_jax.core.signals import propagate_stop_status

logger = logging.getLogger(__name__)


def run_commands_concurrently(
    commands: Iterable[Sequence[object]], environment: Mapping[str, str] | None = None
) -> list[dict[str, Any]]:
    """Runs `commands` concurrently, and returns their JSON results.

    On any exception, each child gets SIGTERM and time to save. The user's environment variables
    override `environment`.
    """
    children: list[tuple[str, subprocess.Popen[bytes]]] = []
    with contextlib.ExitStack() as pipes:
        try:
            for command in commands:
                arguments = list(map(str, command))
                logger.info("$ adageo %s", shlex.join(arguments))
                # Each child has a pipe that closes with this block or process, even on SIGKILL.
                read_descriptor, write_descriptor = os.pipe()
                pipes.callback(os.close, read_descriptor)
                pipes.callback(os.close, write_descriptor)
                process = subprocess.Popen(
                    [sys.executable, "-m", "adageo_jax.cli.child", *arguments, "--json"],
                    stdin=read_descriptor,
                    stdout=subprocess.PIPE,
                    env={**(environment or {}), **os.environ},
                )
                children.append((arguments[0], process))
            return [_read_result(name, process) for name, process in children]
        finally:
            _stop_processes([process for _, process in children])


def _read_result(name: str, process: subprocess.Popen[bytes]) -> dict[str, Any]:
    output, _ = process.communicate()
    propagate_stop_status(process.returncode)
    if process.returncode:
        raise RunError(f"`adageo {name}` ended with status {process.returncode}")
    return json.loads(output)


def _stop_processes(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        with process:  # `__exit__` waits for the process
            if process.stdout and not process.stdout.closed:
                process.stdout.read()
