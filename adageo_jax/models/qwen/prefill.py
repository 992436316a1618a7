"""The positions and cache offsets of the tokens of one prefill."""

import dataclasses
from collections.abc import Callable

import jax
from jaxtyping import Array, ArrayLike, Int

from adageo_jax.ops.attention import compute_attention


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefillMetadata:
    """Tokens to append, and the cached prefix that they follow.

    Attention can resume at any token, because later keys are overwritten. The delta net can
    resume only from a snapshot of its state, so it saves one at the end of every span.
    """

    positions: Int[ArrayLike, "tokens 3"]  # time, row, column
    start: Int[ArrayLike, ""]  # the length of the cached prefix
    length: Int[ArrayLike, ""]  # the valid token count; the last span's remainder is padding
    source_snapshot: Int[ArrayLike, ""] = 0  # the index of the state at `start`
    target_snapshot: Int[ArrayLike, ""] = 0  # the first span's index; later spans increment it
    ring_offset: Int[ArrayLike, ""] | None = None  # the ring buffer row for the new entries
    spans: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    attend: Callable[..., Array] = dataclasses.field(
        default=compute_attention, metadata={"static": True}
    )
    differentiable: bool = dataclasses.field(default=False, metadata={"static": True})
