from adageo_jax.models.patches import PatchGrid
from adageo_jax.policy.checkpoint import CheckpointMetadata
from adageo_jax.policy.images import compute_patch_grid


def compute_frame_grid(
    height: int, width: int, metadata: CheckpointMetadata, min_pixels: int | None = None
) -> PatchGrid:
    """`min_pixels`, if given, overrides `metadata.min_pixels`."""
    patch_size = metadata.model.vision.patch_size
    return compute_patch_grid(height, width, patch_size, min_pixels or metadata.min_pixels)
