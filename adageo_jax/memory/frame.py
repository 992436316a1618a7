"""The view of the current frame that signals and retention rules receive."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from einops import reduce
from jaxtyping import Array, Float, Int, UInt8

from adageo_jax.models.fusion import FusionBranch
from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.vggt.camera_head import PoseCache, estimate_streaming_pose


class GeometryFeatures(NamedTuple):
    head_levels: list[Float[Array, "rows columns level_width"]]
    fused_level: Float[Array, "rows columns level_width"]  # the first fusion branch's input
    camera_token: Float[Array, " level_width"]  # from VGGT's last level


@dataclasses.dataclass
class Frame:
    """A frame's features. Properties are lazy, so tracing computes only those that are read."""

    number: Int[Array, ""]
    rgb: UInt8[Array, "height width 3"]  # at VGGT's input resolution
    patches: Float[Array, "rows columns width"]  # from DINOv2
    directions: Float[Array, "segments decoder_width"]  # one per instruction segment
    features: GeometryFeatures
    _heads: Mapping[str, Any]
    _first_branch: FusionBranch

    @property
    def grid(self) -> PatchGrid:
        """The grid of image tokens, each of which merges 2x2 patches."""
        return PatchGrid(*self.patches.shape[:2]).merged

    @functools.cached_property
    def tokens(self) -> Float[Array, "token_rows token_columns decoder_width"]:
        """The frame's VGGT features, projected to the decoder's embedding space."""
        level = self.features.fused_level.astype(jnp.float32)
        return self._first_branch.project(level).reshape(*self.grid, -1)

    @property
    def depth(self) -> Float[Array, "height width"]:
        return jnp.exp(self._depth_head[0][..., 0])

    @property
    def depth_confidence(self) -> Float[Array, "height width"]:
        return self._depth_head[1]

    @functools.cached_property
    def point_confidence(self) -> Float[Array, "height width"]:
        return self._get_head("point_head")(self.features.head_levels)[1]

    def pose(self, cache: PoseCache) -> tuple[Float[Array, " 9"], PoseCache]:
        """Returns the camera pose and updated cache. `cache` comes from the previous frame."""
        token = self.features.camera_token.astype(jnp.float32)
        return estimate_streaming_pose(self._get_head("camera_head"), token, cache, self.number)

    def pooled(self, values: Float[Array, "_ _"]) -> Float[Array, "token_rows token_columns"]:
        """Average-pools a per-pixel or per-patch map to the image token grid."""
        rows, columns = self.grid
        return reduce(values.astype(jnp.float32), "(r y) (c x) -> r c", "mean", r=rows, c=columns)

    @functools.cached_property
    def _depth_head(self) -> tuple[Array, Array]:
        return self._get_head("depth_head")(self.features.head_levels)

    def _get_head(self, name: str) -> Any:
        if name not in self._heads:
            raise LookupError(f"{name} is not loaded; add it to the rule's `vggt_heads`")
        return self._heads[name]
