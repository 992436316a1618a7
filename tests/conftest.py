import importlib.util
import json
import os
import signal
from pathlib import Path

import hypothesis
import jax
import pytest

import adageo_jax
from adageo_jax.cli.main import main
from adageo_jax.policy import replica
from tests.support.agents import ScriptedPolicy, write_random_checkpoint
from tests.support.recordings import OracleCase, convert_oracle

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")

# Tests mostly compile, and XLA's optimizations take a third of that time. `make gpu` keeps them.
if os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true") == "true":
    jax.config.update("jax_disable_most_optimizations", True)

# `nohup` makes a process ignore SIGHUP, and the tests of signals need its default action.
signal.signal(signal.SIGHUP, signal.SIG_DFL)

ROOT = Path(__file__).parent.parent
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test processes share a GPU


@pytest.fixture(scope="session", autouse=True)
def own_compilation_cache(tmp_path_factory):
    """Selects a compilation cache that only this run uses, unless `ADAGEO_TEST_CACHE` is set."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    os.environ["XDG_CACHE_HOME"] = os.environ.get("ADAGEO_TEST_CACHE", str(directory / "cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The converted oracle checkpoint. Tests must not modify it."""
    return convert_oracle(tmp_path_factory.mktemp("oracle") / "checkpoint")


@pytest.fixture(scope="session")
def oracle_policy(checkpoint):
    """The policy of the oracle's `nav` case. Tests that share it also share its executables."""
    return adageo_jax.load(checkpoint, OracleCase("nav").overrides)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("tiny") / "checkpoint")


@pytest.fixture
def policy(monkeypatch, tiny_checkpoint):
    """A scripted policy, which `adageo eval` runs when it is given `policy.flags`."""
    policy = ScriptedPolicy()
    policy.flags = "--checkpoint", tiny_checkpoint, "--config.max_steps=120"
    monkeypatch.setattr(replica, "load_replicas", policy.load_replicas)
    return policy


@pytest.fixture
def enable_xla_optimizations(monkeypatch):
    """For a test that inspects optimized HLO, or that computes for longer than it compiles."""
    previous_value = jax.config.read("jax_disable_most_optimizations")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "false")  # for subprocesses
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", previous_value)


def require_or_skip(condition, reason):
    """Skips the test unless `condition` holds. With ADAGEO_REQUIRE_ALL, as in CI, it fails."""
    if not condition:
        (pytest.fail if os.environ.get("ADAGEO_REQUIRE_ALL") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    """The directory of external data that may not be committed."""
    path = ROOT.parent / "shared"
    require_or_skip(path.is_dir(), "needs the external data in ../shared")
    return path


@pytest.fixture(scope="session")
def torch_installed():
    require_or_skip(importlib.util.find_spec("torch"), "needs the `torch` extra")


@pytest.fixture(scope="session")
def torch(torch_installed):
    return importlib.import_module("torch")


@pytest.fixture(scope="session")
def cuda_compiler():
    require_or_skip(importlib.util.find_spec("jax_cuda13_plugin"), "needs the `cuda` extra")


@pytest.fixture(scope="session")
def habitat_python():
    path = os.environ.get("ADAGEO_HABITAT_PYTHON")
    require_or_skip(path, "needs ADAGEO_HABITAT_PYTHON, an interpreter that has Habitat")
    return path


@pytest.fixture(scope="session")
def robot_python():
    path = os.environ.get("ADAGEO_ROBOT_PYTHON")
    require_or_skip(path, "needs ADAGEO_ROBOT_PYTHON, a Python 3.8")
    return path


class Cli:
    """Runs `adageo` in this process."""

    def __init__(self, capture):
        self.capture = capture

    def json(self, *arguments):
        status = main([*map(str, arguments), "--json"])
        out, self.stderr = self.capture.readouterr()
        assert status == 0, self.stderr
        return json.loads(out)

    def text(self, *arguments, status=0):
        """Returns the standard output, with whitespace collapsed."""
        assert main(list(map(str, arguments))) == status
        out, self.stderr = self.capture.readouterr()
        return " ".join(out.split())

    def error(self, *arguments):
        """Asserts that the command fails, and returns its error message."""
        status = main(list(map(str, arguments)))
        out, self.stderr = self.capture.readouterr()
        assert status != 0 and not out
        return self.stderr.split("adageo: error: ")[1].strip()


@pytest.fixture
def cli(capsys):
    return Cli(capsys)
