"""The retention rules on synthetic keys, at sizes and lengths that the oracle does not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adageo_jax import InputError
from adageo_jax.bench.cost.spec import CostModelSpec
from adageo_jax.memory import kv_cache
from adageo_jax.memory.ghost import Ghost
from adageo_jax.memory.infinite_vggt import InfiniteVggt, LayerBudget
from adageo_jax.memory.rules import RULES
from adageo_jax.models.encoder_size import EncoderSize
from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.vggt.camera_head import (
    ITERATION_COUNT,
    estimate_streaming_pose,
    initialize_pose_cache,
)
from adageo_jax.policy.memory_usage import count_bytes
from adageo_jax.policy.state import create_retention_rule
from adageo_jax.settings import RULE_NAMES, MemorySettings
from adageo_jax.train.config import Experiment

CAMERA = EncoderSize(width=1, depth=1, heads=1, mlp_width=1)


def create_small_rule(rule, budget, layer_count=1):
    """Creates `rule` with 5 tokens per frame and 2 attention heads."""
    return rule(MemorySettings(budget=budget), 10, PatchGrid(2, 2), 1, layer_count, 1, 2, CAMERA)


def create_paper_rule(kind, **overrides):
    experiment = Experiment().override({"memory": {"kind": kind, "budget": 1_200_000}} | overrides)
    model_spec = CostModelSpec.from_experiment(experiment, None, 40)
    return create_retention_rule(model_spec.model, experiment, model_spec.grid)


def test_every_name_has_a_rule():
    assert tuple(RULES) == RULE_NAMES


@pytest.mark.parametrize("kind, max_ratio", [("ghost", 1.07), ("infinitevggt", 1.3)])
def test_cache_size_is_close_to_budget(kind, max_ratio):
    cache = jax.eval_shape(lambda: create_paper_rule(kind).empty_memory(1024, jnp.bfloat16, 399))
    assert 1 < count_bytes(cache) / (1_200_000 * 4096) < max_ratio


def test_ghost_runs_heads_only_before_initial_evictions():
    rule = create_paper_rule("ghost")
    assert [frame for frame in range(400) if rule.observes(frame)] == list(range(86_143 // 1205))
    assert not create_paper_rule("ghost", max_steps=34).observes(0)


def test_ghost_keeps_the_first_tokens_when_a_frame_does_not_fit():
    rule = create_small_rule(Ghost, 3)

    @jax.jit
    def step(memory):
        memory = rule.before_frame(memory, jnp.ones((2, 2, 1), jnp.bfloat16))
        ids = memory.frame * 5 + jnp.arange(5)
        rows = ids[:, None].astype(jnp.bfloat16)
        layer = rule.before_attention(memory.layers[0], kv_cache.KVEntries(rows, rows, ids))
        return memory._replace(layers=(layer,), frame=memory.frame + 1)

    [layer] = step(step(rule.empty_memory(1, jnp.bfloat16))).layers
    assert layer.filled == 3 and np.ravel(layer.tokens.keys)[:3].tolist() == [0, 1, 2]


@pytest.mark.parametrize("rule, budget, min_budget", [(Ghost, 1, 2), (InfiniteVggt, 11, 12)])
def test_insufficient_budget_is_rejected(rule, budget, min_budget):
    with pytest.raises(InputError, match=f"too small .* at least {min_budget}$"):
        create_small_rule(rule, budget, layer_count=2).capacities(0)
    create_small_rule(rule, min_budget, layer_count=2).capacities(0)


def test_infinitevggt_follows_a_budget_that_falls_by_more_than_a_frame():
    rule, keys = (
        create_small_rule(InfiniteVggt, 20),
        np.random.default_rng(0).standard_normal((7, 5, 8)),
    )
    keys = jnp.asarray(keys, jnp.bfloat16)
    exact_keys = np.asarray(keys, float).reshape(35, 2, 4)
    units = exact_keys / np.linalg.norm(exact_keys, axis=-1, keepdims=True)
    [layer], step = rule.empty_memory(8, jnp.bfloat16).layers, jax.jit(rule.before_attention)
    expected = [[], []]
    for frame, budget in enumerate([20, 20, 20, 20, 18, 7, 3]):
        ids = np.arange(5) + 5 * frame
        layer = layer._replace(note=LayerBudget(np.int32(budget), np.float32(0)))
        layer = step(layer, kv_cache.KVEntries(keys[frame], keys[frame], ids))
        for head, previous_ids in enumerate(expected):
            candidates = np.array([*previous_ids, *ids][5:], int)
            similarity = units[candidates, head] @ units[candidates, head].sum(axis=0)
            expected[head] = top_ids = sorted(
                [*range(5), *candidates[np.argsort(similarity)]][:budget]
            )
            assert np.asarray(layer.tokens.ids)[: layer.filled, head].tolist() == top_ids
            values = np.asarray(layer.tokens.values, float).reshape(-1, 2, 4)
            np.testing.assert_array_equal(values[: len(top_ids), head], exact_keys[top_ids, head])


def test_camera_head_attends_to_first_and_last_64_frames():
    def run_head(token, attend):
        """With equal keys, attention is the mean of the values."""
        zero = jnp.zeros((1, 1))
        return jnp.array(
            [attend(0, zero[None], zero, token[None]).sum() for _ in range(ITERATION_COUNT)]
        )

    step, cache = jax.jit(estimate_streaming_pose, static_argnums=0), initialize_pose_cache(CAMERA)
    for frame in range(140):
        means, cache = step(run_head, np.float32([frame + 1]), cache, frame)
        history = [n + 1 for n in range(frame) if n == 0 or n >= frame - 64] * ITERATION_COUNT
        expected = [np.mean(history + [frame + 1] * (n + 1)) for n in range(ITERATION_COUNT)]
        np.testing.assert_allclose(means, expected, rtol=1e-5)
