"""A small agent for `adageo rxr houses`, which trains in minutes on a CPU. See docs/rxr.md.

Different from `paper`: its sizes, its optimiser, learned embeddings, and only guide paths.
"""

from ml_collections import ConfigDict

from adageo_jax.configs.rxr import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.agent.update(text="words", width=48, convolutions=2, max_steps=16)
    config.train.update(paths="guide", steps=6000, dropout=0.0, view_dropout=0.3)
    config.train.optimizer.update(learning_rate=3e-3, muon_learning_rate=0.01, warm_up=0.03)
    return config
