"""The Python API: input validation, and constant compute and memory over an episode."""

import gc
import logging
import subprocess
import sys
from collections import Counter
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image

import adageo_jax
from adageo_jax import InputError, RunError
from adageo_jax.models.patches import PatchGrid
from adageo_jax.ops.compilation import patch_calls
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.policy.images import clamp_image_size, compute_patch_grid
from adageo_jax.policy.memory_usage import count_bytes
from adageo_jax.sequence.prompt import MAX_INSTRUCTION_TOKENS
from adageo_jax.settings import Camera
from tests.support.agents import record_compilations
from tests.support.recordings import (
    OracleCase,
)

CASE = OracleCase("nav")
FRAME = CASE.frames[0]


def count_live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def test_converted_checkpoint_uses_and_logs_default_settings(checkpoint, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("adageo_jax"), "handlers", [caplog.handler])
    with caplog.at_level("INFO", "adageo_jax"):
        settings = adageo_jax.load(str(checkpoint)).settings
    assert (settings.memory.kind, settings.memory.budget) == ("navigation", 900_000)
    assert (settings.max_steps, settings.dtype) == (400, "bfloat16")
    assert "memory.budget=900000" in caplog.text


def test_later_steps_have_constant_cost(tiny_checkpoint):
    policy = adageo_jax.load(tiny_checkpoint, {"max_steps": 48, "memory.weights.confidence": 0})
    episode = policy.start("Turn left.")
    episode.step(FRAME)
    with record_compilations() as compilations:
        assert_constant_step_cost(policy, episode, 40)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("name, step_count", [("nav", 400), ("window", 40)])
def test_only_first_step_compiles(checkpoint, name, step_count):
    policy = adageo_jax.load(checkpoint, OracleCase(name).overrides)
    episode = policy.start(CASE.instruction)
    jax.clear_caches()
    with record_compilations() as compilations:
        episode.step(FRAME)
        assert compilations
        compilations.clear()
        assert_constant_step_cost(policy, episode, step_count)
    assert not compilations


def assert_constant_step_cost(policy, episode, step_count):
    """Runs `episode` to `step_count` steps, and then two episodes with other instructions."""
    calls, cycles = Counter(), []

    def count_call(jitted, arguments):
        calls[jitted.__name__, *map(np.shape, jax.tree.leaves(arguments))] += 1
        return jitted(*arguments)

    gc.collect()
    for step in range(1, step_count):
        with patch_calls(count_call):
            episode.step(CASE.frames[step % 24])
        if step % 8 == 7:
            cycles.append((count_live_bytes(), calls.copy()))
            calls.clear()
    assert cycles[2][1] and all(cycle == cycles[2] for cycle in cycles[2:-1])
    # The last step that max_steps allows prefills no history.
    assert cycles[-1][0] == cycles[2][0] and cycles[-1][1] <= cycles[2][1]
    if step_count == policy.settings.max_steps:
        with pytest.raises(InputError, match="max_steps=400"):
            episode.step(FRAME)

    for text in ("Stop.", "Turn left, then walk on. " * 40):
        other_episode = policy.start(text)
        for frame in CASE.frames[:17]:
            other_episode.step(frame)


def test_cache_buffers_are_reused_and_freed_with_episode(oracle_policy):
    def get_buffer_addresses():
        layers = episode._batch._runner.state.geometry_cache.layers  # noqa: F821
        return [layer.tokens.keys.unsafe_buffer_pointer() for layer in layers]

    oracle_policy.start("Stop.").step(FRAME)
    gc.collect()
    initial_bytes, episode = count_live_bytes(), oracle_policy.start("Stop.")
    episode.step(FRAME)
    initial_addresses = get_buffer_addresses()
    for frame in CASE.frames[:10]:
        episode.step(frame)
    assert get_buffer_addresses() == initial_addresses and count_live_bytes() > initial_bytes
    del episode  # without running the garbage collector
    assert count_live_bytes() == initial_bytes


@pytest.mark.slow
def test_second_process_hits_compilation_cache(checkpoint, oracle_policy):
    oracle_policy.start("Stop.").step(FRAME)
    script = f"""
import jax, numpy, adageo_jax
jax.monitoring.register_event_listener(lambda event, **_: print(event))
policy = adageo_jax.load({str(checkpoint)!r}, {CASE.overrides})
policy.start("Stop.").step(numpy.zeros({FRAME.shape}, "uint8"))
"""
    for _ in range(2):
        run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
    assert "cache_hits" in run.stdout and "cache_misses" not in run.stdout


