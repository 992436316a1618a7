"""The gated delta rule in chunks, in float32. Training differentiates this implementation.

Within a chunk the corrections depend on each other through a triangular system, which is solved
for all chunks at once. Only the state is then carried from chunk to chunk.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from adageo_jax.ops.chunks import CHUNK_SIZE, ChunkLayout
from adageo_jax.ops.target import get_compilation_target

NORM_EPSILON = 1e-6
OutputsAndStates = tuple[
    Float[Array, "tokens heads value_width"], Float[Array, "spans heads value_width key_width"]
]


def normalize_heads(
    queries: Float[Array, "*lead key_width"], keys: Float[Array, "*lead key_width"]
) -> tuple[Float[Array, "*lead key_width"], Float[Array, "*lead key_width"]]:
    def normalize_l2(x: Array) -> Array:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + NORM_EPSILON)

    return normalize_l2(queries) * queries.shape[-1] ** -0.5, normalize_l2(keys)


def compute_reference_delta_rule(
    queries: Float[Array, "tokens key_heads key_width"],
    keys: Float[Array, "tokens key_heads key_width"],
    values: Float[Array, "tokens heads value_width"],
    log_decay: Float[Array, "tokens heads"],
    strength: Float[Array, "tokens heads"],
    state: Float[Array, "heads value_width key_width"],
    spans: tuple[int, ...],
) -> OutputsAndStates:
    """The matmuls use the highest precision if `values` is float32."""
    # Default TPU precision rounds the state to bfloat16: a 4% error with nearly equal keys.
    precision = "highest" if values.dtype == jnp.float32 else "high"
    einsum = functools.partial(jnp.einsum, precision=precision)
    layout, group_size = ChunkLayout(spans), len(state) // keys.shape[1]

    def split_chunks(x: Array) -> Float[Array, "chunks heads size width"]:
        return layout.split_chunks(x.astype(jnp.float32)).swapaxes(1, 2)

    q, k = (split_chunks(x.repeat(group_size, axis=1)) for x in normalize_heads(queries, keys))
    v, beta = split_chunks(values), split_chunks(strength[..., None])
    decay_sum = jnp.cumsum(split_chunks(log_decay[..., None]), axis=2)
    total = decay_sum[:, :, -1:]
    # The mask precedes the exponential, which would overflow above the diagonal.
    decay = jnp.exp(jnp.where(np.tri(CHUNK_SIZE, dtype=bool), decay_sum - decay_sum.mT, -jnp.inf))

    overlap = beta * einsum("nhik,nhjk->nhij", k, k) * decay
    solution = beta.mT * _invert_unit_triangular(overlap)
    writes = einsum("nhij,nhjv->nhiv", solution, v)
    erasures = einsum("nhij,nhjk->nhik", solution * jnp.exp(decay_sum).mT, k)
    scores = einsum("nhik,nhjk->nhij", q, k) * decay

    def scan_chunk(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        q, k, writes, erasures, scores, decay_sum, total = chunk
        corrections = writes - einsum("hik,hkv->hiv", erasures, state)
        output = jnp.exp(decay_sum) * einsum("hik,hkv->hiv", q, state)
        output += einsum("hij,hjv->hiv", scores, corrections)
        increment = einsum("hik,hiv->hkv", k * jnp.exp(total - decay_sum), corrections)
        state = state * jnp.exp(total) + increment
        return state, (output.astype(values.dtype), state)

    chunks: tuple[Array, ...] = q, k, writes, erasures, scores, decay_sum, total
    outputs, states = jax.lax.scan(scan_chunk, state.mT, chunks)[1]
    return layout.join_chunks(outputs.swapaxes(1, 2)), states[layout.span_ends - 1].mT


@jax.custom_jvp
def _invert_unit_triangular(lower: Float[Array, "*lead n n"]) -> Float[Array, "*lead n n"]:
    """Inverts the matrix that has ones on its diagonal and the entries of `lower` below it."""
    identity = jnp.broadcast_to(jnp.eye(CHUNK_SIZE), lower.shape)
    if get_compilation_target().platform != "cpu":
        return jax.lax.linalg.triangular_solve(
            lower, identity, left_side=True, lower=True, unit_diagonal=True
        )
    # jaxlib's LAPACK solves wait on the thread pool that runs them, so two at once can deadlock.
    # This is block substitution: each iteration joins pairs of inverted diagonal blocks.
    rows, columns = np.indices((CHUNK_SIZE, CHUNK_SIZE))
    inverse = identity
    for level in range(CHUNK_SIZE.bit_length() - 1):
        corners = jnp.where(((rows ^ columns) >> level == 1) & (rows > columns), lower, 0)
        inverse -= inverse @ corners @ inverse if level else corners
    return inverse


@_invert_unit_triangular.defjvp
def _compute_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The closed-form JVP takes two matmuls; autodiff would take two per substitution matmul."""
    inverse = _invert_unit_triangular(*primals)
    matmul = functools.partial(jnp.matmul, precision="highest")
    return inverse, -matmul(matmul(inverse, jnp.tril(*tangents, -1)), inverse)
