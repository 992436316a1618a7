"""Table 7, row 9: no view features. The paper reports SR 16.0 in English."""

from ml_collections import ConfigDict

from adageo_jax.configs.rxr import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.agent.vision = False
    return config
