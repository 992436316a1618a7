"""Table 6, row 8: R2R and RxR together. Give both to --annotations.

Assumed: each dataset supplies half of a batch.
Different: the agent learns its own embeddings, since R2R has no released text features.
"""

from ml_collections import ConfigDict

from adageo_jax.configs.rxr import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.agent.text = "words"
    config.train.r2r_share = 0.5
    return config
