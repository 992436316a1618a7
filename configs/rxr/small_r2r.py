"""A small language-only agent for R2R, which needs no features. See docs/rxr.md."""

from ml_collections import ConfigDict

from adageo_jax.configs.rxr import small


def get_config() -> ConfigDict:
    config = small.get_config()
    config.agent.update(vision=False, max_tokens=64, max_steps=8)
    config.train.update(steps=3000, dropout=0.3)
    return config
