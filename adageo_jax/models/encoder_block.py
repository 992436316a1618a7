"""The transformer block shared by Qwen's vision tower, DINOv2 and VGGT."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from adageo_jax.models.array_types import HiddenStates
from adageo_jax.models.encoder_size import EncoderSize
from adageo_jax.models.layers import LayerNorm, Linear, Mlp, create_constant_parameter
from adageo_jax.ops.attention import compute_attention

# Takes queries, keys and values, shaped as for `compute_attention`.
AttentionFunction = Callable[[Array, Array, Array], Array]


class EncoderBlock(nnx.Module):
    def __init__(
        self,
        size: EncoderSize,
        epsilon: float,
        rngs: nnx.Rngs,
        *,
        head_norms: bool = False,
        layer_scale: bool = False,
        tanh_gelu: bool = False,
    ) -> None:
        self.heads = size.heads
        self.attention_norm = LayerNorm(size.width, epsilon)
        self.qkv = Linear(size.width, 3 * size.width, rngs)
        self.query_norm = LayerNorm(size.head_width, epsilon) if head_norms else None
        self.key_norm = LayerNorm(size.head_width, epsilon) if head_norms else None
        self.output = Linear(size.width, size.width, rngs)
        self.attention_scale = create_constant_parameter(size.width, 1) if layer_scale else None
        self.mlp_norm = LayerNorm(size.width, epsilon)
        self.mlp = Mlp(size.width, size.mlp_width, size.width, rngs, tanh_gelu)
        self.mlp_scale = create_constant_parameter(size.width, 1) if layer_scale else None

    def __call__(
        self,
        x: HiddenStates,
        rotate_heads: Callable[[Array], Array] = lambda heads: heads,
        attend: AttentionFunction = compute_attention,
    ) -> HiddenStates:
        return self.apply_attended(x, attend(*self.project_qkv(x, rotate_heads)))

    def project_qkv(
        self, x: HiddenStates, rotate_heads: Callable[[Array], Array]
    ) -> tuple[Float[Array, "tokens heads _"], HiddenStates, HiddenStates]:
        """`rotate_heads` applies the rotary embedding to the queries and to the keys."""
        qkv = self.qkv(self.attention_norm(x))
        queries, keys, values = jnp.unstack(qkv.reshape(len(x), 3, self.heads, -1), axis=1)
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        return rotate_heads(queries), rotate_heads(keys).reshape(x.shape), values.reshape(x.shape)

    def apply_attended(
        self, x: HiddenStates, attended: Float[Array, "tokens heads _"]
    ) -> HiddenStates:
        """Applies the output projection and the MLP, each with its residual connection."""
        x = _add_residual(x, self.output(attended.reshape(x.shape)), self.attention_scale)
        return _add_residual(x, self.mlp(self.mlp_norm(x)), self.mlp_scale)


def _add_residual(x: Array, update: Array, scale: nnx.Param | None) -> Array:
    return x + update if scale is None else (x + update * scale[...]).astype(x.dtype)
