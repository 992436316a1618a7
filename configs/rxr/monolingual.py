"""Table 5, row 3: an agent for one language. The paper reports SR 26.1 in English.

For the others, add --config.train.languages=hi or te. For rows 1 and 2, add
--config.train.paths=guide or follower.
"""

from ml_collections import ConfigDict

from adageo_jax.configs.rxr import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.train.languages = "en"
    return config
