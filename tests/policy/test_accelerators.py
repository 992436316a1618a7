"""The paper-size step, compiled for an H100 and lowered for TPU, without either device."""

import math
import re

import jax
import numpy as np
import pytest

from adageo_jax.bench.cost.launches import count_kernel_launches
from adageo_jax.bench.cost.spec import CostModelSpec
from adageo_jax.bench.cost.step_cost import StepPlan
from adageo_jax.ops.abstract_devices import use_abstract_h100s
from adageo_jax.ops.target import TPU, use_compilation_target
from adageo_jax.policy.compilation import compile_calls
from adageo_jax.policy.memory_usage import count_bytes, estimate_slot_bytes
from adageo_jax.train.config import Experiment

# cuDNN and Mosaic kernel counts per executable. The history prefill omits its last attention.
KERNEL_COUNTS = {
    "run_vision_tower": [(24, 0)],
    "run_dino": [(24, 0)],
    "run_cached_aggregator": [(24, 24)],
    "run_prefill": [(0, 8 + 2 * 24), (0, 7 + 2 * 24)],
}
GEOMETRY_UPDATES = ("run_cached_aggregator", "evict_cache_entries")
SHALLOW = {
    "train.fusion": ((1, 0),),
    "train.sizes.decoder.layers": ("linear_attention", "full_attention"),
    "train.sizes.vggt.aggregator.depth": 2,
    "train.sizes.vggt.dense_heads.levels": (0, 0, 1, 1),
    "memory.budget": 75_000,
}


def create_plan(overrides, sharding, batch_size=1):
    experiment = Experiment().override(overrides)
    return StepPlan(
        experiment, CostModelSpec.from_experiment(experiment, None, 40), sharding, batch_size
    )


def get_updated_buffers(plan, name):
    """Returns the large state arrays that the executable `name` updates."""
    state = plan.create_state()
    if name in GEOMETRY_UPDATES:
        return [x for layer in state.geometry_cache.layers for x in layer.tokens[:2]]
    return jax.tree.leaves(state.decoder) if name == "run_prefill" else []


def assert_no_buffer_copies(executable, buffers):
    pattern = r"= \w+\[([\d,]+)\]\S* (?:copy|copy-done|transpose|concatenate|pad|convert|select)\("
    shapes = re.findall(pattern, executable.as_text())
    sizes = {math.prod(map(int, shape.split(","))) for shape in shapes}
    assert executable.memory_analysis().alias_size_in_bytes >= count_bytes(buffers)
    assert not sizes & {buffer.size for buffer in buffers}


@pytest.mark.slow
def test_h100_step_uses_fused_kernels_and_copies_no_cache(enable_xla_optimizations, cuda_compiler):
    with use_abstract_h100s(1) as [device]:
        plan = create_plan({}, jax.sharding.SingleDeviceSharding(device))
        metrics, kernel_counts = plan.compute_metrics(), {}
        for call in plan.record_step(max(plan.history_sizes)):
            executable = plan.executables[call.key]
            hlo = executable.as_text()
            counts = tuple(hlo.count(f'call_target="{x}') for x in ("__cudnn$fmha", "mosaic_gpu"))
            if any(counts):
                kernel_counts.setdefault(call.name, []).append(counts)
            assert not re.search(r" (while|conditional)\(", hlo), "the host would wait for it"
            assert executable.memory_analysis().temp_size_in_bytes < 2**30
            assert_no_buffer_copies(executable, get_updated_buffers(plan, call.name))
    print(metrics)
    assert kernel_counts == KERNEL_COUNTS
    assert 2000 < metrics["kernel_launches"] <= 3000 and metrics["peak_mib"] <= 16_000

    # The estimate that limits the batch size must cover the compiled peak memory.
    slot = estimate_slot_bytes(plan.config)
    slot_mib = metrics["peak_mib"] - metrics["resident_mib"]["weights"]
    assert slot_mib < (slot.state + slot.activations) / 2**20 < 1.2 * slot_mib


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides, names",
    [
        ({}, (*GEOMETRY_UPDATES, "run_prefill")),
        (
            {"memory.kind": "window", "train.layout": "stream"},
            ("evict_cache_entries", "run_prefill"),
        ),
    ],
)
def test_h100_batch_copies_no_cache(enable_xla_optimizations, cuda_compiler, overrides, names):
    with use_abstract_h100s(1) as [device]:
        plan = create_plan(SHALLOW | overrides, jax.sharding.SingleDeviceSharding(device), 3)
        calls = [call for call in plan.record_step(0) if call.name in names]
        assert len(calls) == len(names)
        for call, executable in zip(calls, compile_calls(calls), strict=True):
            assert_no_buffer_copies(executable, get_updated_buffers(plan, call.name))


@pytest.mark.slow
def test_fp8_quantization_uses_fp8_matmuls_on_h100(enable_xla_optimizations, cuda_compiler):
    overrides = {"quantization": "fp8", "train.sizes.decoder.layers": ("full_attention",)}
    with use_abstract_h100s(1) as [device]:
        plan = create_plan(SHALLOW | overrides, jax.sharding.SingleDeviceSharding(device))
        [executable] = compile_calls(c for c in plan.record_step(0) if c.name == "run_prefill")
    assert executable.as_text().count('call_target="__cublas$lt$matmul$f8"') == 4


@pytest.mark.slow
def test_the_step_lowers_for_tpu():
    with use_compilation_target(TPU):
        plan, kernel_counts = create_plan({}, None), {}
        for call in plan.record_step(max(plan.history_sizes)):
            text = call.traced.lower(lowering_platforms=("tpu",)).as_text()
            buffers = get_updated_buffers(plan, call.name)
            assert text.count("tf.aliasing_output") >= len(buffers)
            for rows in {buffer.shape[1] for buffer in buffers if buffer.ndim == 3}:
                assert not re.search(
                    rf"stablehlo\.(transpose|concatenate|pad|convert).*[<x]{rows}x1024x", text
                )
            kernel_counts[call.name] = text.count("@tpu_custom_call")
    assert {name for name, count in kernel_counts.items() if count} == set(KERNEL_COUNTS)


def test_launches_are_counted_with_loop_trip_counts(enable_xla_optimizations, cuda_compiler):
    def count_launches(step_count):
        def run_loop(x):
            return jax.lax.fori_loop(0, step_count, lambda _, y: jax.nn.relu(y @ x), x)

        with use_abstract_h100s(1) as [device]:
            sharding = jax.sharding.SingleDeviceSharding(device)
            x = jax.ShapeDtypeStruct((256, 256), np.float32, sharding=sharding)
            return count_kernel_launches(jax.jit(run_loop).trace(x).lower().compile().as_text())

    # The matmul, the activation, the counter and the comparison, some of which may be fused.
    assert 2 <= (count_launches(110) - count_launches(10)) / 100 <= 5
