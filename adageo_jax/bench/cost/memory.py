"""Computes the per-device memory of a set of executables."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from adageo_jax.ops.target import get_compilation_target


def compute_memory_metrics(
    resident: Mapping[str, Any], compiled: Iterable[tuple[str, Any]]
) -> dict[str, Any]:
    """Returns the peak memory: resident arrays plus the largest executable's working memory.

    A TPU's executables cannot be compiled without one, so there `compiled` is not consumed.
    """
    resident_mib = {name: _compute_shard_mib(arrays) for name, arrays in resident.items()}
    total_mib = sum(resident_mib.values())
    if get_compilation_target().platform == "tpu":
        return {"peak_mib": None, "counted_mib": total_mib, "resident_mib": resident_mib}
    working_mib: dict[str, int] = {}
    for name, executable in compiled:
        working_mib[name] = max(working_mib.get(name, 0), _compute_working_mib(executable))
    peak_mib = total_mib + max(working_mib.values())
    return {"peak_mib": peak_mib, "resident_mib": resident_mib, "program_mib": working_mib}


def _compute_shard_mib(arrays: Any) -> int:
    def count_shard_bytes(array: Any) -> int:
        shape = array.sharding.shard_shape(array.shape) if array.sharding else array.shape
        return math.prod(shape) * array.dtype.itemsize

    return math.ceil(sum(map(count_shard_bytes, jax.tree.leaves(arrays))) / 2**20)


def _compute_working_mib(compiled: Any) -> int:
    """Counts temporaries, and outputs that do not reuse an input's buffer."""
    memory = compiled.memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return math.ceil((memory.temp_size_in_bytes + new_outputs) / 2**20)


def apply_sharding(arrays: Any, sharding: jax.sharding.Sharding | None) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
