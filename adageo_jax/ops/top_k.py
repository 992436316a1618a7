"""Top-k selection by a radix search for the threshold, with no sort."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from adageo_jax.ops.target import get_compilation_target


def compute_top_k_mask(
    scores: Float[Array, "rows columns"],
    ids: Int[Array, "rows columns"],
    valid_mask: Bool[Array, "rows columns"],
    counts: Int[Array, " rows"],
) -> Bool[Array, "rows columns"]:
    """Marks the `counts` highest valid scores of each row. The smaller id wins a tie."""
    keys = jnp.where(valid_mask, _to_sortable_keys(scores), 0)
    threshold = _find_kth_largest(keys, counts)
    is_top, ties = keys > threshold, valid_mask & (keys == threshold)
    tie_keys = jnp.where(ties, ~ids.astype(jnp.uint32), 0)
    return is_top | (ties & (tie_keys >= _find_kth_largest(tie_keys, counts - is_top.sum(axis=1))))


def _to_sortable_keys(scores: Float[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Unsigned integers that compare as the float32 `scores` do."""
    bits = jax.lax.bitcast_convert_type(scores, jnp.uint32)
    return jnp.where(scores < 0, ~bits, bits | jnp.uint32(1 << 31))


def _find_kth_largest(
    keys: UInt32[Array, "rows columns"], counts: Int[Array, " rows"]
) -> UInt32[Array, "rows 1"]:
    """Each row's k-th largest key for k = `counts`, or 0 if the row has fewer than k keys."""
    # Comparisons dominate the cost on a CPU, and kernel launches on an accelerator.
    on_cpu = get_compilation_target().platform == "cpu"
    digit_bits = 1 if on_cpu else 4
    digits = np.arange(1, 2**digit_bits, dtype=np.uint32)

    def add_digit(prefix: Array, shift: Array) -> tuple[Array, None]:
        candidates = prefix | (digits << shift)
        has_k = (keys[:, None] >= candidates[..., None]).sum(axis=2) >= counts[:, None]
        return prefix | (has_k.sum(axis=1, keepdims=True, dtype=jnp.uint32) << shift), None

    shifts = np.arange(0, 32, digit_bits, dtype=np.uint32)[::-1]
    zero = jnp.zeros((len(keys), 1), jnp.uint32)
    return jax.lax.scan(add_digit, zero, jnp.asarray(shifts), unroll=not on_cpu)[0]
