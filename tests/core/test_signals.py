"""Stop signals: exit statuses, cleanup, closed terminals and child processes."""

import contextlib
import functools
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from adageo_jax.cli import houses
from adageo_jax.core.signals import (
    STOP_SIGNALS,
    StoppedBySignal,
    defer_stop_signals,
    handle_signals,
    raise_on_stop_signals,
)
from tests.support.processes import is_lock_released, wait_until

# Configs are executable, so this one simulates a training loop with a slow checkpoint save.
CHILD_CONFIG = """
import fcntl, os, pathlib, time
from adageo_jax.core.signals import StoppedBySignal, defer_stop_signals

directory = pathlib.Path(__file__).parent
lock = open(directory / "alive", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
with defer_stop_signals() as stop:
    (directory / "pid").write_text(str(os.getpid()))
    (directory / "started").touch()
    for _ in range(3000):
        if not stop.signal_number:
            time.sleep(0.01)
    time.sleep(0.4)
    os.write(2, b"saving\\n")
    (directory / "saved").touch()
raise StoppedBySignal(stop.signal_number)
"""
PARENT_PROGRAM = """
import signal, sys
from adageo_jax.cli import main
from adageo_jax.core.subprocesses import run_commands_concurrently

signal.signal(signal.SIGINT, signal.default_int_handler)  # the test runner may ignore these two
signal.signal(signal.SIGHUP, signal.SIG_DFL)
main._run_command = lambda argv: run_commands_concurrently([argv])
sys.exit(main.main())
"""


@pytest.fixture(autouse=True)
def reset_signal_handlers():
    with contextlib.ExitStack() as stack:
        stack.enter_context(handle_signals([signal.SIGINT], signal.default_int_handler))
        stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL))
        yield


@contextlib.contextmanager
def start_parent(directory, stderr=subprocess.PIPE):
    (directory / "config.py").write_text(CHILD_CONFIG)
    arguments = "train", "--config", directory / "config.py", "--data=x", "--out", directory / "run"
    command = [sys.executable, "-c", PARENT_PROGRAM, *arguments]
    with subprocess.Popen(command, stderr=stderr, text=True, start_new_session=True) as parent:
        try:
            assert wait_until((directory / "started").exists, timeout=60)
            yield parent
        finally:
            parent.kill()


@pytest.mark.parametrize("signal_number", STOP_SIGNALS)
def test_stopped_command_exits_with_signal_status(cli, monkeypatch, tmp_path, signal_number):
    monkeypatch.setattr(houses, "run_command", lambda _: signal.raise_signal(signal_number))
    cli.text("houses", "--out", tmp_path, status=128 + signal_number)
    assert cli.stderr.endswith(f" adageo: stopped by {signal_number.name}\n")
    assert "error" not in cli.stderr


@pytest.mark.parametrize("signal_number", STOP_SIGNALS)
def test_deferred_signal_is_recorded_until_next_interrupt(signal_number):
    with pytest.raises(KeyboardInterrupt), defer_stop_signals() as stop:
        signal.raise_signal(signal_number)
        signal.raise_signal(signal.SIGTERM)
        recorded_number = stop.signal_number
        signal.raise_signal(signal.SIGINT)
    assert recorded_number == signal_number


def test_ignored_hangup_stays_ignored():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with raise_on_stop_signals(), defer_stop_signals() as stop:
        signal.raise_signal(signal.SIGHUP)
    assert stop.signal_number == 0


def test_second_signal_does_not_abort_cleanup():
    with pytest.raises(StoppedBySignal, match="SIGHUP"), raise_on_stop_signals():
        try:
            signal.raise_signal(signal.SIGHUP)
        finally:
            signal.raise_signal(signal.SIGTERM)


def test_signal_inside_finalizer_is_not_lost():
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(StoppedBySignal, match="SIGTERM"), raise_on_stop_signals():
        Finalizer()
        time.sleep(10)


@pytest.mark.parametrize(
    ("receiver", "signal_number"),
    [("parent", signal.SIGTERM), ("group", signal.SIGINT), ("child", signal.SIGTERM)],
)
def test_parent_waits_for_stopped_child_to_save(tmp_path, receiver, signal_number):
    with start_parent(tmp_path) as parent:
        child_pid = int((tmp_path / "pid").read_text())
        pids = {"parent": parent.pid, "group": -parent.pid, "child": child_pid}
        os.kill(pids[receiver], signal_number)
        assert parent.wait(30) == 128 + signal_number
        assert (tmp_path / "saved").exists() and is_lock_released(tmp_path / "alive")
        assert "error" not in parent.stderr.read()


def test_child_saves_after_terminal_closes(tmp_path):
    controller, terminal = pty.openpty()
    with start_parent(tmp_path, stderr=terminal) as parent:
        os.close(terminal)
        os.close(controller)
        parent.send_signal(signal.SIGHUP)
        assert parent.wait(30) == 128 + signal.SIGHUP
    assert (tmp_path / "saved").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="SIGIO is fatal only on Linux")
def test_child_exits_when_parent_is_killed(tmp_path):
    with start_parent(tmp_path) as parent:
        assert not is_lock_released(tmp_path / "alive")
        parent.kill()
    assert wait_until(lambda: is_lock_released(tmp_path / "alive"))


@pytest.mark.skipif(sys.platform != "linux", reason="SIGIO is fatal only on Linux")
def test_every_concurrent_child_ends_with_killed_parent(tmp_path):
    directories, commands = [tmp_path / "first", tmp_path / "second"], []
    for directory in directories:
        directory.mkdir()
        (directory / "config.py").write_text(CHILD_CONFIG)
        commands.append(["train", f"--config={directory}/config.py", "--data=x", "--out=run"])
    program = PARENT_PROGRAM.replace("[argv]", repr(commands))
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as parent:
        try:
            assert all(wait_until((path / "started").exists, timeout=60) for path in directories)
        finally:
            parent.kill()
    for directory in directories:
        assert wait_until(functools.partial(is_lock_released, directory / "alive"))


def test_child_exits_if_parent_ended_during_its_startup():
    command = [sys.executable, "-m", "adageo_jax.cli.child", "--version"]
    result = subprocess.run(command, input=b"", capture_output=True, check=False)
    assert result.returncode and not result.stdout and not result.stderr
