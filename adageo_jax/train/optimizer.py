"""AdamW with a cosine schedule, and a separate learning rate for the vision merger.

Small models that train from scratch learn faster with Muon for their linear layers.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax

from adageo_jax.train.config import OptimizerConfig
from adageo_jax.train.parameters import Weights

_NORM_OR_BIAS = re.compile(r"norm\.|bias$|output_scale$")
_MIN_MUON_WIDTH = 8  # a narrower layer, such as a gate, does not benefit from Muon


def create_relative_schedule(config: OptimizerConfig, step_count: int) -> optax.Schedule:
    """The learning rate as a fraction of its peak."""
    warmup_steps = min(math.ceil(config.warm_up * step_count), step_count - 1)
    return optax.warmup_cosine_decay_schedule(0, 1, warmup_steps, step_count)


def make_optimizer(config: OptimizerConfig, step_count: int) -> optax.GradientTransformation:
    schedule = create_relative_schedule(config, step_count)

    def create_adamw(peak_rate: float) -> optax.GradientTransformation:
        return optax.adamw(
            lambda step: peak_rate * schedule(step),
            weight_decay=config.weight_decay,
            mask=lambda weights: {name: not _NORM_OR_BIAS.search(name) for name in weights},
        )

    def get_transform_label(name: str, weight: jax.Array) -> str:
        is_matrix = name.endswith("kernel") and weight.shape[-1] >= _MIN_MUON_WIDTH
        if config.muon_learning_rate and is_matrix:
            return "muon"
        return "merger" if name.startswith("vision.merger") else "rest"

    transforms = {
        "merger": create_adamw(config.merger_learning_rate),
        "rest": create_adamw(config.learning_rate),
    }
    if peak_rate := config.muon_learning_rate:
        transforms["muon"] = optax.contrib.muon(
            lambda step: peak_rate * schedule(step),
            weight_decay=config.weight_decay,
            muon_weight_dimension_numbers=partial(_map_with_names, _get_matrix_axes),
        )
    group_transform = optax.partition(transforms, partial(_map_with_names, get_transform_label))
    return optax.chain(optax.clip_by_global_norm(config.clip), group_transform)


def _map_with_names(function: Callable[[str, Any], Any], weights: Weights) -> Weights:
    return jax.tree.map_with_path(lambda path, weight: function(path[0].key, weight), weights)


def _get_matrix_axes(name: str, kernel: jax.Array) -> optax.contrib.MuonDimensionNumbers:
    first_input_axis = 1 if name.startswith("decoder.") else 0  # after the axis of stacked layers
    *input_axes, output_axis = range(first_input_axis, kernel.ndim)
    return optax.contrib.MuonDimensionNumbers(tuple(input_axes), output_axis)
