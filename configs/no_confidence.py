"""Table V: without the confidence signal."""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.memory.weights.confidence = 0.0
    return config
