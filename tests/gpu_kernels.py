"""Kernel tests that are too large for an interpreter. Only `make gpu` collects this file."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adageo_jax.bench.sizes import create_benchmark_experiment
from adageo_jax.bench.spec import BenchmarkSpec
from adageo_jax.bench.timing import generate_random_frames
from adageo_jax.ops import attention, delta_rule
from adageo_jax.policy.kernels import get_kernel_specs
from adageo_jax.policy.policy import Policy
from tests.support.definitions import (
    DELTA_RULE_CASES,
    compute_relative_error,
    create_attention_inputs,
    create_delta_rule_inputs,
)


def test_no_preferred_kernel_fails_its_first_use_check():
    model = BenchmarkSpec(create_benchmark_experiment("paper", None, {}), 40).model_spec.model
    for spec in get_kernel_specs(model).values():
        assert (
            spec.select_kernel(jnp.bfloat16)
            == [*spec.list_candidates(jnp.bfloat16), "reference"][0]
        )


@pytest.mark.parametrize(
    "shape, lengths, causal",
    [
        ((1205, 16, 16, 64, 36864), (36001, 1205), False),
        ((430, 16, 4, 256, 7168), (2906, 490), True),
        ((2114, 16, 4, 256, 7168), (2476, 2174), True),
    ],
)
def test_batched_attention_at_paper_size(shape, lengths, causal):
    queries, *cache = create_attention_inputs(*shape, jnp.bfloat16)
    batch = [np.stack([x, x[::-1]]) for x in (2 * queries, *cache)]
    attend = jax.jit(jax.vmap(functools.partial(attention.compute_attention, causal=causal)))
    actual = attend(*batch, np.int32(lengths))
    expected = np.asarray(attend(*map(np.float32, batch), np.int32(lengths)))
    assert max(map(compute_relative_error, actual, expected)) < 0.01
    np.testing.assert_array_equal(attend(*batch, np.int32(lengths)), actual)


@pytest.mark.parametrize("case", DELTA_RULE_CASES)
def test_batched_delta_rule_at_paper_size(case):
    inputs = create_delta_rule_inputs(case, 1510, (16, 128), (32, 128), jnp.bfloat16)
    batch = [np.stack([x, x[::-1]]) for x in inputs]
    run = functools.partial(delta_rule.compute_gated_delta_rule, spans=(302,) * 5)
    run = jax.jit(jax.vmap(run))
    actual, expected = run(*batch), jax.device_get(run(*map(np.float32, batch)))
    assert max(map(compute_relative_error, actual, expected)) < 0.015
    jax.tree.map(np.testing.assert_array_equal, run(*batch), actual)


def test_bfloat16_batch_matches_float32_batch():
    """With the paper's head widths, which the oracle's model does not have."""
    benchmark = BenchmarkSpec(create_benchmark_experiment("small", None, {"max_steps": 10}), 40)
    settings = benchmark.experiment.settings
    instructions = [benchmark.instruction, "walk past the sofa " * 40]
    frames = np.array(list(itertools.islice(generate_random_frames(224, 320), 20)))
    frames = frames.reshape(10, 2, 224, 320, 3)

    def run_batch(dtype):
        policy = Policy.from_checkpoint(benchmark.checkpoint, settings.override({"dtype": dtype}))
        batch = policy.start_batch(instructions)
        for pair in frames:
            batch.step(pair)
            yield np.asarray(batch._runner.state.answer_hidden)

    errors = list(map(compute_relative_error, run_batch("bfloat16"), run_batch("float32")))
    print(errors)
    assert max(errors) < 0.05
