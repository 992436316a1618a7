"""The array operations against naive float64 implementations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from adageo_jax.models.patches import PatchGrid
from adageo_jax.ops.attention import compute_attention
from adageo_jax.ops.delta_rule import compute_gated_delta_rule
from adageo_jax.ops.differentiable_attention import compute_differentiable_attention
from adageo_jax.ops.linear_algebra import convolve, matmul
from adageo_jax.ops.quantization import quantize_fp8, quantize_int8
from adageo_jax.ops.reference.attention import compute_blockwise_attention
from adageo_jax.ops.reference.online_softmax import compute_bfloat16_exp
from adageo_jax.ops.resize import resize_bicubic
from adageo_jax.ops.target import H100, TPU, Target, use_compilation_target
from adageo_jax.ops.tpu.attention import compute_tpu_attention
from adageo_jax.policy.images import resize_to_grid
from tests.support.definitions import (
    DELTA_RULE_CASES,
    compute_plain_attention,
    compute_recurrent_delta_rule,
    create_attention_inputs,
    create_delta_rule_inputs,
)

A100 = Target("gpu", cuda_generation=8)


@pytest.mark.parametrize("target", [None, pytest.param(A100, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "shape, length, causal",
    [
        ((7, 3, 3, 16, 7), None, False),
        ((1301, 2, 2, 8, 2500), 2300, False),
        ((65, 4, 4, 8, 3001), 65, False),
        ((701, 8, 2, 16, 2500), 2500, True),
        ((701, 8, 2, 16, 2500), 701, True),
        ((1, 2, 1, 8, 2049), 1025, True),
    ],
)
def test_blockwise_attention(target, shape, length, causal):
    inputs = create_attention_inputs(*shape)
    with use_compilation_target(target):
        output = jax.jit(compute_blockwise_attention, static_argnums=4)(*inputs, length, causal)
    np.testing.assert_allclose(output, compute_plain_attention(*inputs, length, causal), atol=1e-5)


def test_blockwise_attention_stores_no_full_score_matrix(enable_xla_optimizations):
    queries = jax.ShapeDtypeStruct((1205, 16, 64), jnp.float32)
    cache = jax.ShapeDtypeStruct((65_812, 1024), jnp.float32)
    lowered = jax.jit(compute_blockwise_attention, static_argnums=4).lower(
        queries, cache, cache, 9, False
    )
    all_scores = 1205 * 16 * 65_812 * 4
    assert lowered.compile().memory_analysis().temp_size_in_bytes < all_scores / 8


fused_shapes = pytest.mark.parametrize(
    "shape, length, causal",
    [
        ((301, 4, 4, 64, 301), None, False),
        pytest.param((301, 2, 2, 64, 2501), 1100, False, marks=pytest.mark.slow),
        pytest.param((300, 4, 2, 128, 2560), 2560, True, marks=pytest.mark.slow),
        ((300, 2, 1, 256, 2560), 1100, True),
    ],
)


@fused_shapes
def test_bfloat16_attention_with_device_kernel(shape, length, causal):
    inputs = create_attention_inputs(*shape, jnp.bfloat16)
    output = np.asarray(
        jax.jit(compute_attention, static_argnums=4)(*inputs, length, causal), float
    )
    np.testing.assert_allclose(output, compute_plain_attention(*inputs, length, causal), atol=5e-3)


@pytest.fixture
def emulate_cudnn(monkeypatch):
    """Replaces cuDNN's attention with XLA's implementation of the same call."""
    real_attention = jax.nn.dot_product_attention

    def attend_with_xla(*args, implementation, **options):
        return real_attention(*args, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attend_with_xla)


@fused_shapes
def test_tpu_attention_in_interpreter(shape, length, causal):
    inputs = create_attention_inputs(*shape, jnp.bfloat16)
    with pltpu.force_tpu_interpret_mode():
        output = np.asarray(compute_tpu_attention(*map(jnp.asarray, inputs), length, causal), float)
    np.testing.assert_allclose(output, compute_plain_attention(*inputs, length, causal), atol=5e-3)


def assert_value_and_gradient(shape, length, causal, dtype, tolerance):
    """Checks the gradient along a random direction, against a finite difference."""
    inputs, rng = create_attention_inputs(*shape, dtype), np.random.default_rng(1)

    @jax.jit
    def compute_value_and_gradients(inputs, weights):
        value, backward = jax.vjp(
            lambda *x: compute_differentiable_attention(*x, length, causal), *inputs
        )
        return value, backward(weights)

    weights = rng.standard_normal(inputs[0].shape).astype(dtype)
    value, gradients = jax.tree.map(
        np.float64, jax.device_get(compute_value_and_gradients(inputs, weights))
    )
    expected = compute_plain_attention(*inputs, length, causal)
    np.testing.assert_allclose(value, expected, atol=tolerance)
    for index, gradient in enumerate(gradients):
        new_inputs, direction = list(inputs), rng.standard_normal(gradient.shape)
        new_inputs[index] = inputs[index].astype(float) + 1e-6 * direction
        slope = np.vdot(
            compute_plain_attention(*new_inputs, length, causal) - expected, np.float64(weights)
        )
        error = np.vdot(gradient, direction) - slope / 1e-6
        assert abs(error) < tolerance * np.linalg.norm(gradient)


@pytest.mark.parametrize(
    "shape, length, causal",
    [
        ((30, 2, 2, 8, 30), None, False),
        ((30, 4, 2, 8, 90), np.int32(70), True),
        pytest.param((1501, 8, 2, 4, 1600), 1501, True, marks=pytest.mark.slow),  # in bands
        pytest.param(
            (1501, 8, 2, 4, 1600), np.int32(1550), True, marks=pytest.mark.slow
        ),  # in two tiles
    ],
)
def test_differentiable_attention(shape, length, causal):
    assert_value_and_gradient(shape, length, causal, np.float32, 2e-4)


def test_differentiable_attention_with_device_kernel():
    assert_value_and_gradient((301, 4, 2, 256, 400), 301, True, jnp.bfloat16, 3e-2)


def test_training_attention_passes_valid_inputs_to_cudnn(emulate_cudnn):
    with use_compilation_target(H100):
        assert_value_and_gradient((301, 4, 2, 256, 400), 301, True, jnp.bfloat16, 3e-2)


@pytest.mark.slow
def test_tpu_training_attention_in_interpreter():
    with use_compilation_target(TPU), pltpu.force_tpu_interpret_mode():
        assert_value_and_gradient((601, 2, 1, 128, 700), 601, True, jnp.bfloat16, 3e-2)


@pytest.mark.parametrize("case", DELTA_RULE_CASES)
def test_chunked_delta_rule_matches_recurrence(case):
    spans = (70, 1, 64, 130)
    inputs = create_delta_rule_inputs(case, sum(spans), (2, 16), (4, 24), np.float32)
    outputs, states = jax.jit(compute_gated_delta_rule, static_argnums=6)(*inputs, spans)
    expected_outputs, expected_states = compute_recurrent_delta_rule(*inputs)
    np.testing.assert_allclose(outputs, expected_outputs, atol=1e-4)
    np.testing.assert_allclose(states, expected_states[np.cumsum(spans) - 1], atol=1e-4)


def test_fast_exp_has_bfloat16_accuracy():
    x = np.linspace(-87, 0, 200_001, dtype=np.float32)
    ratios = np.asarray(compute_bfloat16_exp(x), float) / np.exp(x.astype(float))
    assert np.abs(ratios - 1).max() < 0.004 and abs(ratios.mean() - 1) < 1e-4
    assert compute_bfloat16_exp(np.float32([0, -89, -1e30])).tolist() == [1, 0, 0]


def test_bfloat16_attention_ignores_rows_past_length():
    queries, keys, values = create_attention_inputs(33, 2, 2, 64, 1500, jnp.bfloat16)
    attend = jax.jit(compute_attention)
    expected = attend(queries * 30, keys, values, 700)
    keys[700:], values[700:] = keys[700:] * 1000, 1000
    np.testing.assert_array_equal(attend(queries * 30, keys, values, 700), expected)
    reference = compute_plain_attention(queries * 30, keys, values, 700, False)
    np.testing.assert_allclose(np.asarray(expected, float), reference, atol=0.04)


@pytest.mark.parametrize("sides", [(7, 5), (6, 500), (3, 1300)])
def test_bfloat16_convolution_matches_float32(sides):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype(jnp.bfloat16) for s in ((*sides, 4), (3, 3, 4, 2)))
    actual, expected = (convolve(jnp.asarray(x, t), kernel, 1) for t in (jnp.bfloat16, np.float32))
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=2**-8, atol=1e-5)


def test_bfloat16_matmul_gradients_match_float32():
    rng = np.random.default_rng(0)
    x, matrix, cotangent = (
        rng.standard_normal(shape).astype(jnp.bfloat16)
        for shape in [(3, 9, 20), (20, 7), (3, 9, 7)]
    )
    gradients = jax.vjp(jax.vmap(matmul, (0, None)), x, matrix)[1](cotangent)
    x, matrix, cotangent = map(np.float32, (x, matrix, cotangent))
    expected = cotangent @ matrix.T, np.einsum("bri,bro->io", x, cotangent)
    for gradient, target in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(np.float32(gradient), target, atol=0.01 * abs(target).max())


def test_delta_rule_gradient_matches_finite_difference():
    rng = np.random.default_rng(0)
    queries, keys, values, weights, direction = rng.standard_normal((5, 70, 2, 4), np.float32) / 2
    gates = -0.1 * rng.random((70, 2), np.float32), rng.random((70, 2), np.float32)

    def compute_loss(keys, rule):
        return (rule(queries, keys, values, *gates, np.zeros((2, 4, 4), "f"))[0] * weights).sum()

    loss_above, loss_below = (
        compute_loss(keys + offset * np.float64(direction), compute_recurrent_delta_rule)
        for offset in (1e-6, -1e-6)
    )
    delta_rule = functools.partial(compute_gated_delta_rule, spans=(70,))
    slope = np.vdot(jax.jit(jax.grad(compute_loss), static_argnums=1)(keys, delta_rule), direction)
    np.testing.assert_allclose(slope, (loss_above - loss_below) / 2e-6, rtol=1e-3)


def test_int8_is_within_half_a_step_of_each_column():
    matrix = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32) * [1e-4, 0, 300]
    steps, sizes = map(np.asarray, quantize_int8(matrix))
    assert (np.abs(steps * sizes - matrix) <= np.abs(matrix).max(axis=0) / 253).all()


@pytest.mark.parametrize("target", [None, H100])
def test_fp8_matmul_matches_rounded_operands(target):
    def round_rows(x):
        scales = np.abs(x).max(axis=1, keepdims=True) / 448
        return (x / scales).astype(jnp.float8_e4m3fn).astype(float) * scales

    rng = np.random.default_rng(0)
    x = rng.standard_normal((32, 64), np.float32) * np.geomspace(1e-3, 1e3, 32, dtype="f")[:, None]
    matrix = rng.standard_normal((64, 48), np.float32) * np.geomspace(1e-3, 1e3, 48, dtype="f")
    with use_compilation_target(target):
        actual = jax.jit(lambda x: quantize_fp8(matrix).project(x))(x)
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(matrix, axis=0))
    expected = round_rows(x) @ round_rows(matrix.T).T
    np.testing.assert_allclose(actual / norms, expected / norms, atol=1e-3)
    assert 1e-3 < np.abs((actual - x @ matrix) / norms).max() < 0.03


def test_float32_times_bfloat16_on_a_gpu_keeps_float32_precision():
    rng = np.random.default_rng(0)
    x, matrix = rng.standard_normal((9, 256), np.float32), rng.standard_normal((256, 16))
    matrix = matrix.astype(jnp.bfloat16)
    with use_compilation_target(H100):
        actual = matmul(x, matrix)
    np.testing.assert_allclose(actual, x.astype(float) @ matrix.astype(float), atol=5e-5)


@pytest.mark.parametrize(
    "size, new_size",
    [((480, 640), (420, 560)), ((37, 53), (64, 56)), ((1, 1), (28, 28)), ((109, 150), (84, 140))],
)
def test_bicubic_resize_matches_pillow(size, new_size):
    rgb = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    expected = resize_to_grid(rgb, PatchGrid(*new_size), 1)
    np.testing.assert_array_equal(
        jax.jit(resize_bicubic, static_argnums=1)(rgb, new_size), expected
    )
