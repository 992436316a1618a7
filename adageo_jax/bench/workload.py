"""The specification of the baseline's computation. This module imports no JAX."""

from typing import Any

from adageo_jax.core.schema import FrozenSchema
from adageo_jax.models.vggt.config import VggtConfig

WINDOW_FRAME_COUNT = 9  # frames in a prompt
WEIGHT_STD = 0.02  # standard deviation of the random weights


class VggtWorkload(FrozenSchema):
    sizes: VggtConfig
    attended_lengths: tuple[int, ...]  # keys per global layer, including the new frame's
    fusion: tuple[tuple[int, int], ...]  # each branch's MLP and gate widths
    head_outputs: tuple[int, ...]  # output channels of each dense head that runs


class Workload(FrozenSchema):
    qwen: dict[str, Any]  # the contents of Qwen3.5's config.json
    vggt: VggtWorkload | None
    frame: tuple[int, int]  # height and width in pixels
    grid: tuple[int, int]  # rows and columns of patches
    prefix_length: int  # tokens before the frames
    suffix_length: int  # tokens after the frames
    answer_length: int  # labeled tokens in training
    micro_batch: int
    batch_size: int


def fill_from_pool(flat: Any, pool: Any) -> None:
    """Repeats `pool` over `flat`, in NumPy or PyTorch. Sampling every weight takes minutes."""
    for start in range(0, len(flat), len(pool)):
        flat[start : start + len(pool)] = pool[: len(flat) - start]
