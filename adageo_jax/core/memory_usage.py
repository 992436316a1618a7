"""The device memory that this process may allocate, and its peak usage."""

import math
import os
import resource
import sys
from typing import Any

HABITAT_MEMORY_FRACTION = 0.85  # of a GPU's memory; the rest is left for the renderer


def reserve_device_memory(fraction: float) -> None:
    """Sets JAX's memory `fraction` if it is unset. The default 75% is too low on a 20 GB GPU."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(fraction))


def get_peak_mib(device: Any = None) -> int:
    """Returns the peak usage of a JAX accelerator `device`, or else the peak resident set size."""
    if memory_stats := device and device.memory_stats():
        return math.ceil(memory_stats["peak_bytes_in_use"] / 2**20)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return math.ceil(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 2**20)
