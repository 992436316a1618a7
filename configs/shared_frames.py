"""The paper's recipe at a third of the cost: three instructions of a route share each window.

adageo train --config shared_frames --init QWEN_WITH_VGGT --data R2R RXR_ENGLISH --out RUN

Different from `paper`: a batch is 72 samples from 24 windows, instead of 64 from 64. Each sample
has the same loss and gradient, but a batch is less varied. The effect on SR is not measured.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.train.instructions = 3
    config.train.batch_size = 24
    config.train.micro_batch = 3
    return config
