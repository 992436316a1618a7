from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def compute_rotary_frequencies(count: int, base: float) -> Float[np.ndarray, " count"]:
    return (base ** (-np.arange(count) / count)).astype(np.float32)


class Rotation(NamedTuple):
    cos: Float[Array, "*lead pairs"]
    sin: Float[Array, "*lead pairs"]

    @classmethod
    def from_angles(cls, angles: Float[Array, "*lead pairs"]) -> "Rotation":
        # Without the barrier, XLA recomputes the sines for every head of every layer.
        return cls(*jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles))))


@jax.jit
def apply_rotation(
    x: Float[Array, "*lead width"], rotation: Rotation
) -> Float[Array, "*lead width"]:
    """Rotates channel i with channel i + pairs. Channels past 2 * pairs are unchanged."""
    cos, sin = (part[..., None, :] for part in rotation)
    rotated_width = 2 * cos.shape[-1]
    # A flip, unlike a concatenation of the two halves, fuses with the operations around it.
    halves = x[..., :rotated_width].astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
    output = halves * cos + jnp.flip(halves, -2) * (sin * np.float32([[-1], [1]]))
    output = output.reshape(*x.shape[:-1], -1).astype(x.dtype)
    return jnp.concatenate([output, x[..., rotated_width:]], axis=-1)


def compute_interleaved_angles(
    positions: Int[Array, "tokens 3"], pairs: int, base: float, sections: tuple[int, int, int]
) -> Float[Array, "tokens pairs"]:
    """Qwen's M-RoPE: channel pairs cycle through time, row and column; the remainder use time."""
    pair = np.arange(pairs)
    axis = np.where(pair < 3 * np.array(sections)[pair % 3], pair % 3, 0)
    return positions[:, axis] * compute_rotary_frequencies(pairs, base)
