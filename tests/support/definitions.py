"""Naive float64 implementations of attention and the gated delta rule, and test inputs."""

import numpy as np
from scipy.special import softmax

# Each case is (key spread around a common key, maximum decay rate, minimum strength).
DELTA_RULE_CASES = {
    "ordinary": (1e3, 0.1, 0),
    "nearly equal keys": (1e-3, 1e-4, 0.99),
    "steep decay": (1e3, 300, 0),
}


def compute_plain_attention(queries, keys, values, length, causal):
    token_count, head_count, width = queries.shape
    keys, values = (x[:length].astype(float) for x in (keys, values))
    keys, values = (x.reshape(len(x), -1, width) for x in (keys, values))
    keys, values = (x.repeat(head_count // x.shape[1], axis=1) for x in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries.astype(float), keys, optimize=True) / width**0.5
    if causal:
        scores[:, ~np.tri(token_count, len(keys), len(keys) - token_count, dtype=bool)] = -np.inf
    return np.einsum("hqk,khd->qhd", softmax(scores, axis=-1), values, optimize=True)


def create_attention_inputs(token_count, head_count, key_head_count, width, capacity, dtype="f"):
    rng, cache_shape = np.random.default_rng(0), (capacity, key_head_count * width)
    shapes = (token_count, head_count, width), cache_shape, cache_shape
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def compute_recurrent_delta_rule(*inputs):
    """Returns the outputs, and the state after every token."""
    queries, keys, values, log_decay, strength, state = (np.asarray(x, float) for x in inputs)
    queries, keys = (
        (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)).repeat(len(state) // x.shape[1], 1)
        for x in (queries, keys)
    )
    outputs, states = [], []
    for q, k, v, g, beta in zip(queries, keys, values, log_decay, strength, strict=True):
        state = np.exp(g)[:, None, None] * state
        correction = beta[:, None] * (v - np.einsum("hvk,hk->hv", state, k))
        state = state + correction[:, :, None] * k[:, None]
        outputs.append(np.einsum("hvk,hk->hv", state, q) / q.shape[-1] ** 0.5)
        states.append(state)
    return np.array(outputs), np.array(states)


def create_delta_rule_inputs(case, token_count, key_shape, value_shape, dtype):
    """`key_shape` and `value_shape` are each a head count and a width."""
    rng, (key_spread, max_decay, min_strength) = np.random.default_rng(0), DELTA_RULE_CASES[case]
    queries, key_noise = rng.standard_normal((2, token_count, *key_shape))
    keys = rng.standard_normal(key_shape) + key_spread * key_noise
    values = rng.standard_normal((token_count, *value_shape))
    gate_shape = token_count, value_shape[0]
    return (
        *(x.astype(dtype) for x in (queries, keys, values)),
        -max_decay * rng.random(gate_shape, np.float32),
        rng.uniform(min_strength, 1, gate_shape).astype(np.float32),
        rng.standard_normal((*value_shape, key_shape[1]), np.float32),
    )


def compute_relative_error(actual, expected):
    """Returns the maximum relative error over the first axis, to detect a single wrong token."""
    expected = np.asarray(expected, float).reshape(len(expected), -1)
    difference = np.asarray(actual, float).reshape(expected.shape) - expected
    return (np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)).max()
