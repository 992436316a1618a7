"""The hardware that a function is being traced for."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax


class Target(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu"
    cuda_generation: int = 0  # the major compute capability: 8 is Ampere, 9 is Hopper

    @property
    def compiler_options(self) -> dict[str, Any]:
        """XLA uses 256-bit vectors on a CPU that has wider ones, unless this option is set."""
        return {"xla_cpu_prefer_vector_width": 512} if self.platform == "cpu" else {}

    def get_inference_options(self, autotune: bool = False) -> dict[str, Any]:
        """Autotuning times many variants of each matmul, which delays the first action."""
        if not self.cuda_generation:
            return self.compiler_options
        return ({} if autotune else {"xla_gpu_autotune_level": 0}) | {
            "xla_gpu_enable_triton_gemm": False,  # cuBLAS chooses its kernels without autotuning
            # XLA would concatenate weights at every step. They are merged once, at loading.
            "xla_gpu_dot_merger_threshold_mb": 0,
            # Padding the token axis costs a kernel before each matmul, and cuBLAS does not need it.
            "xla_disable_hlo_passes": "cublas-pad-for-gemms",
        }


H100 = Target("gpu", cuda_generation=9)
TPU = Target("tpu")

# Unlike a `ContextVar`, a JAX user context is part of jit's cache key.
_requested_target = jax.make_user_context(default_value=None)


def use_compilation_target(target: Target) -> AbstractContextManager[None]:
    """Traces functions for hardware other than the default device, which need not be present."""
    return _requested_target(target)


def is_cross_compiling() -> bool:
    return _requested_target.value is not None


def get_compilation_target() -> Target:
    if is_cross_compiling():
        return _requested_target.value
    device = get_default_device()
    if device.device_kind.startswith("NVIDIA"):
        return Target(device.platform, int(float(device.compute_capability)))
    return Target(device.platform)


def get_default_device() -> jax.Device:
    device = jax.default_device.value  # `jax.config.values` would read every option
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
