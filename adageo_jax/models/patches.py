"""Splits a frame into patches, and merges groups of patches into image tokens."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int

from adageo_jax.models.array_types import Patches
from adageo_jax.models.config import MERGE as MERGE


class PatchGrid(NamedTuple):
    """A frame's size in patches. Qwen and VGGT use the same grid with different patch sizes."""

    rows: int
    columns: int

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    @property
    def merged(self) -> "PatchGrid":
        return PatchGrid(self.rows // MERGE, self.columns // MERGE)


def compute_grid_positions(rows: int, columns: int) -> Int[np.ndarray, "cells 2"]:
    """The row and column index of each cell, in row-major order."""
    return np.indices((rows, columns), dtype=np.int32).reshape(2, -1).T


def split_patches(
    image: Float[Array, "height width 3"], size: int
) -> Float[Array, "rows columns size size 3"]:
    return rearrange(image, "(r y) (c x) rgb -> r c y x rgb", y=size, x=size)


def merge_patches(
    patches: Patches, norm: Callable[[Array], Array]
) -> Float[Array, "groups 4*width"]:
    """Patches are reordered before the norm, so that its gradient needs no transpose."""
    grouped_patches = rearrange(patches, "(r y) (c x) d -> (r c y x) d", y=MERGE, x=MERGE)
    return norm(grouped_patches).reshape(-1, MERGE**2 * patches.shape[-1])
