import functools

import jax.numpy as jnp
from jaxtyping import Array, Float


def merge_attention_splits(
    outputs: Float[Array, "splits tokens heads width"],
    logsumexp: Float[Array, "splits tokens heads"],
) -> Float[Array, "tokens heads width"]:
    """The splits are unrolled, so that XLA emits one elementwise kernel and no reduction."""
    if len(outputs) == 1:
        return outputs[0]
    parts = [part[..., None] for part in logsumexp]
    max_logsumexp = functools.reduce(jnp.maximum, parts)
    weights = [jnp.exp(part - max_logsumexp) for part in parts]
    total = sum(weight * output for weight, output in zip(weights, outputs, strict=True))
    return jnp.asarray(total / sum(weights), outputs[0].dtype)
