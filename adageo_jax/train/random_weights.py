"""Random initialization of a small model that trains from scratch."""

import math

import jax
import numpy as np
from flax import nnx

from adageo_jax.models.config import NavigatorConfig
from adageo_jax.models.navigator import Navigator, get_parameters

_EMBEDDING_STD = 0.3  # close to the standard deviation of an image token
_CORRELATION = 0.8  # correlation between a head's initial queries and keys


def create_random_weights(config: NavigatorConfig, seed: int) -> dict[str, np.ndarray]:
    """The layers' initial weights, adjusted so that attention is informative from step 1."""
    # One unoptimized function compiles several times faster than one for each shape.
    initialize = jax.jit(
        lambda key: get_parameters(Navigator(config, nnx.Rngs(key))),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    weights = jax.tree.map(np.array, initialize(jax.random.key(seed, impl="unsafe_rbg")))
    for name, weight in weights.items():
        if name.endswith(("output.kernel", "down.kernel")):
            weight *= 0.5
        elif name.endswith(("attention_scale", "mlp_scale")):
            weight *= 0.01  # VGGT's initial LayerScale value
        elif name.endswith("query_and_gate.kernel"):
            _align_queries(weight, weights[name.replace("query_and_gate", "key")], config)
    weights["vision.positions"] *= 0.5 / weights["vision.positions"].std()

    # With RoPE, a component common to all tokens biases attention toward nearby tokens.
    width = config.decoder.width
    common_component = np.random.default_rng(seed).normal(0, _EMBEDDING_STD, width)
    weights["embedding"] *= _EMBEDDING_STD / weights["embedding"].std()
    weights["embedding"] += common_component
    weights["vision.merger.down.bias"] += common_component
    weights["decoder.final_norm.scale"] += min(1, 1 / (_EMBEDDING_STD * math.sqrt(width))) - 1
    return weights


def _align_queries(query_and_gate: np.ndarray, keys: np.ndarray, config: NavigatorConfig) -> None:
    """Correlates the queries with the keys in place, so that a token attends to similar ones."""
    attention = config.decoder.attention
    queries = query_and_gate.reshape(len(keys), attention.heads, 2, -1)[:, :, 0]
    keys_by_head = keys.reshape(len(keys), attention.key_heads, -1)
    queries *= math.sqrt(1 - _CORRELATION**2)
    queries += _CORRELATION * keys_by_head.repeat(attention.heads // attention.key_heads, axis=1)
