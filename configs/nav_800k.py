"""Table IV: navigation-aware retention in 800,000 slots."""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.memory.update(kind="navigation", budget=800_000)
    return config
