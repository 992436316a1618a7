"""Table IV: GHOST's rule.

Assumed: 1,200,000 slots. The paper gives none; its cache size fits these with float32 keys.
Different: keys are bfloat16 here, so the same slots take two thirds of that size.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.memory.update(kind="ghost", budget=1_200_000)
    return config
