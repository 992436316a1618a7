"""The demo's model, trained for longer on more houses. See docs/demo.md.

adageo demo --config small --out runs/small

Different from `paper`: the same differences as `demo`.
"""

from ml_collections import ConfigDict

from adageo_jax.configs import demo


def get_config() -> ConfigDict:
    config = demo.get_config()
    config.train.update(steps=13_000, batch_size=64)
    return config
