"""Table IV: navigation-aware retention in 600,000 slots."""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.memory.update(kind="navigation", budget=600_000)
    return config
