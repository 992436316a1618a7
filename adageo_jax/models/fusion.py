"""Hierarchical fusion: each branch turns a VGGT level into a residual for a decoder layer."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from adageo_jax.models.array_types import ImageTokens, LevelPatches
from adageo_jax.models.config import BranchConfig
from adageo_jax.models.layers import LayerNorm, Linear, Mlp, create_constant_parameter
from adageo_jax.models.patches import MERGE, merge_patches

EPSILON = 1e-6


class FusionBranch(nnx.Module):
    def __init__(
        self, config: BranchConfig, level_width: int, decoder_width: int, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        group_width = MERGE**2 * level_width
        self.norm = LayerNorm(level_width, EPSILON)
        self.mlp = Mlp(group_width, config.mlp_width, decoder_width, rngs)
        self.gate_hidden = Linear(group_width, config.gate_width, rngs)
        self.gate = Linear(config.gate_width, 1, rngs)
        self.scale = create_constant_parameter((), 0.5)
        # A new branch adds zero, and its gate starts near 1.
        self.mlp.down.kernel = create_constant_parameter(self.mlp.down.kernel.shape, 0)
        self.gate.kernel = create_constant_parameter(self.gate.kernel.shape, 0)
        self.gate.bias = create_constant_parameter(1, 4)

    def project(self, level: LevelPatches) -> ImageTokens:
        """Projects `level` to the decoder's embedding space, without the gate and the scale."""
        return self.mlp(merge_patches(level, self.norm))

    def compute_gate(self, level: LevelPatches) -> Float[Array, "groups 1"]:
        gate = self.gate(jax.nn.relu(self.gate_hidden(merge_patches(level, self.norm))))
        return jax.nn.sigmoid(gate.astype(jnp.float32))

    def __call__(self, level: LevelPatches) -> ImageTokens:
        residual = self.scale[...] * self.compute_gate(level) * self.project(level)
        return residual.astype(level.dtype)


def compute_fusion_residuals(
    branches: Iterable[FusionBranch], levels: Mapping[int, LevelPatches]
) -> dict[int, ImageTokens]:
    """Returns the summed branch outputs, by decoder layer index."""
    residuals: dict[int, Array] = {}
    for branch in branches:
        layer = branch.config.layer
        residuals[layer] = residuals.get(layer, 0) + branch(levels[branch.config.level])
    return residuals
