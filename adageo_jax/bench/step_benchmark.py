"""Times `episode.step` with a full KV cache, over complete 8-step cycles of the window."""

import collections
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from adageo_jax.bench import device, timing
from adageo_jax.bench.cost.step_cost import StepPlan
from adageo_jax.bench.full_state import fill_episode, wait_for_step
from adageo_jax.bench.spec import BenchmarkSpec
from adageo_jax.bench.timing import log_timing, measure_latency_ms
from adageo_jax.memory.rules import Full
from adageo_jax.ops.compilation import patch_calls
from adageo_jax.policy.episode import PolicyEpisode
from adageo_jax.policy.policy import Policy
from adageo_jax.sequence.window import HISTORY_LENGTH

# Maps each stage's first compiled function to the stage name. The aggregator has two variants.
_STAGES_BY_FIRST_CALL = {
    "resize_frames": "vision tower",
    "run_dino": "DINOv2",
    "run_cached_aggregator": "aggregator and fusion",
    "_start_frame": "aggregator and fusion",
    "_build_step_inputs": "decoder",
    "compute_signals": "heads and signals",
    "evict_cache_entries": "pruning",
    "_build_history_inputs": "history prefill",
}


class StepLatency(NamedTuple):
    action_ms: float  # time until `step` returns
    total_ms: float  # time until the device is idle


def time_steps(benchmark: BenchmarkSpec, config: timing.TimingConfig) -> dict[str, Any]:
    # The step after the timed cycles is typical: it prefills 4 history frames; the mean is 4.1.
    step_count = config.cycles * HISTORY_LENGTH
    first_step = benchmark.count_warmup_frames(step_count + config.profiled_steps)
    peak_tflops, camera = device.measure_peak_tflops(), benchmark.experiment.camera
    frames = timing.generate_random_frames(camera.height, camera.width)

    start_time = time.perf_counter()
    policy = Policy.from_checkpoint(benchmark.checkpoint, benchmark.experiment.settings)
    jax.block_until_ready(policy.engine.params)
    load_ms = log_timing("weight initialization", 1000 * (time.perf_counter() - start_time))
    episode, compilation = start_full_episode(policy, benchmark, first_step, frames)

    with device.count_compilations() as compiled_counts:
        latencies = [measure_step(episode, next(frames)) for _ in range(step_count)]
    action_ms, total_ms = zip(*latencies, strict=True)
    slot_count = sum(ids.shape[-1] for ids in episode.kept_tokens())
    stages = _measure_stages(episode, [next(frames) for _ in range(config.profiled_steps)])
    hardware = device.get_device_metrics(benchmark)
    tflop = _count_tflop(benchmark, first_step + step_count // 2)
    peak_tflops = max(peak_tflops, device.measure_peak_tflops())
    return timing.summarize_timings(total_ms, tflop, peak_tflops) | {
        "action_ms": float(np.mean(action_ms)),
        "each_action_ms": list(action_ms),
        "stages_ms": stages,
        "compilation": compilation,
        "compiled_while_timed": sum(compiled_counts.values()),
        "load_seconds": load_ms / 1000,
        "slots": slot_count,
        **hardware,
    }


def start_full_episode(
    policy: Policy, benchmark: BenchmarkSpec, step_count: int, frames: Iterator[np.ndarray]
) -> tuple[PolicyEpisode, dict[str, Any]]:
    """Returns an episode at step `step_count`, and the compilation metrics of its first step."""
    rgb, start_time = next(frames), time.perf_counter()
    with device.count_compilations() as compiled_counts:
        episode = policy.start(benchmark.instruction)
        episode.step(rgb)
    first_ms = log_timing("first action", 1000 * (time.perf_counter() - start_time))
    wait_for_step(episode)
    fill_episode(episode, step_count - 1)
    measure_step(episode, next(frames), "untimed step")
    return episode, device.summarize_compilation(first_ms / 1000, compiled_counts)


def measure_step(episode: PolicyEpisode, rgb: np.ndarray, label: str = "step") -> StepLatency:
    action_ms = measure_latency_ms(lambda: episode.step(rgb))
    total_ms = action_ms + measure_latency_ms(lambda: wait_for_step(episode))
    return StepLatency(log_timing(f"{label} to the action", action_ms), log_timing(label, total_ms))


def _measure_stages(episode: PolicyEpisode, frames: list[np.ndarray]) -> dict[str, float]:
    """Returns mean stage latencies. Each executable is awaited, so they include dispatch."""
    calls: list[tuple[str, float]] = []

    def run_and_wait(jitted: Any, arguments: tuple[Any, ...]) -> Any:
        stage = _STAGES_BY_FIRST_CALL.get(jitted.__name__, calls[-1][0] if calls else "pruning")
        start_time = time.perf_counter()
        result = jax.block_until_ready(jitted(*arguments))
        calls.append((stage, 1000 * (time.perf_counter() - start_time)))
        return result

    with patch_calls(run_and_wait):
        total_ms = sum(measure_step(episode, rgb, "profiled step").total_ms for rgb in frames)
    stages = collections.defaultdict[str, float](float)
    for stage, stage_ms in calls:
        stages[stage] += stage_ms
    stages["host"] = total_ms - sum(stages.values())
    return {stage: log_timing(stage, stage_ms / len(frames)) for stage, stage_ms in stages.items()}


def _count_tflop(benchmark: BenchmarkSpec, step_index: int) -> float:
    """Counts one step's TFLOP. The cost depends on `step_index` only if the cache never evicts."""
    experiment = benchmark.experiment
    if isinstance(benchmark.rule, Full):
        experiment = experiment.override({"max_steps": step_index + 1})
    return StepPlan(experiment, benchmark.model_spec, None).compute_tflop()
