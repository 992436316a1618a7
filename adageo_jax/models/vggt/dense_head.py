"""VGGT's DPT head, which predicts depth or points for every pixel, with a confidence."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from adageo_jax.models.array_types import LevelPatches
from adageo_jax.models.layers import Conv3x3, LayerNorm, Linear, Upsample
from adageo_jax.models.vggt.config import VggtConfig
from adageo_jax.ops.resize import resize_bilinear
from adageo_jax.ops.rotary import compute_rotary_frequencies

EPSILON = 1e-5
LAST_WIDTH = 32


class ResidualUnit(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.first = Conv3x3(width, width, rngs)
        self.second = Conv3x3(width, width, rngs)

    def __call__(self, x: Float[Array, "rows columns width"]) -> Float[Array, "rows columns width"]:
        x = jax.nn.relu(x)  # VGGT's ReLU is in place, so the skip connection includes it
        return x + self.second(jax.nn.relu(self.first(x)))


class Stage(nnx.Module):
    """Rescales one level, and merges it with the output of the coarser stages."""

    def __init__(self, config: VggtConfig, index: int, rngs: nnx.Rngs) -> None:
        level_width, width = config.dense_heads.level_widths[index], config.dense_heads.width
        is_coarsest = index == 3
        self.project = Linear(config.level_width, level_width, rngs)
        rescale: Upsample | Conv3x3 | None = None
        if index < 2:
            rescale = Upsample(level_width, 4 >> index, rngs)
        elif is_coarsest:
            rescale = Conv3x3(level_width, level_width, rngs, stride=2)
        self.rescale = rescale
        self.narrow = Conv3x3(level_width, width, rngs, bias=False)
        self.lateral = None if is_coarsest else ResidualUnit(width, rngs)
        self.refine = ResidualUnit(width, rngs)
        self.output = Linear(width, width, rngs)

    def __call__(
        self, level: LevelPatches, coarser: Float[Array, "_ _ width"] | None
    ) -> Float[Array, "_ _ width"]:
        x = _add_position_encoding(self.project(level))
        x = self.narrow(x if self.rescale is None else self.rescale(x))
        if self.lateral is not None and coarser is not None:
            x = resize_bilinear(coarser, (x.shape[0], x.shape[1])) + self.lateral(x)
        # VGGT resizes before this projection. They commute, and this order needs 1/4 of the FLOPs.
        return self.output(self.refine(x))


class DenseHead(nnx.Module):
    def __init__(self, config: VggtConfig, channels: int, rngs: nnx.Rngs) -> None:
        self.patch_size = config.patch_size
        width = config.dense_heads.width
        self.norm = LayerNorm(config.level_width, EPSILON)
        self.stages = nnx.List(Stage(config, index, rngs) for index in range(4))
        self.halve = Conv3x3(width, width // 2, rngs)
        self.at_full_size = Conv3x3(width // 2, LAST_WIDTH, rngs)
        self.output = Linear(LAST_WIDTH, channels + 1, rngs)

    def __call__(
        self, levels: Sequence[LevelPatches]
    ) -> tuple[Float[Array, "height width channels"], Float[Array, "height width"]]:
        """Returns the prediction before its exponential, and the confidence, in float32."""
        x = None
        for stage, level in reversed(list(zip(self.stages, levels, strict=True))):
            x = stage(self.norm(level), x)
        assert x is not None
        x = self.halve(resize_bilinear(x, (2 * x.shape[0], 2 * x.shape[1])))
        rows, columns, _ = levels[0].shape
        x = resize_bilinear(x, (rows * self.patch_size, columns * self.patch_size))
        x = jax.nn.relu(self.at_full_size(_add_position_encoding(x)))
        x = self.output(x.astype(jnp.float32))
        return x[..., :-1], 1 + jnp.exp(x[..., -1])


def _add_position_encoding(x: Float[Array, "rows columns width"]) -> Array:
    """Adds sinusoidal encodings: the column in the first half of the channels, then the row."""
    rows, columns, width = x.shape

    def encode_axis(cell_count: int) -> np.ndarray:
        extent = (cell_count - 1) / np.hypot(rows, columns)
        frequencies = compute_rotary_frequencies(width // 4, 100)
        angles = np.linspace(-extent, extent, cell_count)[:, None] * frequencies
        return 0.1 * np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float32)

    column_code = np.pad(encode_axis(columns), ((0, 0), (0, width // 2)))
    row_code = np.pad(encode_axis(rows), ((0, 0), (width // 2, 0)))
    return (x + column_code + row_code[:, None]).astype(x.dtype)
