"""A user's config for release 0.5.0: LoRA fine-tuning in the stream layout, and one DAgger round.

The stored runs resume only under these values, so do not change them.
"""

import window_config


def get_config():
    config = window_config.get_config()
    config.train.update(layout="stream", vision_blocks=False)
    config.train.sizes.decoder.layers = ("linear_attention", "full_attention")
    config.train.stream.update(frames=4, chunk=8)
    config.train.lora.update(rank=2, alpha=4.0)
    config.train.dagger.update(rounds=1, episodes=2)
    return config
