"""Table III: VGGT's last level, added after decoder layers 0, 1 and 2.

adageo train --config repeated_deep --init QWEN_WITH_VGGT --data R2R RXR_ENGLISH --out RUN

Assumed: that the authors trained it as they did the full model. See `paper`.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.train.fusion = ((23, 0), (23, 1), (23, 2))
    return config
