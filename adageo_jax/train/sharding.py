"""FSDP over one axis: each device holds a shard of every weight and of the batch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "devices"
BATCH_PARTITION = PartitionSpec(AXIS)
_MIN_SHARDED_SIZE = 2**15  # elements; a smaller weight is cheaper to replicate than to gather


def create_device_mesh(devices: Sequence[jax.Device]) -> Mesh:
    # `jax.make_mesh` rejects GPUs on several machines.
    device_ring = mesh_utils.create_device_mesh((len(devices),), devices)
    return Mesh(device_ring, (AXIS,), axis_types=(AxisType.Auto,))


def create_abstract_mesh(size: int) -> Any:
    """A mesh without devices, for tracing and lowering."""
    return AbstractMesh((size,), (AXIS,), (AxisType.Auto,))


def shard_shapes(arrays: Any, mesh: Mesh) -> Any:
    """The shapes of `arrays`, each sharded along the longest axis that `mesh.size` divides."""

    def shard_shape(array: Any) -> jax.ShapeDtypeStruct:
        divisible_sizes = [size if size % mesh.size == 0 else 0 for size in array.shape]
        spec = PartitionSpec()
        if array.size >= _MIN_SHARDED_SIZE and any(divisible_sizes):
            spec = PartitionSpec(*[None] * int(np.argmax(divisible_sizes)), AXIS)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(shard_shape, arrays)


def run_on_shards(mesh: Mesh, function: Callable[..., Any], weights: Any, *rows: Any) -> Any:
    """`function(weights, *rows)`, with unsharded weights and each device's local rows.

    The weights are gathered here and their gradients scattered. Fused kernels, which the compiler
    cannot partition, see plain local arrays.
    """
    specs = (PartitionSpec(), *[BATCH_PARTITION] * len(rows))
    sharded_function = jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=BATCH_PARTITION, check_vma=False
    )
    return sharded_function(weights, *rows)


def from_host(array: np.ndarray, target: jax.ShapeDtypeStruct) -> jax.Array:
    """Shards `array`, which every host holds in full, by copying only this host's shards."""
    return jax.make_array_from_callback(
        target.shape, target.sharding, lambda index: np.array(array[index], target.dtype)
    )


def to_host(array: jax.Array) -> np.ndarray:
    """Gathers `array` into host memory. This is a collective operation: every host must call it."""
    if array.is_fully_addressable:
        return np.array(array)
    return np.array(multihost_utils.process_allgather(array, tiled=True))


def compute_max_over_hosts(value: int) -> int:
    """Returns the maximum `value` across hosts. Every host must call this collective operation."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())
