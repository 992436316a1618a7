"""A softmax-weighted sum of values, accumulated one block of keys at a time."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from adageo_jax.ops.linear_algebra import compute_einsum

_MASKED_SCORE = -1e30  # finite, so that the difference of two masked scores is not NaN


class RunningSoftmax(NamedTuple):
    row_max: Float[Array, "*heads queries 1"]
    row_sum: Float[Array, "*heads queries 1"]
    weighted: Float[Array, "*heads queries width"]

    @classmethod
    def initialize(cls, shape: tuple[int, ...]) -> "RunningSoftmax":
        column = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(column + _MASKED_SCORE, column, jnp.zeros(shape, jnp.float32))

    def add_block(
        self,
        queries: Float[Array, "*heads queries width"],
        keys: Float[Array, "*heads block width"],
        values: Float[Array, "*heads block width"],
        visible: Bool[Array, "#queries block"],
    ) -> "RunningSoftmax":
        """Accumulates one block. In the first block, every query needs at least one visible key."""
        scores = compute_einsum("...qd,...kd->...qk", queries, keys, jnp.float32)
        scores = jnp.where(visible, scores * queries.shape[-1] ** -0.5, _MASKED_SCORE)
        row_max = jnp.maximum(self.row_max, scores.max(-1, keepdims=True))
        return self._accumulate(row_max, jnp.exp(scores - row_max), values)

    def add_block_fast(
        self,
        queries: Float[Array, "*heads queries width"],
        keys: Float[Array, "*heads block width"],
        values: Float[Array, "*heads block width"],
        visible: Bool[Array, " block"],
        visible_key: Float[Array, "*heads 1 width"],
    ) -> "RunningSoftmax":
        """A bfloat16 CPU variant of `add_block` that makes only two passes over the scores."""
        # Replacing masked keys by a visible key preserves the maximum and saves a masking pass.
        keys = jnp.where(visible[:, None], keys, visible_key)
        products = compute_einsum("...qd,...kd->...qk", queries, keys, jnp.float32)
        scale = queries.shape[-1] ** -0.5
        row_max = jnp.maximum(self.row_max, products.max(-1, keepdims=True) * scale)
        bias = jnp.where(visible, 0, _MASKED_SCORE)
        weights = compute_bfloat16_exp(products * scale - row_max + bias)
        # Without the barrier, XLA computes the weights once for each of their two uses.
        return self._accumulate(row_max, jax.lax.optimization_barrier(weights), values)

    def compute_output(self) -> Float[Array, "*heads queries width"]:
        return self.weighted / self.row_sum

    def _accumulate(self, row_max: Array, weights: Array, values: Array) -> "RunningSoftmax":
        correction = jnp.exp(self.row_max - row_max)
        cast_weights = weights.astype(values.dtype)
        block_sum = compute_einsum("...qk,...kd->...qd", cast_weights, values, jnp.float32)
        row_sum = self.row_sum * correction + weights.sum(-1, keepdims=True, dtype=jnp.float32)
        return RunningSoftmax(row_max, row_sum, self.weighted * correction + block_sum)


def compute_bfloat16_exp(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A fast approximation of exp(x) for CPUs, where the exact exponential is slow.

    Requires float32 `x <= 0`. The relative error is below 0.4%, and `x < -88` gives 0.
    The exponent bits of 2^y are floor(y) plus the bias; a cubic approximates the mantissa.
    """
    y = jnp.maximum(x * math.log2(math.e), -127)
    fraction = y - jnp.floor(y)
    correction = fraction * (fraction - 1) * (0.305 + 0.0774 * fraction)
    bits = (y + correction) * 128 + (127 * 128 + 0.5)
    return jax.lax.bitcast_convert_type(bits.astype(jnp.int32).astype(jnp.int16), jnp.bfloat16)
