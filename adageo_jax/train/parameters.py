"""The partition of a model's weights into trained and frozen ones.

The decoder repeats a short pattern of layers. Training stores one copy of the pattern, with the
repeats stacked along a first axis, so that a scan compiles it once.
"""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from adageo_jax.models import navigator
from adageo_jax.models.config import NavigatorConfig
from adageo_jax.policy.parameters import get_parameter_dtype
from adageo_jax.train import lora
from adageo_jax.train.config import Experiment

Weights = dict[str, Any]

_LAYER_NAME = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_MIN_PATTERN_LENGTH = 4  # layers; a scan over fewer saves little compilation time


class ParameterPartition:
    """Splits the parameter shapes into `trained` (float32) and `frozen`, keyed by name."""

    def __init__(self, config: NavigatorConfig, experiment: Experiment) -> None:
        self.config, self.training, self.settings = config, experiment.train, experiment.settings
        self.dtype = jnp.dtype(experiment.dtype)
        kinds = config.decoder.layers
        self.pattern_length = next(
            length
            for length in range(min(_MIN_PATTERN_LENGTH, len(kinds)), len(kinds) + 1)
            if kinds[:length] * (len(kinds) // length) == kinds
        )
        self.repeat_count = len(kinds) // self.pattern_length
        pattern = config.decoder.model_copy(update={"layers": kinds[: self.pattern_length]})
        template_config = config.model_copy(update={"decoder": pattern})
        self._template = navigator.create_abstract_navigator(template_config)
        if self.training.lora.rank:
            lora.add_adapters(self._template.decoder, self.training.lora)

        self.trained: Weights = {}
        self.frozen: Weights = {}
        for name, weight in navigator.get_parameters(self._template).items():
            shape = (self.repeat_count, *weight.shape) if _LAYER_NAME.match(name) else weight.shape
            if self._is_trained(name):
                self.trained[name] = jax.ShapeDtypeStruct(shape, np.float32)
            else:
                dtype = get_parameter_dtype(weight, self.dtype)
                self.frozen[name] = jax.ShapeDtypeStruct(shape, dtype)

    def create_model(self, weights: Weights) -> navigator.Navigator:
        """Returns a model with `weights`. Parameters missing from `weights` stay abstract."""
        model = nnx.clone(self._template)
        navigator.set_parameters(model, weights)
        return model

    def cast_parameters(self, weights: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(get_parameter_dtype(x, self.dtype)), weights)

    def get_initial_weight(self, name: str, stored: Mapping[str, np.ndarray]) -> np.ndarray:
        """Stacks or initializes the weight `name` from a checkpoint's `stored` weights."""
        if lora.is_adapter(name):
            return lora.initialize_adapter(name, self.trained[name].shape, self.training.seed)
        if not _LAYER_NAME.match(name):
            return stored[name]
        return np.stack([stored[layer] for layer in self._list_layer_names(name)])

    def unstack_parameters(self, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        layer_weights: dict[str, np.ndarray] = {}
        for name, weight in weights.items():
            if _LAYER_NAME.match(name):
                layer_weights.update(zip(self._list_layer_names(name), weight, strict=True))
            else:
                layer_weights[name] = weight
        return layer_weights

    def get_checkpoint_weights(
        self, trained: Mapping[str, np.ndarray], stored: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Merges `trained` into `stored`. Changed weights are cast to their inference dtype."""
        weights = {**stored, **self.unstack_parameters(trained)}
        for name in [name for name in weights if not lora.is_adapter(name)]:
            weight = lora.merge_adapter(name, weights, self.training.lora)
            if weight is not stored.get(name):
                weights[name] = weight.astype(get_parameter_dtype(weight, self.dtype))
        return {name: weight for name, weight in weights.items() if not lora.is_adapter(name)}

    def _list_layer_names(self, name: str) -> list[str]:
        match = _LAYER_NAME.match(name)
        assert match
        layers = range(int(match[1]), len(self.config.decoder.layers), self.pattern_length)
        return [f"decoder.layers.{layer}.{match[2]}" for layer in layers]

    def _is_trained(self, name: str) -> bool:
        if name.startswith("geometry."):
            return name.startswith("geometry.fusion.")
        if name.startswith("vision."):
            return name.startswith("vision.merger") or self.training.vision_blocks
        return lora.is_adapter(name) or not self.training.lora.rank
