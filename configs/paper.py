"""The paper's settings and training recipe, and the base of the other configs.

adageo train --config paper --init QWEN_WITH_VGGT --data R2R RXR_ENGLISH --out RUN
adageo eval --checkpoint CHECKPOINT --config paper --data R2R_VLNCE_v1-3 --split val_unseen ...

The paper reports SR 55.7 on R2R-CE val_unseen. This package has not been run on it.

Assumed: the recipe of the authors' earlier code, since theirs for the paper is not public.
Different: training uses evaluation's prompt and resizing, where their loader has another system
message and crops a larger image; the last batch is completed from the next epoch.
"""

from ml_collections import ConfigDict

from adageo_jax.core.default_config import create_default_config
from adageo_jax.train.config import Experiment

# `--config paper` resets these keys to the paper's values. Derived configs do not reset them.
RESET_KEYS = ("dtype", "quantization", "max_steps", "memory", "train")


def get_config() -> ConfigDict:
    return create_default_config(Experiment().model_dump())
