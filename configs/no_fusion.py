"""Table III: no geometry, so VGGT does not run.

adageo train --config no_fusion --init QWEN_WITH_VGGT --data R2R RXR_ENGLISH --out RUN

Assumed: that the authors trained it as they did the full model. See `paper`.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.train.fusion = ()
    return config
