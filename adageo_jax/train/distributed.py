"""Joining the other processes of a run, and dividing a node's GPUs between its tasks."""

import dataclasses
import ipaddress
import os
import re
import signal
import socket
from pathlib import Path
from typing import Any

from adageo_jax.core.errors import InputError
from adageo_jax.core.signals import STOP_SIGNALS, handle_signals


@dataclasses.dataclass(frozen=True)
class LocalTask:
    launcher: str  # a `cluster_detection_method` of JAX
    index: int  # the task's index on this node
    task_count: int  # the number of tasks on this node


def get_cluster_options(
    distributed: bool, coordinator: str | None, process_count: int | None, process_id: int | None
) -> dict[str, Any] | None:
    """Validated arguments for `jax.distributed.initialize`, or None for a single process."""
    is_explicit = (coordinator, process_count, process_id) != (None, None, None)
    if not (is_explicit or distributed):
        return None  # JAX's own cluster detection can contact cloud services
    task = get_local_task()
    options: dict[str, Any] = {"local_device_ids": task and select_gpus(task)}
    if not is_explicit:
        return options | {"cluster_detection_method": task and task.launcher}
    if coordinator is None or process_id is None or not 0 <= process_id < (process_count or 0):
        raise InputError("give all of --coordinator, --processes N and --process-id (0 to N - 1)")
    validate_coordinator(coordinator, process_id)
    return options | {
        "coordinator_address": coordinator,
        "num_processes": process_count,
        "process_id": process_id,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": coordinator,
    }


def join_cluster(options: dict[str, Any]) -> None:
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # the service intercepts SIGTERM
    try:
        # No Python handler can run while JAX waits for the other processes.
        with handle_signals(STOP_SIGNALS, signal.SIG_DFL):
            jax.distributed.initialize(**options)
    except ValueError as error:
        raise InputError(
            f"--distributed found no cluster ({error}); start the command with `srun` or "
            "`mpirun`, or give --coordinator"
        ) from None


def validate_coordinator(coordinator: str, process_id: int) -> None:
    host, _, port = coordinator.rpartition(":")
    host = host.strip("[]")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator={coordinator} is not of the form HOST:PORT")
    if process_id != 0:
        return  # process 0's name may resolve only once its machine has started
    try:
        addresses = [str(info[4][0]) for info in socket.getaddrinfo(host, port)]
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"--coordinator={coordinator}: cannot resolve {host} ({error})") from None
    is_loopback = all(ipaddress.ip_address(address).is_loopback for address in addresses)
    if is_loopback and host not in ("localhost", *addresses):
        raise InputError(
            f"--coordinator={coordinator}: {host} resolves to the loopback address {addresses[0]} "
            "here (see /etc/hosts), which other hosts cannot reach; give this machine's network "
            "address, or `localhost` if every process runs on it"
        )


def get_local_task() -> LocalTask | None:
    """Detects the launcher. Open MPI takes precedence, as `mpirun` may run inside a SLURM job."""
    variables = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
        index = int(variables["OMPI_COMM_WORLD_LOCAL_RANK"])
        return LocalTask("ompi", index, int(variables["OMPI_COMM_WORLD_LOCAL_SIZE"]))
    if "SLURM_STEP_NODELIST" in variables:
        # "2(x3),1" means two tasks on each of three nodes, and one on the fourth.
        tasks_per_node = variables.get("SLURM_STEP_TASKS_PER_NODE", "1")
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_per_node)
        task_counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
        task_count = task_counts[int(variables.get("SLURM_NODEID", 0))]
        return LocalTask("slurm", int(variables["SLURM_LOCALID"]), task_count)
    return None


def select_gpus(task: LocalTask) -> list[int] | None:
    """JAX's `local_device_ids`: empty for every visible GPU, and None for JAX's own choice.

    That is the user's JAX_LOCAL_DEVICE_IDS, or else the single GPU `task.index`.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    gpu_count = _count_visible_gpus()
    if task.task_count == 1 or _has_private_gpus(task, gpu_count):
        return []
    gpus_per_task, remainder = divmod(gpu_count, task.task_count)
    if remainder:
        raise InputError(
            f"cannot divide {gpu_count} visible GPUs between this node's {task.task_count} tasks; "
            "run one task per node, or give each task its GPUs in JAX_LOCAL_DEVICE_IDS"
        )
    return list(range(task.index * gpus_per_task, (task.index + 1) * gpus_per_task)) or None


def _count_visible_gpus() -> int:
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([device for device in visible_devices.split(",") if device])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _has_private_gpus(task: LocalTask, gpu_count: int) -> bool:
    """Whether the launcher shows each task only its own GPUs, as `--gpus-per-task` does."""
    if gpu_count == 1:
        return True
    # The count may follow a type, as in "h100:2".
    gpus_per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    gpus_per_node = os.environ.get("SLURM_GPUS_ON_NODE")
    return task.launcher == "slurm" and (
        gpus_per_task == str(gpu_count) or gpus_per_node == str(gpu_count * task.task_count)
    )
