"""Buffer writes, which are in place if the buffer is donated."""

import jax
from jaxtyping import Array, ArrayLike, Int, Shaped

ROW_ALIGNMENT = 8  # fused attention's tiled copies need row counts that are multiples of 8
Buffer = Shaped[Array, "capacity *row"]
Rows = Shaped[Array, "count *row"]


def write_rows(buffer: Buffer, rows: Rows, start: Int[ArrayLike, ""]) -> Buffer:
    return jax.lax.dynamic_update_slice_in_dim(buffer, rows, start, axis=0)


def scatter_rows(buffer: Buffer, rows: Rows, indices: Int[Array, " count"]) -> Buffer:
    """`indices` must be distinct and non-negative. Rows with out-of-bounds indices are dropped."""
    return buffer.at[indices].set(
        rows, mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def round_up_capacity(row_count: int) -> int:
    """Returns a multiple of `ROW_ALIGNMENT` that exceeds a large `row_count` by at most 1/8.

    Buffers of similar sizes get the same capacity, and so share a compiled kernel.
    """
    granularity = max(ROW_ALIGNMENT, 2 ** row_count.bit_length() // 16)
    return -(-row_count // granularity) * granularity
