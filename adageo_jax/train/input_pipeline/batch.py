"""The window layout's microbatch: windows of frames, each with the samples that share it."""

import itertools
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Int, UInt8

from adageo_jax.models.config import NavigatorConfig
from adageo_jax.models.patches import PatchGrid
from adageo_jax.policy import images
from adageo_jax.policy.checkpoint import CheckpointMetadata
from adageo_jax.policy.frame_grid import compute_frame_grid
from adageo_jax.sequence.action_codec import NO_LABEL
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.sequence.window import HISTORY_LENGTH

WINDOW_FRAME_COUNT = HISTORY_LENGTH + 1


class Pixels(NamedTuple):
    """Frames, resized for each image encoder."""

    vision: UInt8[np.ndarray, "*frames height width 3"]
    geometry: UInt8[np.ndarray, "*frames _ _ 3"] | None

    @classmethod
    def from_factory(cls, create: Callable[[int], np.ndarray], model: NavigatorConfig) -> "Pixels":
        """Builds each encoder's array by calling `create` with that encoder's patch size."""
        geometry = create(model.geometry.vggt.patch_size) if model.geometry else None
        return cls(create(model.vision.patch_size), geometry)

    @classmethod
    def create_zeros(cls, model: NavigatorConfig, grid: PatchGrid, *shape: int) -> "Pixels":
        def create_array(patch_size: int) -> np.ndarray:
            return np.zeros((*shape, *(side * patch_size for side in grid), 3), np.uint8)

        return cls.from_factory(create_array, model)

    def write_row(self, row: int, frames: Sequence["Pixels"]) -> None:
        for pixels, row_frames in zip(self, zip(*frames, strict=True), strict=True):
            if pixels is not None:
                pixels[row, : len(row_frames)] = row_frames

    def to_mirrored(self) -> "Pixels":
        geometry = None if self.geometry is None else self.geometry[..., ::-1, :]
        return Pixels(self.vision[..., ::-1, :], geometry)


class TrainingBatch(NamedTuple):
    pixels: Pixels  # [windows, WINDOW_FRAME_COUNT] frames, padded at the end
    frame_count: Int[ArrayLike, " windows"]  # frames per window, excluding padding
    actions: Int[ArrayLike, "windows frames"]  # NO_LABEL for padding and unlabeled frames
    text_ids: Int[ArrayLike, "windows samples tokens"]  # the prompt suffix and then the answer
    first_label_index: Int[ArrayLike, "windows samples"]  # position that predicts the answer
    labels: Int[ArrayLike, "windows samples answer"]  # padded with NO_LABEL

    @property
    def target_actions(self) -> Int[ArrayLike, "windows 1"]:
        """The action that `labels` encodes."""
        last_frame = jnp.asarray(self.frame_count)[:, None] - 1
        return jnp.take_along_axis(jnp.asarray(self.actions), last_frame, 1)

    @property
    def label_weights(self) -> float:
        """A uniform label weight, because a window is upweighted by repeating it."""
        return 1.0


class Window(NamedTuple):
    frames: Sequence[Pixels]
    actions: Sequence[int]  # NO_LABEL for an unlabeled frame; the last is always labeled
    suffixes: Sequence[Int[np.ndarray, " tokens"]]  # `TokenizedInstruction.suffix_ids`


def prepare_frame(rgb: UInt8[np.ndarray, "height width 3"], metadata: CheckpointMetadata) -> Pixels:
    image = images.clamp_image_size(rgb, metadata.settings.camera)
    grid = compute_frame_grid(image.shape[0], image.shape[1], metadata)
    return Pixels.from_factory(partial(images.resize_to_grid, image, grid), metadata.model)


def count_text_tokens(suffix_ids: Sized, prompt: PromptTokenizer) -> int:
    """Counts the input text tokens, which exclude the last suffix token and last answer token."""
    return len(suffix_ids) + prompt.codec.max_answer_length - 2


def select_bucket_length(length: int, buckets: Sequence[int]) -> int:
    """Returns the smallest bucket that fits `length`, or else a multiple of the largest bucket."""
    max_bucket = max(buckets, default=length)
    choices = itertools.chain(sorted(buckets), itertools.count(max_bucket, max_bucket))
    return next(bucket for bucket in choices if bucket >= length)


def create_empty_batch(
    model: NavigatorConfig, prompt: PromptTokenizer, grid: PatchGrid, shape: tuple[int, int, int]
) -> TrainingBatch:
    """Returns an unlabeled batch. `shape` is (window count, sample count, token count)."""
    window_count, sample_count, _ = shape
    label_shape = window_count, sample_count, prompt.codec.max_answer_length
    return TrainingBatch(
        Pixels.create_zeros(model, grid, window_count, WINDOW_FRAME_COUNT),
        frame_count=np.zeros(window_count, np.int32),
        actions=np.full((window_count, WINDOW_FRAME_COUNT), NO_LABEL, np.int32),
        text_ids=np.zeros(shape, np.int32),
        first_label_index=np.zeros((window_count, sample_count), np.int32),
        labels=np.full(label_shape, NO_LABEL, np.int32),
    )


def collate_windows(
    windows: Sequence[Window],
    model: NavigatorConfig,
    prompt: PromptTokenizer,
    sample_count: int,
    token_count: int,
) -> TrainingBatch:
    grid = get_patch_grid(windows[0].frames[0], model)
    batch: Any = create_empty_batch(model, prompt, grid, (len(windows), sample_count, token_count))
    for row, window in enumerate(windows):
        batch.frame_count[row] = len(window.frames)
        batch.actions[row, : len(window.actions)] = window.actions
        batch.pixels.write_row(row, window.frames)
        answer_ids = prompt.codec.get_answer_token_ids(window.actions[-1])
        for column, suffix_ids in enumerate(window.suffixes):
            text_ids = np.concatenate([suffix_ids[:-1], answer_ids[:-1]])
            batch.text_ids[row, column, : len(text_ids)] = text_ids
            batch.first_label_index[row, column] = len(suffix_ids) - 2
            batch.labels[row, column, : len(answer_ids)] = answer_ids
    return batch


def get_patch_grid(pixels: Pixels, model: NavigatorConfig) -> PatchGrid:
    return PatchGrid(*(side // model.vision.patch_size for side in np.shape(pixels.vision)[-3:-1]))
