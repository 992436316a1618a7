"""Qwen3.5's hybrid decoder, whose forward pass appends tokens to a cached state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from adageo_jax.models.array_types import HiddenStates
from adageo_jax.models.layers import Linear, RMSNorm
from adageo_jax.models.projections import apply_projections
from adageo_jax.models.qwen.config import DecoderConfig
from adageo_jax.models.qwen.delta_net import DeltaNet, DeltaNetState
from adageo_jax.models.qwen.gated_attention import AttentionState, GatedAttention
from adageo_jax.models.qwen.prefill import PrefillMetadata
from adageo_jax.ops.compilation import compile_function

LayerState = DeltaNetState | AttentionState


class DecoderLayer(nnx.Module):
    INPUT_PROJECTIONS = ("gate", "up")

    def __init__(self, config: DecoderConfig, kind: str, rngs: nnx.Rngs) -> None:
        self.kind = kind
        self.mixer_norm = RMSNorm(config.width, config.epsilon)
        self.mixer = (GatedAttention if kind == "full_attention" else DeltaNet)(config, rngs)
        self.mlp_norm = RMSNorm(config.width, config.epsilon)
        self.gate = Linear(config.width, config.mlp_width, rngs, bias=False)
        self.up = Linear(config.width, config.mlp_width, rngs, bias=False)
        self.down = Linear(config.mlp_width, config.width, rngs, bias=False)

    def __call__(
        self, x: HiddenStates, state: Any, metadata: PrefillMetadata
    ) -> tuple[HiddenStates, Any]:
        mixer_output, state = self.mixer(self.mixer_norm(x), state, metadata)
        x += mixer_output
        gate, up = apply_projections(self, self.mlp_norm(x))
        activations = jax.nn.silu(gate.astype(jnp.float32)) * up
        return x + self.down(activations.astype(x.dtype)), state


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(DecoderLayer(config, kind, rngs) for kind in config.layers)
        self.final_norm = RMSNorm(config.width, config.epsilon)


def initialize_layer_state(
    config: DecoderConfig, kind: str, token_capacity: int, snapshot_count: int, dtype: DTypeLike
) -> LayerState:
    if kind == "full_attention":
        shape = token_capacity, config.attention.key_heads * config.attention.head_width
        return AttentionState(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
    sizes = config.delta_net
    matrices = jnp.zeros((snapshot_count, sizes.value_heads, sizes.value_width, sizes.key_width))
    conv_tails = jnp.zeros((snapshot_count, sizes.conv_taps - 1, sizes.channels), dtype)
    return DeltaNetState(matrices, conv_tails)


def run_decoder(
    run_layer: Callable[[Any, Any, Any], tuple[Any, Any]],
    layers: Sequence[Any],
    hidden: Any,
    states: Sequence[Any],
    residuals: Mapping[int, Any],
    repeat_count: int | None = None,
) -> tuple[Any, list[Any]]:
    """Applies `run_layer(layer, hidden, state)` to each layer. Stops before the final norm.

    `residuals[i]` is added after layer i. It has the structure of `hidden`, with None for parts
    without a residual. With `repeat_count`, `layers` and `states` are one decoder period with
    the repeats stacked along a first axis, and a scan runs them.
    """
    period = len(layers)

    def run_period(hidden: Any, repeat: tuple[Any, Any, Any]) -> tuple[Any, list[Any]]:
        period_layers, period_states, repeat_index = repeat
        new_states = []
        for index, (layer, state) in enumerate(zip(period_layers, period_states, strict=True)):
            hidden, state = run_layer(layer, hidden, state)
            new_states.append(state)
            for layer_index in (key for key in residuals if key % period == index):
                enabled = None if repeat_index is None else repeat_index == layer_index // period
                hidden = _add_residual(hidden, residuals[layer_index], enabled)
        return hidden, new_states

    if repeat_count is None:
        return run_period(hidden, (layers, states, None))
    if repeat_count == 1:  # outside a scan, XLA drops the last layer's unused outputs
        only_layers, only_states = jax.tree.map(lambda x: x[0], (layers, states))
        hidden, new_states = run_period(hidden, (only_layers, only_states, None))
        return hidden, jax.tree.map(lambda x: x[None], new_states)
    return jax.lax.scan(run_period, hidden, (layers, states, jnp.arange(repeat_count)))


@compile_function()
def _add_residual(hidden: Any, residual: Any, enabled: Array | None) -> Any:
    def add_part(x: Array, update: Array | None) -> Array:
        if update is None:
            return x
        return x + (update if enabled is None else jnp.where(enabled, update, 0))

    return jax.tree.map(add_part, hidden, residual)
