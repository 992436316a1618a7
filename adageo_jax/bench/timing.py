"""Timing functions that the JAX benchmarks and the PyTorch baseline share."""

import dataclasses
import importlib.metadata
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import UInt8

logger = logging.getLogger(__name__)
Frame: TypeAlias = UInt8[np.ndarray, "height width 3"]


@dataclasses.dataclass(frozen=True)
class TimingConfig:
    cycles: int  # 8-step cycles of the window
    baseline_steps: int
    passes: int  # training microbatches
    warmup_count: int  # warm-up steps or microbatches
    profiled_steps: int  # steps that are timed by stage

    @classmethod
    def from_platform(cls, platform: str, size: str, **overrides: int | None) -> "TimingConfig":
        default = cls(cycles=6, baseline_steps=12, passes=5, warmup_count=2, profiled_steps=8)
        if platform == "cpu":
            default = cls(4, 8, 3, 1, 8) if size == "small" else cls(1, 1, 2, 1, 1)
        counts = {name: count for name, count in overrides.items() if count is not None}
        return dataclasses.replace(default, **counts)


def measure_latency_ms(*calls: Callable[[], object]) -> float:
    """Times `calls` in sequence. The last one must synchronize with the device."""
    start_time = time.perf_counter()
    for call in calls:
        call()
    return 1000 * (time.perf_counter() - start_time)


def log_timing(label: str, duration_ms: float) -> float:
    """Logs each timing immediately, so that an interrupted run keeps its partial results."""
    logger.info("%s: %.1f ms", label, duration_ms)
    return duration_ms


def summarize_timings(
    times_ms: Sequence[float], tflop: float, peak_tflops: float
) -> dict[str, Any]:
    """`tflop` is the mean compute per timed call, and `peak_tflops` is in TFLOP/s."""
    mean_ms = float(np.mean(times_ms))
    return {
        "mean_ms": mean_ms,
        "median_ms": float(np.median(times_ms)),
        "p95_ms": float(np.percentile(times_ms, 95)),
        "each_ms": list(times_ms),
        "per_second": 1000 / mean_ms,
        "tflop": tflop,
        "ceiling_tflops": peak_tflops,
        "ceiling_share": 1000 * tflop / mean_ms / peak_tflops,
    }


def measure_matmul_tflops(
    platform: str,
    create_matrix: Callable[[int], Any],
    multiply: Callable[[Any], Any],
    synchronize: Callable[[Any], object],
) -> float:
    """Returns the TFLOP/s of the fastest of 8 runs of square matmuls."""
    width, matmul_count = (2048, 1) if platform == "cpu" else (8192, 8)
    matrix = create_matrix(width)

    def run_matmuls() -> None:
        synchronize([multiply(matrix) for _ in range(matmul_count)])

    min_ms = min(measure_latency_ms(run_matmuls) for _ in range(8))
    return matmul_count * 2 * width**3 / min_ms / 1e9


def generate_random_frames(height: int, width: int) -> Iterator[Frame]:
    rng = np.random.default_rng(0)
    while True:
        yield rng.integers(256, size=(height, width, 3), dtype=np.uint8)


def get_package_versions(*packages: str) -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in packages}
