"""Table 7, row 10: no instruction. The paper reports SR 7.8 in English."""

from ml_collections import ConfigDict

from adageo_jax.configs.rxr import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.agent.text = "none"
    return config
