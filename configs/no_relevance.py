"""Table V: without the instruction signal."""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.memory.weights.relevance = 0.0
    return config
