"""The benchmark's workloads and the FLOPs of its baseline. No test asserts a latency."""

import importlib.util
import json
import re

import jax
import numpy as np
import pytest

from adageo_jax.bench import workload
from adageo_jax.bench.cost.spec import QWEN_PREFIX_LENGTH, QWEN_SUFFIX_LENGTH
from adageo_jax.bench.full_state import count_attended_entries, create_full_cache
from adageo_jax.bench.results import format_result
from adageo_jax.bench.sizes import TOWERS, create_benchmark_experiment
from adageo_jax.bench.spec import BenchmarkSpec
from adageo_jax.cli.config_flags import read_config
from adageo_jax.cli.main import main
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.sequence.layout import create_layout
from adageo_jax.train.config import Experiment
from adageo_jax.train.input_pipeline.batch import WINDOW_FRAME_COUNT

TINY = {"camera.width": 64, "camera.height": 32, "memory.budget": 600}
# The smallest model that has every stage.
SHALLOW = {
    "memory.budget": 100,
    "memory.weights.confidence": 0,
    "train.fusion": ((3, 0),),  # level 0 of the small size
    "train.sizes.decoder.layers": ("full_attention",),
    "train.sizes.vggt.dense_heads.levels": (0, 0, 0, 0),
} | {f"train.sizes.{tower}.depth": 1 for tower in TOWERS}
TINY_FLAGS = [f"--config.{key}={value}" for key, value in (TINY | SHALLOW).items()]


def create_spec(size, overrides=(), token_count=40):
    return BenchmarkSpec(create_benchmark_experiment(size, None, dict(overrides)), token_count)


def test_paper_size_has_default_config_and_real_token_counts():
    paper = create_spec("paper")
    assert paper.experiment == Experiment() and workload.WINDOW_FRAME_COUNT == WINDOW_FRAME_COUNT
    for count in 1, 40, 400:
        instruction = create_spec("paper", token_count=count).instruction
        text = paper.model_spec.prompt.tokenize_instruction(instruction)
        assert (len(text.ids), len(text.suffix_ids)) == (count, QWEN_SUFFIX_LENGTH + count)
    baseline = paper.create_workload()
    assert (baseline.prefix_length, baseline.suffix_length) == (
        QWEN_PREFIX_LENGTH,
        QWEN_SUFFIX_LENGTH + 39,
    )
    assert sum(baseline.vggt.attended_lengths) == 899_985 + 24 * 1205
    profiled_step = paper.count_warmup_frames(9) + 8  # the only profiled step on a CPU
    assert (
        create_layout(paper.model_spec.prompt, None).count_uncached_frames(profiled_step + 1) == 4
    )


def test_a_config_file_changes_settings_and_not_the_size():
    experiment = create_benchmark_experiment(
        "small", None, dict(flatten_mapping(read_config("ghost")))
    )
    assert (
        experiment.memory.kind == "ghost"
        and experiment.train == create_benchmark_experiment("small", None, {}).train
    )


@pytest.mark.parametrize(
    "kind, retained_count, attended_count",
    [
        ("navigation", 100, 113),
        ("window", 56 * 13, 57 * 13),
        ("full", 65 * 13, 66 * 13),
        ("ghost", 100, 100),
        ("infinitevggt", 100, 100),
    ],
)
def test_every_kind_of_cache_is_filled(kind, retained_count, attended_count):
    rule = create_spec("small", TINY | {"memory.kind": kind}).rule
    memory = create_full_cache(rule, jax.jit(lambda: rule.empty_memory(8, np.float32))(), 65)
    assert [int(layer.filled) for layer in memory.layers] == [retained_count] * 6
    assert count_attended_entries(rule, 65) == [attended_count] * 6
    assert rule.rows_needed(memory, 65) == [len(layer.tokens.ids) for layer in memory.layers]
    assert (
        np.asarray(memory.layers[0].tokens.ids)[:retained_count].max() < 65 * 13
        and memory.frame == 65
    )


def test_baseline_vggt_flops_match_reference_implementation(torch):
    from torch.utils.flop_counter import FlopCounterMode

    from adageo_jax.bench.torch_vggt import StreamingGeometry

    with FlopCounterMode(display=False) as counter:
        StreamingGeometry(create_spec("paper").create_workload(), torch.device("meta"))()
    assert 0.97 < counter.get_total_flops() / 7.7e12 <= 1


