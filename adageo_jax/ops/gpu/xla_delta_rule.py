"""The forward gated delta rule in plain XLA with few kernel launches, for GPUs other than Hopper.

A chunk changes the state by an affine map. All maps and all outputs are computed in parallel, so
that only one matmul for each chunk is sequential.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from adageo_jax.ops.chunks import CHUNK_SIZE, ChunkLayout
from adageo_jax.ops.reference.delta_rule import OutputsAndStates, normalize_heads


def compute_xla_delta_rule(
    queries: Float[Array, "tokens key_heads key_width"],
    keys: Float[Array, "tokens key_heads key_width"],
    values: Float[Array, "tokens heads value_width"],
    log_decay: Float[Array, "tokens heads"],
    strength: Float[Array, "tokens heads"],
    state: Float[Array, "heads value_width key_width"],
    spans: tuple[int, ...],
) -> OutputsAndStates:
    layout, group_size = ChunkLayout(spans), len(state) // keys.shape[1]
    queries, keys = normalize_heads(queries, keys)
    queries, keys, values, log_decay, strength = (
        layout.split_chunks(x).swapaxes(1, 2)
        for x in (queries, keys, values, log_decay[..., None], strength[..., None])
    )
    decay_sum = jnp.cumsum(log_decay, axis=2)
    total = decay_sum[:, :, -1:]
    causal_mask = np.tri(CHUNK_SIZE, dtype=bool)
    decay = jnp.exp(jnp.where(causal_mask, decay_sum - decay_sum.mT, -jnp.inf))
    scores = _multiply(queries, keys.mT).repeat(group_size, axis=1) * decay
    overlap = _multiply(keys, keys.mT).repeat(group_size, axis=1) * decay * strength
    solution = jax.lax.linalg.triangular_solve(
        overlap, strength * jnp.eye(CHUNK_SIZE), left_side=True, lower=True, unit_diagonal=True
    )

    queries, keys = queries.repeat(group_size, axis=1), keys.repeat(group_size, axis=1)
    writes = _multiply(solution, values)
    erasures = _multiply(solution * jnp.exp(decay_sum).mT, keys)
    decayed_keys = keys * jnp.exp(total - decay_sum)
    increments, transitions = (
        _multiply(writes.mT, decayed_keys),
        _multiply(erasures.mT, decayed_keys),
    )
    states = [state]
    for chunk_decay, increment, transition in zip(
        jnp.exp(total), increments, transitions, strict=True
    ):
        states.append(states[-1] * chunk_decay + increment - _multiply(states[-1], transition))

    initial_states = jnp.stack(states[:-1]).mT
    corrections = writes - _multiply(erasures, initial_states)
    outputs = jnp.exp(decay_sum) * _multiply(queries, initial_states) + _multiply(
        scores, corrections
    )
    outputs = layout.join_chunks(outputs.astype(values.dtype).swapaxes(1, 2))
    return outputs, jnp.stack([states[end] for end in layout.span_ends])


def _multiply(left: Array, right: Array) -> Array:
    operands = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.matmul(*operands, preferred_element_type=jnp.float32)
