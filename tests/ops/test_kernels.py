"""The GPU kernels against their definitions, and the selection of a kernel.

A kernel runs on the device if that supports it. Otherwise Mosaic kernels run in Pallas's
interpreter, and a plain implementation replaces cuDNN's function.
"""

import contextlib
import dataclasses
import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from adageo_jax.doctor.installation import _check_kernel
from adageo_jax.ops import attention, delta_rule, kernel_selection
from adageo_jax.ops.attention import AttentionSpec
from adageo_jax.ops.delta_rule import DeltaRuleSpec
from adageo_jax.ops.gpu import cudnn_attention, mosaic
from adageo_jax.ops.target import H100, TPU, Target, use_compilation_target
from tests.support.definitions import (
    DELTA_RULE_CASES,
    compute_plain_attention,
    compute_recurrent_delta_rule,
    compute_relative_error,
    create_attention_inputs,
    create_delta_rule_inputs,
)

A100, V100, CPU = Target("gpu", 8), Target("gpu", 7), Target("cpu")
needs_mosaic_api = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="needs JAX 0.11")


def compute_interpreted_matmul(left, right):
    """Emulates wgmma, which the interpreter lacks for registers. Plain loads need a fence."""
    left, right = left[...], right[...]
    plgpu.commit_smem()
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def compute_plain_cudnn(queries, keys, values, q_seqlen, kv_seqlen, scale, mask_type, **_):
    repeat_count = queries.shape[2] // keys.shape[2]
    keys, values = (x.astype(jnp.float32).repeat(repeat_count, 2) for x in (keys, values))
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries.astype(jnp.float32), keys) * scale
    if mask_type.name == "CAUSAL":
        mask = np.tri(*scores.shape[2:], dtype=bool)
    else:
        mask = (jnp.arange(keys.shape[1]) < kv_seqlen[:, None])[:, None, None]
    scores = jnp.where(mask, scores, -jnp.inf)
    outputs = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), values)
    return outputs.astype(queries.dtype), jax.nn.logsumexp(scores, axis=-1)


@pytest.fixture
def emulate_missing_hardware(monkeypatch, capfd):
    with contextlib.ExitStack() as stack:
        if not cudnn_attention.supports_width(256):
            monkeypatch.setattr(cudnn_attention, "dot_product_attention", compute_plain_cudnn)
        if not mosaic.is_mosaic_supported() and jax.__version_info__ >= (0, 11):
            create_indices = functools.partial(jax.lax.broadcasted_iota, jnp.int32)
            monkeypatch.setattr(mosaic, "create_indices", create_indices)
            monkeypatch.setattr(mosaic, "compute_matmul", compute_interpreted_matmul)
            monkeypatch.setattr(
                mosaic, "add_matmul", lambda x, *y: x + compute_interpreted_matmul(*y)
            )
            params = plgpu.InterpretGPUParams(detect_races=True)
            stack.enter_context(plgpu.force_gpu_interpret_mode(params))
        yield
    assert "RACE DETECTED" not in capfd.readouterr().out


UNMASKED_CASE = (205, 1, 1, 64, 4096), (4001, 205), False  # the second length leaves splits empty
CAUSAL_CASE = (130, 2, 1, 256, 512), (130, 449), True  # without and with a prefix


@pytest.mark.parametrize(
    "kernel, shape, lengths, causal",
    [
        pytest.param("mosaic", *UNMASKED_CASE, marks=[needs_mosaic_api, pytest.mark.slow]),
        pytest.param("mosaic", *CAUSAL_CASE, marks=needs_mosaic_api),
        ("cudnn split", *UNMASKED_CASE),
        ("cudnn split", *CAUSAL_CASE),
    ],
)
def test_attention_kernels(emulate_missing_hardware, kernel, shape, lengths, causal):
    attend = jax.jit(functools.partial(attention.KERNELS[kernel], causal=causal))
    for length in lengths:
        queries, keys, values = create_attention_inputs(*shape, jnp.bfloat16)
        keys[length:], values[length:] = 100, 1000
        expected = compute_plain_attention(queries, keys, values, length, causal)
        assert compute_relative_error(attend(queries, keys, values, length), expected) < 0.01


