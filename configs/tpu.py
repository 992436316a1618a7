"""The paper's recipe on a TPU slice of 8 to 64 chips, such as a v5p-32 or a v6e-16.

adageo train --config tpu --distributed --init gs://... --data gs://... --out gs://...

Different from `paper`: nothing that changes the result. Layers are rematerialized to fit in 32 GB;
text is padded to multiples of 128; checkpoints are frequent, since a slice may be preempted.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.train.micro_batch = 1
    config.train.remat = "layers"
    config.train.buckets = (128, 256, 384, 640)
    config.train.loader_threads = 16
    config.train.save_every = 250
    return config
