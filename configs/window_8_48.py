"""Table IV's Hybrid Inc. (8+48): the first 8 frames and the last 48.

Different: the authors' released code counts these in tokens. The table's sizes fit whole frames.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.memory.update(kind="window", start_frames=8, recent_frames=48)
    return config
