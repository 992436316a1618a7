"""The confidence, relevance and novelty signals of the navigation rule.

With trained weights, signals differ between frames by less than bfloat16 resolves, so they use
float32 with full-precision matmuls, regardless of the model's dtype.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from adageo_jax.memory.frame import Frame
from adageo_jax.ops.linear_algebra import compute_einsum


def compute_confidence(frame: Frame) -> Float[Array, "token_rows token_columns"]:
    depth, point = frame.pooled(frame.depth_confidence), frame.pooled(frame.point_confidence)
    return 1 - 1 / jnp.maximum(jnp.minimum(depth, point), 1 + 1e-6)


def compute_relevance(frame: Frame) -> Float[Array, "token_rows token_columns"]:
    tokens = frame.tokens.reshape(frame.grid.cells, -1)
    directions = normalize_l2(tokens - tokens.mean(axis=0))
    cosines = compute_einsum("gd,sd->gs", directions, frame.directions)
    return ((cosines.max(axis=1).clip(-1, 1) + 1) / 2).reshape(frame.grid)


def compute_descriptor(frame: Frame) -> Float[Array, " width"]:
    """Returns the frame's unit-length descriptor, from which novelty is computed."""
    return normalize_l2(frame.tokens.reshape(frame.grid.cells, -1).mean(axis=0))


class SignalHistory(NamedTuple):
    """The signals of all frames so far, including evicted frames."""

    tables: dict[str, Float[Array, "frames *row"]]  # "novelty" stores the descriptors
    max_cosine: Float[Array, " frames"]  # the highest cosine with any other frame

    def record(self, frame: Int[Array, ""], rows: Mapping[str, Array]) -> "SignalHistory":
        max_cosine = self.max_cosine
        if "novelty" in rows:
            cosines = compute_einsum("fd,d->f", self.tables["novelty"], rows["novelty"]).clip(-1, 1)
            cosines = jnp.where(jnp.arange(len(cosines)) < frame, cosines, -1)
            max_cosine = jnp.maximum(max_cosine, cosines).at[frame].set(cosines.max())
        tables = {name: table.at[frame].set(rows[name]) for name, table in self.tables.items()}
        return SignalHistory(tables, max_cosine)

    def get_novelty(self, frame: Int[Array, ""]) -> Float[Array, " frames"]:
        """The novelty of every frame, after `frame` is recorded."""
        return jnp.where(frame > 0, (1 - self.max_cosine) / 2, 0)


def compute_novelty_by_step(
    descriptors: Float[np.ndarray, "frames width"],
) -> Float[np.ndarray, "steps frames"]:
    """Each frame's novelty at each step, and NaN before the frame arrived."""
    cosines = (descriptors @ descriptors.T).clip(-1, 1)
    np.fill_diagonal(cosines, -1)
    novelty = (1 - np.maximum.accumulate(cosines)) / 2
    novelty[:1] = 0
    return np.where(np.tri(len(novelty), dtype=bool), novelty, np.nan)


def normalize_l2(x: Array) -> Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
