"""One agent for three languages, on guides' and followers' paths: Table 5, row 4.

adageo rxr train --config paper --graphs connectivity --annotations rxr_train_guide.jsonl.gz \\
    --followers rxr_train_follower.jsonl.gz --text-features text_features \\
    --view-features ResNet-152-imagenet.tsv --out RUN

The paper reports SR 22.2, 23.0 and 23.1 in English, Hindi and Telugu on val_unseen. This package
has not been run on RxR. For row 5, add the translations' files to --annotations.

Assumed: every width and coefficient, and the cosine learning rate schedule.
"""

from ml_collections import ConfigDict

from adageo_jax.core.default_config import create_default_config
from adageo_jax.rxr.agent.config import Experiment


def get_config() -> ConfigDict:
    return create_default_config(Experiment().model_dump())
