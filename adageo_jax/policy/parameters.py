"""Converts a checkpoint's weights to the parameters of the step."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from adageo_jax.core.errors import InputError
from adageo_jax.memory.geometry_encoder import create_geometry_params
from adageo_jax.memory.rule import VGGT_HEADS, wrap_plugin_errors
from adageo_jax.memory.rules import get_rule_class
from adageo_jax.models.navigator import Navigator, get_parameters, set_parameters
from adageo_jax.models.projections import merge_projections
from adageo_jax.ops.compilation import flatten_module
from adageo_jax.ops.quantization import quantize_fp8, quantize_int8
from adageo_jax.policy.state import StepParams
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.settings import Settings

HOST_PARAMETERS = ("embedding", "head")  # a step needs only a few of their rows

# Quantization skips the delta net's rates and the signal modules, which need full precision.
_DECODER_MATRICES = r"decoder\.layers\.(?!.*(strength|interval)).*\.kernel"
# These biases are only added in the run's dtype. Casting at load time saves a kernel for each.
_CAST_BIASES = re.compile(r"(?!.*(camera_head|norm\.)).*(blocks|stages)\..*\.bias")
_QUANTIZERS = {
    "int8": (re.compile(rf"{_DECODER_MATRICES}|.*blocks\..*\.kernel"), quantize_int8),
    "fp8": (re.compile(_DECODER_MATRICES), quantize_fp8),
}


def get_required_parameters(
    model: Navigator, settings: Settings
) -> dict[str, jax.ShapeDtypeStruct]:
    """The parameters that a run uses, with their types before quantization."""
    unused_prefixes = tuple(f"geometry.{head}." for head in VGGT_HEADS - _get_head_names(settings))
    return {
        name: jax.ShapeDtypeStruct(parameter.shape, get_parameter_dtype(parameter, settings.dtype))
        for name, parameter in get_parameters(model).items()
        if not name.startswith(unused_prefixes)
    }


def copy_weights(
    weights: Mapping[str, Any], required: Mapping[str, jax.ShapeDtypeStruct]
) -> Iterator[tuple[str, np.ndarray]]:
    """The `required` weights, in host buffers that the caller cannot overwrite or donate.

    A copy between devices would be committed, unlike a loaded parameter, and jit would recompile.
    """
    for name, expected in required.items():
        if name not in weights:
            raise InputError(f"weights has no {name!r}")
        weight = weights[name]
        if weight.shape != expected.shape:
            raise InputError(f"weights[{name!r}] has shape {weight.shape}, not {expected.shape}")
        yield name, np.array(weight, expected.dtype)


def get_parameter_dtype(parameter: Any, dtype: DTypeLike) -> np.dtype:
    """Vectors stay float32: they are small, and some, such as decay rates, need the precision."""
    return jnp.dtype(dtype if parameter.ndim > 1 else np.float32)


def create_step_params(
    model: Navigator,
    weights: Iterable[tuple[str, Any]],
    prompt: PromptTokenizer,
    settings: Settings,
) -> StepParams:
    """Loads `weights` into the abstract `model`. Only `HOST_PARAMETERS` stay on the host."""

    def load_parameter(name: str, weight: Any) -> Any:
        if name in HOST_PARAMETERS:
            return weight
        dtype = get_parameter_dtype(weight, settings.dtype)
        if _CAST_BIASES.fullmatch(name):
            dtype = jnp.dtype(settings.dtype)
        return quantize_parameter(name, jax.device_put(weight.astype(dtype, copy=False)), settings)

    set_parameters(model, {name: load_parameter(name, weight) for name, weight in weights})
    for layer in model.decoder.layers:
        merge_projections(layer)
        merge_projections(layer.mixer)
        jax.block_until_ready(layer)  # frees the separate matrices before the next are merged

    embedding, head = get_vocabulary_tables(model)
    markers = embedding[np.array(prompt.frame_marker_ids)].astype(jnp.dtype(settings.dtype))
    geometry = None
    if model.geometry is not None:
        geometry = create_geometry_params(model.geometry, _get_head_names(settings))
    return StepParams(
        vision=flatten_module(model.vision),
        geometry=geometry,
        decoder_layers=tuple(map(flatten_module, model.decoder.layers)),
        final_norm=flatten_module(model.decoder.final_norm),
        frame_markers=jax.device_put(markers),
        action_rows=jax.device_put(head[prompt.codec.get_logit_indices()[1]]),
    )


def get_vocabulary_tables(model: Navigator) -> tuple[Any, Any]:
    """The embedding and the output head, which may be the same array."""
    embedding = model.embedding.get_value()
    return embedding, embedding if model.head is None else model.head.get_value()


def quantize_parameter(name: str, parameter: jax.Array, settings: Settings) -> Any:
    if settings.quantization == "none":
        return parameter
    pattern, quantize = _QUANTIZERS[settings.quantization]
    # Blocking on each matrix limits the unquantized matrices in device memory.
    return jax.block_until_ready(quantize(parameter)) if pattern.fullmatch(name) else parameter


def _get_head_names(settings: Settings) -> frozenset[str]:
    with wrap_plugin_errors(settings.memory):
        names = frozenset(get_rule_class(settings.memory).vggt_heads(settings.memory))
        if not names <= VGGT_HEADS:
            raise ValueError(f"`vggt_heads` may name only {', '.join(sorted(VGGT_HEADS))}")
    return names
