"""Low-rank training on one 24 GB GPU.

adageo train --config lora --init CHECKPOINT --data RECORDINGS --out RUN

Different from `paper`: the decoder and its embeddings are frozen, and its linear layers get updates
of rank 32, at ten times the learning rate. The vision merger and the checkpoint's fusion branches
are fully trained. The authors did not use LoRA, and these values were not tuned.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.train.lora.rank = 32
    config.train.fusion = None
    config.train.optimizer.learning_rate = 2e-4
    config.train.batch_size = 16
    config.train.micro_batch = 1
    config.train.remat = "layers"
    config.train.save_every = 200
    return config
