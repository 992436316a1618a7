"""Causal attention with an output gate: the token mixer in every fourth decoder layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from adageo_jax.models.layers import Linear, RMSNorm
from adageo_jax.models.projections import apply_projections
from adageo_jax.models.qwen.config import DecoderConfig
from adageo_jax.models.qwen.prefill import PrefillMetadata
from adageo_jax.ops.buffers import write_rows
from adageo_jax.ops.rotary import Rotation, apply_rotation, compute_interleaved_angles


class AttentionState(NamedTuple):
    keys: Float[Array, "capacity key_heads*head_width"]
    values: Float[Array, "capacity key_heads*head_width"]

    def write_entries(self, rows: "AttentionState", start: Int[ArrayLike, ""]) -> "AttentionState":
        return jax.tree.map(lambda old, new: write_rows(old, new, start), self, rows)


class GatedAttention(nnx.Module):
    INPUT_PROJECTIONS = ("query_and_gate", "key", "value")

    def __init__(self, decoder: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.config = config = decoder.attention
        query_channels = config.heads * config.head_width
        key_channels = config.key_heads * config.head_width
        self.query_and_gate = Linear(decoder.width, 2 * query_channels, rngs, bias=False)
        self.key = Linear(decoder.width, key_channels, rngs, bias=False)
        self.value = Linear(decoder.width, key_channels, rngs, bias=False)
        self.query_norm = RMSNorm(config.head_width, decoder.epsilon)
        self.key_norm = RMSNorm(config.head_width, decoder.epsilon)
        self.output = Linear(query_channels, decoder.width, rngs, bias=False)

    def __call__(
        self, x: Float[Array, "tokens width"], state: AttentionState, metadata: PrefillMetadata
    ) -> tuple[Float[Array, "tokens width"], AttentionState]:
        config, token_count = self.config, len(x)
        queries_and_gate, keys, values = apply_projections(self, x)
        queries, gate = rearrange(queries_and_gate, "t (h n d) -> n t h d", n=2, h=config.heads)
        keys = keys.reshape(token_count, config.key_heads, -1)

        pair_count = int(config.head_width * config.rotary_share) // 2
        angles = compute_interleaved_angles(
            jnp.asarray(metadata.positions), pair_count, config.rotary_base, config.rotary_sections
        )
        rotation = Rotation.from_angles(angles[:, None])
        queries = apply_rotation(self.query_norm(queries), rotation)
        keys = apply_rotation(self.key_norm(keys), rotation)

        # Trailing padding is cached too, but the causal mask hides it from valid tokens.
        new_entries = AttentionState(keys.reshape(token_count, -1), values)
        state = state.write_entries(new_entries, metadata.start)
        outputs = metadata.attend(queries, *state, metadata.start + token_count, causal=True)
        if metadata.ring_offset is not None:
            state = state.write_entries(new_entries, metadata.ring_offset)
        gated_output = outputs * jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.output(gated_output.astype(x.dtype).reshape(token_count, -1)), state
