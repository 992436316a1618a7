"""Startup, failure and shutdown of the Habitat worker, with faulty fake `habitat` modules."""

import ast
import subprocess
import sys
import tempfile

import pytest

from adageo_jax import RunError
from adageo_jax.sim.habitat_process import WORKER_SCRIPT, HabitatProcess
from tests.support.processes import is_lock_released, wait_until

# A fake module that holds a file lock, and blocks in native code without releasing the GIL.
HANGING_MODULE = """
import ctypes, fcntl, pathlib
lock = open(pathlib.Path(__file__).with_name("alive"), "w")
fcntl.flock(lock, fcntl.LOCK_EX)
print("still loading", flush=True)
pathlib.Path(__file__).with_name("started").touch()
ctypes.PyDLL(None).sleep(60)
"""


@pytest.fixture
def write_launcher(tmp_path, monkeypatch):
    """Writes a launcher that prints, then runs Python as a child with `source` as `habitat`."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def write_script(source):
        (tmp_path / "habitat.py").write_text(source)
        script = tmp_path / "launch"
        command = f'PYTHONPATH="{tmp_path}:$PYTHONPATH" "{sys.executable}" "$@"'
        script.write_text(f"#!/bin/sh\necho activating\n{command}\nexit $?\n")
        script.chmod(0o755)
        return str(script)

    return write_script


def get_failure_message(python, timeout=20):
    with pytest.raises(RunError) as error_info:
        HabitatProcess(python, timeout).call("get_position")
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import habitat_sim_", "status 1 during `get_position`; last output: ModuleNotFoundError"),
        ("print('unable to find EGL device'); print('bye'); exit(3)", "unable to find EGL device"),
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
        ("import os; os.killpg(0, 9)", "killed by signal 9"),
    ],
)
def test_worker_exit_is_reported_with_cause_from_log(write_launcher, tmp_path, source, message):
    error = get_failure_message(write_launcher(source))
    [log] = tmp_path.glob("*.log")
    assert message in error and str(log) in error


def test_invalid_executable_is_reported(tmp_path):
    (tmp_path / "python").write_text("not a program")
    (tmp_path / "python").chmod(0o755)
    assert f"cannot start Habitat with {tmp_path}/python" in get_failure_message(
        str(tmp_path / "python")
    )


def test_hung_worker_times_out_and_is_killed(write_launcher, tmp_path):
    error = get_failure_message(write_launcher(HANGING_MODULE), timeout=2)
    assert "did not answer `get_position` in 2 s; last output: still loading" in error
    assert wait_until(lambda: is_lock_released(tmp_path / "alive"))


def test_close_kills_worker_and_removes_log(write_launcher, tmp_path):
    process = HabitatProcess(write_launcher(HANGING_MODULE), 20)
    assert wait_until((tmp_path / "started").exists)
    assert not is_lock_released(tmp_path / "alive")
    process.close()
    assert wait_until(lambda: is_lock_released(tmp_path / "alive"))
    assert not list(tmp_path.glob("*.log"))


@pytest.mark.skipif(sys.platform != "linux", reason="SIGIO is fatal only on Linux")
def test_hung_worker_exits_when_parent_is_killed(write_launcher, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    source = (
        "from adageo_jax.sim.habitat_process import HabitatProcess\n"
        f"HabitatProcess({write_launcher(HANGING_MODULE)!r}, 60).call('get_position')"
    )
    with subprocess.Popen([sys.executable, "-c", source]) as parent:
        try:
            assert wait_until((tmp_path / "started").exists)
            assert not is_lock_released(tmp_path / "alive")
        finally:
            parent.kill()
    assert wait_until(lambda: is_lock_released(tmp_path / "alive"))


@pytest.mark.parametrize("module", ["parent_module", "simulator"])
def test_worker_imports_from_neither_pythonpath_nor_script_directory(
    write_launcher, tmp_path, monkeypatch, module
):
    assert WORKER_SCRIPT.with_name("simulator.py").exists()
    (tmp_path / "path").mkdir()
    (tmp_path / "path/parent_module.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "path"))
    assert f"No module named '{module}'" in get_failure_message(write_launcher(f"import {module}"))


def test_worker_needs_only_python_39_and_habitat_dependencies():
    nodes = list(ast.walk(ast.parse(WORKER_SCRIPT.read_text(), feature_version=(3, 9))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {name.partition(".")[0] for name in names}
    assert packages - sys.stdlib_module_names == {"habitat", "habitat_sim", "numpy", "omegaconf"}
    assert "pickle" not in packages
