"""`adageo plan`, and the paper-size training step compiled ahead of time."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adageo_jax.bench.cost.flops import count_flops
from adageo_jax.bench.cost.spec import CostModelSpec
from adageo_jax.bench.cost.step_cost import StepPlan
from adageo_jax.bench.cost.train_cost import TrainingPlan
from adageo_jax.cli.config_flags import SHIPPED_CONFIGS, read_config
from adageo_jax.ops.abstract_devices import use_abstract_h100s
from adageo_jax.ops.reference.attention import compute_blockwise_attention
from adageo_jax.ops.target import TPU, use_compilation_target
from adageo_jax.train.config import Experiment
from adageo_jax.train.parameters import ParameterPartition
from adageo_jax.train.sharding import create_abstract_mesh, create_device_mesh
from tests.support.recordings import create_paper_plan
from tests.support.training import TINY_CONFIG


def load_config(name, **overrides):
    experiment = Experiment().override(read_config(name)).override(overrides)
    return experiment, CostModelSpec.from_experiment(experiment, None, 40)


def test_flops_include_loops_and_recomputation_but_no_dead_code():
    x, matmul_flops = np.ones((8, 8), np.float32), 2 * 8**3

    def count(function, *arguments):
        return count_flops(jax.jit(function).trace(*arguments))

    def run_scan(x, step):
        return jax.lax.scan(lambda y, _: (step(y, x), None), x, length=5)[0].sum()

    def step(y, x):
        return jnp.tanh(y @ x)

    assert count(lambda x: (x @ x, x @ x @ x)[0], x) == matmul_flops
    assert count(lambda x: run_scan(x, step), x) == 5 * matmul_flops
    assert count(jax.grad(lambda x: run_scan(x, step)), x) == 15 * matmul_flops
    assert count(jax.grad(lambda x: run_scan(x, jax.checkpoint(step))), x) == 20 * matmul_flops
    queries, keys = np.ones((16, 2, 8), np.float32), np.ones((2048, 16), np.float32)
    tiled_flops = count(lambda n: compute_blockwise_attention(queries, keys, keys, n, False), 2048)
    assert tiled_flops == 4 * queries.size * len(keys)


def test_the_paper_config_is_the_published_model(tmp_path):
    assert (
        load_config("paper")[1].model
        == load_config("lora")[1].model
        == create_paper_plan(tmp_path).config
    )


@pytest.mark.parametrize("name", SHIPPED_CONFIGS)
def test_a_shipped_config_keeps_no_state_for_frozen_towers(name):
    experiment, model_spec = load_config(name)
    layout = ParameterPartition(model_spec.model, experiment)
    assert not any(
        weight.startswith(("geometry.dino", "geometry.agg")) for weight in layout.trained
    )
    trains_vision = any(weight.startswith("vision.blocks") for weight in layout.trained)
    assert trains_vision == (name in ("demo", "demo_stream", "small"))
    assert ("embedding" in layout.frozen) == (name == "lora")


@pytest.mark.slow
def test_int8_step_fits_12_gb_gpu(enable_xla_optimizations, cuda_compiler):
    with use_abstract_h100s(1) as [device]:
        sharding = jax.sharding.SingleDeviceSharding(device)
        plan = StepPlan(*load_config("paper", quantization="int8"), sharding)
        plan.history_sizes = [max(plan.history_sizes)]  # shorter histories use less memory
        assert plan.compute_metrics()["peak_mib"] <= 11_000


@pytest.mark.slow
def test_step_flops_match_analytic_count(cuda_compiler):
    """The analytic count is 20.7 TFLOP, without padding or masked attention scores."""
    with use_abstract_h100s(1):
        assert 20.7 < StepPlan(*load_config("paper"), None).compute_tflop() < 22.5


@pytest.mark.slow
def test_three_instructions_take_under_50_tflop_each(cuda_compiler):
    with use_abstract_h100s(8) as devices:
        plan = TrainingPlan(*load_config("shared_frames"), create_device_mesh(devices))
        # The decoder's linear layers alone: 3.57e9 weights, 6 FLOPs each, 2,778 / 3 + 96 tokens.
        assert 21.8 + 14 < plan.count_tflop_per_sample() < 50


def test_tpu_plan_sums_array_sizes(cli):
    width_flag = "--config.train.sizes.decoder.mlp_width=1000000"
    plan = cli.json("plan", "--config", TINY_CONFIG, "--device", "v6e", "--devices", 2, width_flag)
    assert plan["peak_mib"] is None and plan["counted_mib"] == sum(plan["resident_mib"].values())
    shard_mib = 4 * plan["trained_parameters"] / 2 / 2**20
    assert plan["resident_mib"]["gradients"] == pytest.approx(shard_mib, rel=0.02)
    text = cli.text(
        "plan", "--job=step", "--config", TINY_CONFIG, "--device=v5p", "--config.memory.kind=full"
    )
    assert "counted, without working space" in text and "peak" not in text


@pytest.mark.slow
def test_stream_layout_reduces_step_and_sample_flops(cuda_compiler):
    with use_abstract_h100s(8) as devices:
        assert 10 < StepPlan(*load_config("stream", max_steps=2000), None).compute_tflop() <= 12
        plan = TrainingPlan(*load_config("stream"), create_device_mesh(devices))
        assert 14 < plan.count_tflop_per_sample() <= 20


@pytest.mark.slow
def test_plan_command_reports_memory_flops_and_launches(
    enable_xla_optimizations, cuda_compiler, cli
):
    step = cli.json("plan", "--job", "step", "--config", TINY_CONFIG, "--config.memory.kind=window")
    assert step["peak_mib"] == sum(step["resident_mib"].values()) + max(
        step["program_mib"].values()
    )
    assert 0 < step["tflop"] < 1 and step["kernel_launches"] > 100
    assert "not divisible by 3" in cli.error("plan", "--config", "paper", "--devices", 3)
    assert "--devices must be" in cli.error("plan", "--devices", 0)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["paper", "stream"])
def test_paper_size_fits_8_h100s(enable_xla_optimizations, cuda_compiler, cli, config):
    plan = cli.json("plan", "--config", config, "--device", "h100", "--devices", 8)
    print(plan)
    assert plan["peak_mib"] <= 70 * 1024
    shard_mib = 4 * plan["trained_parameters"] / 8 / 2**20
    assert plan["resident_mib"]["trained weights"] == pytest.approx(shard_mib, rel=0.01)
    assert plan["resident_mib"]["optimiser"] == pytest.approx(2 * shard_mib, rel=0.01)


@pytest.mark.slow
def test_lora_fits_24_gb_gpu(enable_xla_optimizations, cuda_compiler, cli):
    plan = cli.json("plan", "--config", "lora")
    print(plan)
    assert plan["resident_mib"]["frozen weights"] > 10_000  # includes VGGT's weights
    assert plan["peak_mib"] <= 21 * 1024


@pytest.mark.slow
def test_the_tpu_config_lowers_for_16_chips():
    mesh = create_abstract_mesh(16)
    with use_compilation_target(TPU):
        plan = TrainingPlan(*load_config("tpu"), mesh)
        texts = {
            name: call.trace().lower(lowering_platforms=("tpu",)).as_text()
            for name, call in plan.create_calls(plan.token_count).items()
        }
    assert all("mhlo.num_partitions = 16" in text for text in texts.values())
    assert texts["frozen towers"].count("@tpu_custom_call") == 24 + 24 + 48
    kernels = set(re.findall(r'kernel_name = "splash_mha_(fwd|dq|dkv)', texts["gradients"]))
    assert kernels == {"fwd", "dq", "dkv"}


def test_plan_applies_the_min_pixels_setting():
    overrides = {"camera.width": 320, "camera.height": 240, "min_pixels": 200_704}
    assert (
        CostModelSpec.from_experiment(Experiment().override(overrides), None, 8).grid.merged.cells
        == 221
    )
