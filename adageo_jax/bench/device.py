"""Measures the default device's matmul throughput, memory use and compilations."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from adageo_jax.bench import timing
from adageo_jax.bench.random_checkpoint import create_random_array
from adageo_jax.bench.spec import BenchmarkSpec
from adageo_jax.core.memory_usage import get_peak_mib
from adageo_jax.ops.linear_algebra import compute_einsum
from adageo_jax.ops.target import get_default_device
from adageo_jax.policy.kernels import get_kernel_specs

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"  # also emitted on a cache hit
_CACHE_HIT_EVENT = "/jax/compilation_cache/cache_hits"


def measure_peak_tflops() -> float:
    return timing.measure_matmul_tflops(
        get_default_device().platform,
        lambda width: jax.device_put(create_random_array((width, width), jnp.bfloat16, 1)),
        jax.jit(lambda x: compute_einsum("ij,jk->ik", x, x)),
        jax.block_until_ready,
    )


@contextlib.contextmanager
def count_compilations() -> Iterator[dict[str, int]]:
    """Yields a dictionary that receives the counts of compilations and cache hits on exit."""
    events, counts = collections.Counter[str](), dict[str, int]()

    def count_event(event: str, *_: Any, **__: Any) -> None:
        events[event] += 1

    jax.monitoring.register_event_listener(count_event)
    jax.monitoring.register_event_duration_secs_listener(count_event)
    try:
        yield counts
    finally:
        jax.monitoring.unregister_event_listener(count_event)
        jax.monitoring.unregister_event_duration_listener(count_event)
    hit_count = events[_CACHE_HIT_EVENT]
    counts.update(compiled=events[_COMPILE_EVENT] - hit_count, from_cache=hit_count)


def summarize_compilation(seconds: float, counts: dict[str, int]) -> dict[str, Any]:
    cache = "partly warm" if counts["from_cache"] else "cold"
    return {"seconds": seconds, "cache": cache if counts["compiled"] else "warm", **counts}


def get_device_metrics(benchmark: BenchmarkSpec) -> dict[str, Any]:
    device, dtype = get_default_device(), jnp.dtype(benchmark.experiment.dtype)
    specs = get_kernel_specs(benchmark.model_spec.model)
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "dtype": dtype.name,
        "peak_mib": get_peak_mib(device),
        "kernels": {name: spec.select_kernel(dtype) for name, spec in specs.items()},
        "versions": timing.get_package_versions("adageo-jax", "jax", "jaxlib", "flax"),
    }