@pytest.mark.parametrize(
    "frame, message",
    [
        (FRAME / 255, r"uint8 RGB array .* not float64 \[96, 160, 3\]"),
        (FRAME[..., 0], r"not uint8 \[96, 160\]"),
        (FRAME.transpose(2, 0, 1), r"not uint8 \[3, 96, 160\]"),
        (np.zeros((96, 160, 4), np.uint8), r"not uint8 \[96, 160, 4\]"),
        (FRAME[:0], r"not uint8 \[0, 160, 3\]"),
        (Image.new("I;16", (160, 96)), "8-bit samples, not mode I;16"),
        ("frame.png", "not str"),
        (None, "not NoneType"),
        (FRAME[:95], "size changed within an episode, from 160x96 to 160x95"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejected_frame_leaves_episode_unchanged(oracle_policy, frame, message):
    episode = oracle_policy.start(CASE.instruction)
    episode.step(FRAME)
    with pytest.raises(InputError, match=message):
        episode.step(frame)
    logprobs = episode.step(CASE.frames[1]).logprobs
    np.testing.assert_allclose(logprobs, CASE.expected["action_logprobs"][1], atol=2e-4)


def test_pil_images_and_other_array_types_are_accepted(oracle_policy):
    reversed_channels = FRAME[..., ::-1].copy()[..., ::-1]
    exif_image = Image.fromarray(np.rot90(FRAME))
    exif_image.getexif()[ExifTags.Base.Orientation] = 6
    for frame in (Image.fromarray(FRAME), exif_image, jax.numpy.asarray(FRAME), reversed_channels):
        logprobs = oracle_policy.start(CASE.instruction).step(frame).logprobs
        np.testing.assert_allclose(logprobs, CASE.expected["action_logprobs"][0], atol=2e-4)


def test_policy_runs_with_x64_enabled(checkpoint):
    with jax.enable_x64(True):
        logprobs = CASE.compute_logprobs(checkpoint, 6)
    np.testing.assert_allclose(logprobs, CASE.expected["action_logprobs"][:6], atol=2e-4)


def test_cache_is_empty_before_first_step(oracle_policy):
    assert [len(ids) for ids in oracle_policy.start("Stop.").kept_tokens()] == [0] * 24


@pytest.mark.slow
def test_last_token_of_max_length_instruction_affects_output(oracle_policy):
    def compute_logprobs(last):
        episode = oracle_policy.start("1" * (MAX_INSTRUCTION_TOKENS - 1) + last)
        return [episode.step(frame).logprobs for frame in CASE.frames[:10]][-1]

    assert np.abs(compute_logprobs("2") - compute_logprobs("3")).max() > 1e-5


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"memory.budgets": 5}, "unknown setting 'memory.budgets'"),
        ({"dtype": "float16"}, "dtype: Input should be 'bfloat16' or 'float32'"),
        ({"max_steps": 0}, "max_steps"),
        ({"memory.budget": 1888}, "too small for one frame.* at least 1889"),
        (
            {"memory.kind": "window", "memory.start_frames": 0, "memory.recent_frames": 0},
            "retains no frame",
        ),
    ],
)
def test_invalid_settings_are_rejected(checkpoint, overrides, message):
    with pytest.raises(InputError, match=message):
        adageo_jax.load(checkpoint, overrides).start("Stop.").step(FRAME)


def load_with_nan_weight(checkpoint, name):
    real_read_weights = Checkpoint.read_weights

    def read_weights(self, abstract_weights):
        for key, weight in real_read_weights(self, abstract_weights):
            yield key, np.full_like(weight, np.nan) if key == name else weight

    with mock.patch.object(Checkpoint, "read_weights", read_weights):
        return adageo_jax.load(checkpoint)


def test_non_finite_logits_end_the_episode(tiny_checkpoint):
    episode = load_with_nan_weight(tiny_checkpoint, "vision.merger_norm.bias").start("Stop.")
    with pytest.raises(RunError, match="non-finite logits"):
        episode.step(FRAME)
    with pytest.raises(RunError, match="an earlier step of this episode failed"):
        episode.step(FRAME)


def test_non_finite_signals_end_the_episode_at_next_step(tiny_checkpoint):
    episode = load_with_nan_weight(tiny_checkpoint, "geometry.depth_head.norm.bias").start("Stop.")
    episode.step(FRAME)
    with pytest.raises(RunError, match="signals are non-finite"):
        episode.step(FRAME)


@pytest.mark.parametrize(
    "size, expected_size",
    [
        ((640, 480), (640, 480)),
        ((1280, 960), (640, 480)),
        ((1920, 1080), (640, 360)),
        ((960, 1280), (480, 640)),
        ((700, 200), (700, 200)),
    ],
)
def test_larger_frames_are_scaled_to_the_trained_size(size, expected_size):
    assert (
        clamp_image_size(np.zeros((*size[::-1], 3), np.uint8), Camera()).shape[1::-1]
        == expected_size
    )


@pytest.mark.parametrize(
    "height, width, min_pixels, grid",
    [
        (480, 640, 200_704, (30, 40)),
        (240, 320, 200_704, (26, 34)),
        (80, 112, 4096, (4, 8)),  # rounds half to even
        (1, 1, 4096, (4, 4)),
        (2000, 2000, 4096, (78, 78)),
    ],
)
def test_patch_grid_matches_qwen_resizing(height, width, min_pixels, grid):
    assert compute_patch_grid(height, width, 16, min_pixels) == PatchGrid(*grid)


@pytest.mark.parametrize(
    "quantization, max_error", [("int8", 0.05), pytest.param("fp8", 0.2, marks=pytest.mark.slow)]
)
def test_quantization_reduces_memory_with_bounded_error(tiny_checkpoint, quantization, max_error):
    def run_policy(quantization):
        policy = adageo_jax.load(tiny_checkpoint, {"quantization": quantization})
        episode, params = policy.start("Turn left."), policy.engine.params
        logprobs = np.array([episode.step(frame).logprobs for frame in CASE.frames[:4]])
        modules = params.vision, params.geometry.dino, *params.decoder_layers
        return logprobs, np.array(list(map(count_bytes, modules)))

    (expected, sizes), (actual, quantized_sizes) = run_policy("none"), run_policy(quantization)
    assert 1e-5 < np.abs(actual - expected).max() < max_error
    assert quantized_sizes[-1] < 0.35 * sizes[-1]
    assert (quantized_sizes[:-1] < sizes[:-1]).all() == (quantization == "int8")
