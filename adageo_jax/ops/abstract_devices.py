"""Ahead-of-time compilation for H100s, with no device."""

import contextlib
import importlib.util
from collections.abc import Iterator
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies

from adageo_jax.core.errors import InputError
from adageo_jax.ops.target import H100, use_compilation_target

MEMORY_BYTES = 84_942_979_072
_DEVICES_PER_HOST = 8
# The H100 80 GB SXM's properties, keyed by the field names of XLA's `gpu_device_info`.
_DEVICE_PROPERTIES = {
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "device_memory_size": MEMORY_BYTES,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


@contextlib.contextmanager
def use_abstract_h100s(count: int) -> Iterator[list[jax.Device]]:
    """Yields devices that functions can be compiled for, but not run on."""
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (13, 12)):
        raise InputError("compiling for an H100 needs the `cuda` extra, though not a GPU")
    properties = " ".join(f"{name}: {value}" for name, value in _DEVICE_PROPERTIES.items())
    target_config = (
        f'gpu_device_info {{ {properties} }} platform_name: "CUDA" '
        "runtime_version { major: 13 minor: 0 } "
        'dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    shape = f"1x{-(-count // _DEVICES_PER_HOST)}x{min(count, _DEVICES_PER_HOST)}"
    topology = topologies.get_topology_desc("", "cuda", target_config=target_config, topology=shape)
    # JAX queries the physical device for cuDNN support of this head width.
    capability_patch = mock.patch.multiple(
        fused_attention_stablehlo,
        check_compute_capability=lambda minimum: float(minimum) <= 9,
        is_cuda_compute_capability_equal="9.0".__eq__,
    )
    with capability_patch, use_compilation_target(H100):
        yield topology.devices[:count]
