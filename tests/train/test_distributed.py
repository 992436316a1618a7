"""Joining a cluster. Launchers and name resolution are mocks, and sockets are on loopback."""

import os
import signal
import socket
import subprocess
import sys

import jax
import pytest

from adageo_jax.core.errors import InputError
from adageo_jax.policy import compilation
from adageo_jax.train.distributed import get_cluster_options, join_cluster

EIGHT_GPUS = "0,1,2,3,4,5,6,7"


@pytest.fixture(autouse=True)
def clear_launcher_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "JAX_LOCAL_DEVICE", "JAX_COORDINATOR")):
            monkeypatch.delenv(name)


def set_variables(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def mock_slurm(monkeypatch, tasks_per_node, local_id=0, gpus=EIGHT_GPUS, **variables):
    set_variables(
        monkeypatch,
        SLURM_STEP_NODELIST="127.0.0.1",
        SLURM_STEP_TASKS_PER_NODE=tasks_per_node,
        SLURM_LOCALID=local_id,
        CUDA_VISIBLE_DEVICES=gpus,
        **{"SLURM_NODEID": 0} | variables,
    )


def get_device_ids():
    return get_cluster_options(True, None, None, None)["local_device_ids"]


@pytest.mark.parametrize(
    ("tasks_per_node", "local_id", "variables", "expected_ids"),
    [
        ("1(x4)", 0, {}, []),
        ("8(x2)", 5, {}, [5]),
        ("2", 1, {"SLURM_GPUS_ON_NODE": 8}, [4, 5, 6, 7]),
        ("8(x2),4,1", 1, {"SLURM_NODEID": 2}, [2, 3]),
        ("8(x2),4,1", 0, {"SLURM_NODEID": 3}, []),
        ("8", 5, {"gpus": "0"}, []),
        ("2", 1, {"gpus": "0,1,2,3", "SLURM_GPUS_PER_TASK": "h100:4"}, []),
        ("2", 1, {"gpus": "4,5,6,7", "SLURM_GPUS_ON_NODE": 8}, []),
        ("2", 1, {"SLURM_GPUS_PER_TASK": 4}, [4, 5, 6, 7]),  # with --gpu-bind=none
        ("1", 0, {"JAX_LOCAL_DEVICE_IDS": "2,3"}, None),
    ],
)
def test_slurm_task_gets_its_gpus(monkeypatch, tasks_per_node, local_id, variables, expected_ids):
    mock_slurm(monkeypatch, tasks_per_node, local_id, **variables)
    assert get_device_ids() == expected_ids


def test_open_mpi_inside_slurm_job_divides_gpus(monkeypatch):
    mock_slurm(monkeypatch, "1", SLURM_GPUS_PER_TASK=8)
    set_variables(monkeypatch, OMPI_COMM_WORLD_LOCAL_SIZE=4, OMPI_COMM_WORLD_LOCAL_RANK=3)
    assert get_device_ids() == [6, 7]


def test_indivisible_gpu_count_is_rejected(monkeypatch):
    mock_slurm(monkeypatch, "3")
    with pytest.raises(InputError, match=r"8 visible GPUs between this node's 3 tasks"):
        get_device_ids()


def test_jax_leaves_gpus_visible_and_sigterm_unhandled(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    mock_slurm(monkeypatch, "1", SLURM_JOB_ID=1, SLURM_NTASKS=1, SLURM_PROCID=0)
    set_variables(
        monkeypatch,
        JAX_COORDINATOR_PORT=port,
        JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}",
        JAX_PLATFORMS="cpu",
    )
    program = """
import jax, signal
from adageo_jax.core.signals import raise_on_stop_signals
from adageo_jax.train.distributed import get_cluster_options, join_cluster

with raise_on_stop_signals():
    options = get_cluster_options(True, None, None, None)
    assert options["cluster_detection_method"] == "slurm"
    join_cluster(options)
    print(jax.config.read("jax_cuda_visible_devices"))
    signal.raise_signal(signal.SIGTERM)
"""
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stdout) == (128 + signal.SIGTERM, "all\n"), result.stderr


def test_sigterm_is_fatal_while_waiting_for_other_hosts(monkeypatch):
    handlers = []
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda: handlers.append(signal.getsignal(signal.SIGTERM))
    )
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        join_cluster({})
    finally:
        handlers.append(signal.signal(signal.SIGTERM, previous_handler))
    assert handlers == [signal.SIG_DFL, signal.SIG_IGN]


@pytest.mark.parametrize(
    ("coordinator", "address", "expected_error"),
    [
        ("node1:1234", "127.0.1.1", "node1 resolves to the loopback address 127.0.1.1"),
        ("node1", "192.0.2.1", "not of the form HOST:PORT"),
        ("node1:1234", "192.0.2.1", None),
        ("localhost:1234", "127.0.0.1", None),
        ("[::1]:1234", "::1", None),
    ],
)
def test_coordinator_must_be_reachable(monkeypatch, coordinator, address, expected_error):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (address, 1234))])
    if expected_error:
        with pytest.raises(InputError, match=expected_error):
            get_cluster_options(False, coordinator, 2, 0)
    else:
        assert get_cluster_options(False, coordinator, 2, 0)["coordinator_address"] == coordinator


@pytest.mark.parametrize(("process_count", "expected_count"), [(1, 1), (2, 0)])
def test_default_cache_is_only_for_one_process(monkeypatch, process_count, expected_count):
    directories = []
    with monkeypatch.context() as patch:
        patch.setattr(jax.distributed, "is_initialized", lambda: True)
        patch.setattr(jax, "process_count", lambda: process_count)
        patch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
        patch.setattr(jax.config, "update", lambda *_: None)
        patch.setattr(compilation.compilation_cache, "set_cache_dir", directories.append)
        compilation.enable_compilation_cache()
    assert len(directories) == expected_count