@pytest.mark.slow
def test_baseline_flops_do_not_exceed_reference_implementation(torch):
    from adageo_jax.bench.baseline import count_tflop_by_part

    paper_spec = create_spec("paper").create_workload()
    step, sample = (count_tflop_by_part(job, paper_spec) for job in ("step", "train"))
    print(step, sample)
    assert 0.97 < step["qwen"] / (8.0 + 21.2) <= 1 and 0.97 < step["vggt"] / (7.2 + 0.5) <= 1
    assert 0.85 < sum(sample.values()) / 135 <= 1


@pytest.mark.slow
def test_counted_flops_match_transformers(torch):
    """The baseline computes only the last logits, and no gradients for frozen blocks."""
    from torch.utils.flop_counter import FlopCounterMode

    from adageo_jax.bench.torch_qwen import Qwen

    narrow_sizes = {"train.sizes.decoder.delta_net": {"key_width": 8, "value_width": 8}}
    qwen = Qwen(create_spec("small", TINY | narrow_sizes).create_workload(), torch.device("cpu"))
    frames = [qwen.preprocess(np.zeros((32, 64, 3), np.uint8))] * WINDOW_FRAME_COUNT
    with FlopCounterMode(display=False) as step:
        assert qwen.generate(frames).shape == (1, len(qwen.prompt) + 2)
    trained_weights = qwen.start_training()
    with FlopCounterMode(display=False) as sample:
        qwen.compute_loss(frames).backward()
    assert all(weight.grad.isfinite().all() for weight in trained_weights)
    for counter, training in (step, False), (sample, True):
        assert (
            0.88 < counter.get_total_flops() / qwen.count_flops(training) < 1.05
        )  # the delta rule


@pytest.mark.slow
def test_step_benchmark_times_jax_and_baseline(torch_installed, capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    flags = "--cycles=1", "--baseline-steps=1", "--cold", "--json"
    assert main(["bench", "step", *TINY_FLAGS, *flags]) == 0
    stdout, stderr = capfd.readouterr()
    imported = [set(re.findall(r"\| +(jax|torch)\n", log)) for log in stderr.split("$ adageo")[1:]]
    assert imported == [{"jax"}, {"torch"}]

    result = json.loads(stdout)
    ours, baseline = result["ours"], result["baseline"]
    assert len(ours["each_ms"]) == 8 and result["ours_ms"] == np.mean(ours["each_ms"])
    assert result["speedup"] == baseline["each_ms"][0] / result["ours_ms"]
    assert ours["slots"] == 100 and ours["compiled_while_timed"] == 0
    assert ours["compilation"]["cache"] == "cold" and ours["compilation"]["compiled"] > 10
    assert len(ours["stages_ms"]) == 8 and all(ours["stages_ms"].values())
    assert result["ours_action_ms"] == np.mean(ours["each_action_ms"]) < result["ours_ms"]
    assert f"{result['speedup']:.2f} times as fast" in format_result(result)


@pytest.mark.slow
def test_training_benchmark_times_jax_and_baseline(torch_installed, cli):
    result = cli.json("bench", "train", *TINY_FLAGS, "--passes=1")
    single_metrics, shared_metrics = result["ours"], result["ours"]["three_instructions"]
    assert (single_metrics["samples_in_a_pass"], shared_metrics["samples_in_a_pass"]) == (2, 6)
    assert shared_metrics["tflop"] < single_metrics["tflop"]
    assert result["speedup_three_instructions"] == result["baseline_ms"] / shared_metrics["mean_ms"]


@pytest.mark.slow
def test_evaluation_benchmark_runs_all_steps(cli):
    result = cli.json("bench", "eval", *TINY_FLAGS, "--cycles=2", "--in-flight=2")
    assert result["baseline_ms"] is None
    assert (result["ours"]["steps"], result["ours"]["compiled_while_timed"]) == (32, 0)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("step --layers=10", "--layers must be a multiple of 4"),
        ("step --cycles=0", "--cycles must be from 1"),
        ("step --instruction-tokens=0", "--instruction-tokens must be from 1"),
        ("step --side=ours --config.max_steps=70", "exceed max_steps=70"),
        ("step --config.memory.budget=5", "too small for one frame"),
        ("eval --side=baseline", "evaluation has no baseline"),
        ("train --side=baseline --config=lora", "no LoRA"),
    ],
)
def test_invalid_arguments_are_rejected(cli, monkeypatch, arguments, message):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")  # monkeypatch restores the variable
    assert message in cli.error("bench", *arguments.split())


def test_baseline_is_skipped_without_pytorch(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr("adageo_jax.cli.bench._time_ours", lambda *_: {"mean_ms": 2.0})
    result = cli.json("bench", "step")
    assert (result["ours_ms"], result["baseline_ms"], result["speedup"]) == (2.0, None, None)
    assert "`torch` extra" in cli.stderr and cli.stderr.count("\n") == 1
