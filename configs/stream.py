"""The stream layout at the paper's size, on 8 H100s. See docs/streaming.md.

adageo train --config stream --init QWEN_WITH_VGGT --data R2R RXR_ENGLISH --out RUN

Different from `paper`: each frame is prefilled once, after the instruction. A batch is 16 episodes
of up to 500 frames, with KV cache eviction as in evaluation. These values were not tuned, and no
score is known.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.max_steps = 500
    config.train.update(layout="stream", batch_size=16, micro_batch=1, save_every=200)
    return config
