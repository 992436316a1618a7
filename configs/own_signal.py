"""An example of a signal of one's own: the memory also prefers what is near. See docs/memory.md.

adageo replay --checkpoint CHECKPOINT --config own_signal --signals signals.npz ...

Not from the paper, and not known to help.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from adageo_jax.memory.frame import Frame


def nearness(frame: Frame) -> Float[Array, "token_rows token_columns"]:
    return -frame.pooled(jnp.log(frame.depth))


def get_config() -> ConfigDict:
    return ConfigDict({"memory": {"signals": {"nearness": nearness}, "weights": {"nearness": 0.5}}})