@pytest.mark.parametrize(
    "kernel", [pytest.param("mosaic", marks=[needs_mosaic_api, pytest.mark.slow]), "xla"]
)
def test_delta_rule_kernels(emulate_missing_hardware, kernel):
    spans, valid_count = (70, 130), 190
    run = jax.jit(functools.partial(delta_rule.KERNELS[kernel], spans=spans))
    for case in DELTA_RULE_CASES:
        inputs = create_delta_rule_inputs(case, sum(spans), (1, 128), (2, 64), jnp.bfloat16)
        inputs[3][valid_count:] = inputs[4][valid_count:] = 0
        outputs, states = run(*inputs)
        expected_outputs, expected_states = compute_recurrent_delta_rule(*inputs)
        assert compute_relative_error(outputs[None], expected_outputs[None]) < 0.01, case
        assert compute_relative_error(states, expected_states[[69, valid_count - 1]]) < 0.01, case


VGGT, CACHE = AttentionSpec(16, 16, 64), AttentionSpec(16, 16, 64, is_large_cache=True)
DECODER = AttentionSpec(16, 4, 256, is_large_cache=True, causal=True)


@needs_mosaic_api
@pytest.mark.parametrize(
    "spec, kernels",
    [
        (VGGT, ["cudnn", "cudnn", "reference", "pallas", "reference"]),
        (CACHE, ["mosaic", "cudnn split", "reference", "pallas", "reference"]),
        (DECODER, ["mosaic", "reference", "reference", "pallas", "reference"]),
        (dataclasses.replace(DECODER, width=16), ["cudnn split"] * 2 + ["reference"] * 3),
        (DeltaRuleSpec(128, 128), ["mosaic", "xla", "reference", "reference", "reference"]),
        (DeltaRuleSpec(16, 24), ["xla", "xla", "reference", "reference", "reference"]),
    ],
)
def test_kernel_selection_depends_on_target_and_shape(spec, kernels):
    for target, kernel in zip((H100, A100, V100, TPU, CPU), kernels, strict=True):
        with use_compilation_target(target):
            assert spec.select_kernel(jnp.bfloat16) == kernel
            assert spec.select_kernel(jnp.float32) == "reference"


@dataclasses.dataclass(frozen=True)
class DoublingSpec(kernel_selection.KernelSpec):
    candidates: tuple[str, ...]

    def list_candidates(self, dtype):
        return list(self.candidates)

    def create_check_inputs(self):
        return (np.arange(8).astype(jnp.bfloat16),)

    def run_on_check_inputs(self, kernel, x):
        return x * {"reference": 2, "correct": 2, "wrong": 2.1, "nan": np.nan}[kernel]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_selection, "_checks", {})
    monkeypatch.setattr(kernel_selection, "_get_cache_directory", lambda: str(tmp_path))
    return tmp_path / "verified_kernels"


def test_a_kernel_that_fails_its_check_is_replaced(cache_directory, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("adageo_jax"), "handlers", [caplog.handler])
    spec = DoublingSpec(("wrong", "nan", "raising"))
    kernels = []
    jax.jit(lambda: kernels.append(spec.select_kernel(jnp.bfloat16)))()  # as during tracing
    assert kernels == ["reference"] and not cache_directory.exists()
    assert "not using the wrong kernel" in caplog.text and "KeyError('raising')" in caplog.text
    result = _check_kernel("doubling", spec)
    assert result.status == "note" and "wrong kernel failed its check" in result.detail


def test_a_passed_check_is_stored_with_the_compilation_cache(cache_directory, monkeypatch):
    spec = DoublingSpec(("wrong", "correct"))
    assert spec.select_kernel(jnp.bfloat16) == "correct"
    assert [path.read_text().split()[0] for path in cache_directory.iterdir()] == ["correct"]
    kernel_selection._checks.clear()  # as in a new process
    monkeypatch.setattr(DoublingSpec, "measure_error", lambda *_: 1.0)
    assert spec.select_kernel(jnp.bfloat16) == "correct"
