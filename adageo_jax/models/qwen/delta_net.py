"""The gated delta net: the token mixer in three of every four decoder layers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from adageo_jax.models import layers
from adageo_jax.models.layers import Linear, normalize_rms
from adageo_jax.models.projections import apply_projections
from adageo_jax.models.qwen.config import DecoderConfig
from adageo_jax.models.qwen.prefill import PrefillMetadata
from adageo_jax.ops.buffers import write_rows
from adageo_jax.ops.delta_rule import compute_gated_delta_rule


class DeltaNetState(NamedTuple):
    matrices: Float[Array, "snapshots heads value_width key_width"]
    conv_tails: Float[Array, "snapshots taps-1 channels"]


class DeltaNet(nnx.Module):
    INPUT_PROJECTIONS = ("qkv", "gate", "strength", "interval")

    def __init__(self, decoder: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.config = config = decoder.delta_net
        self.epsilon = decoder.epsilon
        value_channels = config.value_heads * config.value_width
        self.qkv = Linear(decoder.width, config.channels, rngs, bias=False)
        self.conv = layers.create_kernel_parameter(rngs, (config.conv_taps, config.channels))
        self.strength = Linear(decoder.width, config.value_heads, rngs, bias=False)
        self.interval = Linear(decoder.width, config.value_heads, rngs, bias=False)
        self.interval_bias = layers.create_constant_parameter(config.value_heads, 1)
        self.log_decay_rate = nnx.Param(jnp.log(jnp.geomspace(0.01, 16, config.value_heads)))
        self.gate = Linear(decoder.width, value_channels, rngs, bias=False)
        self.output_scale = layers.create_constant_parameter(config.value_width, 1)
        self.output = Linear(value_channels, decoder.width, rngs, bias=False)

    def __call__(
        self, x: Float[Array, "tokens width"], state: DeltaNetState, metadata: PrefillMetadata
    ) -> tuple[Float[Array, "tokens width"], DeltaNetState]:
        config, token_count = self.config, len(x)
        qkv, gate, strength, interval = apply_projections(self, x)
        qkv, tails = self._convolve(qkv, state.conv_tails[metadata.source_snapshot], metadata)
        key_channels = config.key_heads * config.key_width
        queries, keys, values = jnp.split(qkv, [key_channels, 2 * key_channels], axis=1)

        valid_mask = (jnp.arange(token_count) < metadata.length)[:, None]
        interval = jax.nn.softplus(interval.astype(jnp.float32) + self.interval_bias[...])
        decay_rate = jnp.exp(self.log_decay_rate[...].astype(jnp.float32))
        outputs, matrices = compute_gated_delta_rule(
            queries.reshape(token_count, config.key_heads, -1),
            keys.reshape(token_count, config.key_heads, -1),
            values.reshape(token_count, config.value_heads, -1),
            log_decay=jnp.where(valid_mask, -decay_rate * interval, 0),
            strength=jnp.where(valid_mask, jax.nn.sigmoid(strength.astype(jnp.float32)), 0),
            state=state.matrices[metadata.source_snapshot],
            spans=metadata.spans,
            differentiable=metadata.differentiable,
        )

        norm_output = normalize_rms(outputs, self.epsilon) * self.output_scale[...]
        gated_output = norm_output.reshape(token_count, -1) * jax.nn.silu(gate.astype(jnp.float32))
        return self.output(gated_output.astype(x.dtype)), DeltaNetState(
            write_rows(state.matrices, matrices, metadata.target_snapshot),
            write_rows(state.conv_tails, tails, metadata.target_snapshot),
        )

    def _convolve(
        self,
        x: Float[Array, "tokens channels"],
        tail: Float[Array, "taps-1 channels"],
        metadata: PrefillMetadata,
    ) -> tuple[Float[Array, "tokens channels"], Float[Array, "spans taps-1 channels"]]:
        """A depthwise causal convolution. Also returns the last inputs of each span."""
        history = jnp.concatenate([tail, x])
        taps = self.conv[...].astype(jnp.float32)
        outputs = sum(history[lag : lag + len(x)] * taps[lag] for lag in range(len(taps)))
        ends = jnp.minimum(np.cumsum(metadata.spans), metadata.length)
        return jax.nn.silu(outputs).astype(x.dtype), history[ends[:, None] + np.arange(len(tail))]
