"""Table 5, row 6: attention is supervised with the annotator's views. Needs --pose-traces.

Assumed: the weight of the attention loss.
"""

from ml_collections import ConfigDict

from adageo_jax.configs.rxr import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.train.view_attention = 1.0
    return config
