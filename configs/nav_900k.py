"""Table IV's and V's full model: navigation-aware retention in 900,000 slots.

adageo sweep --table 4 --checkpoint CHECKPOINT --data R2R_VLNCE_v1-3 --split val_unseen ...
"""

from ml_collections import ConfigDict

from adageo_jax.configs import paper

RESET_KEYS = ("memory.kind", "memory.budget")  # see `paper`


def get_config() -> ConfigDict:
    return paper.get_config()
