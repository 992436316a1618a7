"""Builds the decoder's input embeddings and positions from frames and text."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from adageo_jax.models.patches import PatchGrid, compute_grid_positions
from adageo_jax.models.qwen.prefill import PrefillMetadata

TEXT_CHUNK_SIZE = 128  # text is padded to chunks, so that no shape depends on the instruction


class EncodedFrame(NamedTuple):
    """The decoder's inputs for one frame, which are constant over an episode."""

    tokens: Float[ArrayLike, "*batch image_tokens width"]
    residuals: Mapping[int, Float[ArrayLike, "*batch image_tokens width"]]  # by decoder layer


class TextChunk(NamedTuple):
    embeddings: Float[Array, "*batch size width"]
    offset: Int[Array, "*batch"]  # the number of tokens in the text's earlier chunks
    length: Int[Array, "*batch"]  # the token count, excluding padding


class TokenEmbeddings(NamedTuple):
    embeddings: Float[Array, "*batch tokens width"]
    residuals: dict[int, Float[Array, "*batch tokens width"]]  # by decoder layer


class DecoderInputs(NamedTuple):
    tokens: TokenEmbeddings
    metadata: PrefillMetadata


class SlotOffsets(NamedTuple):
    step_index: Int[Array, "*batch"]  # the index of the next step
    prefix_length: Int[Array, "*batch"]


class CacheShape(NamedTuple):
    token_capacity: int
    snapshot_count: int


def concatenate_embeddings(
    frames: Sequence[EncodedFrame],
    markers: Float[Array, "2 width"],
    text: Float[Array, "_ width"] | None = None,
) -> TokenEmbeddings:
    """Concatenates each frame with its two markers, then `text`. Only images have residuals."""

    def concatenate_parts(markers: Array, text: Array, *images: Array) -> Array:
        parts = [part for image in images for part in (markers[:1], image, markers[1:])]
        return jnp.concatenate([*parts, text])

    text = markers[:0] if text is None else text
    zeros = jnp.zeros_like(markers), jnp.zeros_like(text)
    embeddings = concatenate_parts(markers, text, *(jnp.asarray(frame.tokens) for frame in frames))
    frame_residuals = [dict(frame.residuals) for frame in frames]
    residuals = jax.tree.map(functools.partial(concatenate_parts, *zeros), *frame_residuals)
    return TokenEmbeddings(embeddings, residuals)


def build_text_inputs(
    chunk: TextChunk,
    start: Int[ArrayLike, ""],
    position: Int[ArrayLike, ""],
    snapshot: Int[ArrayLike, ""],
) -> DecoderInputs:
    """The text begins at cache row `start` and at `position`. Its prefill updates `snapshot`."""
    size = len(chunk.embeddings)
    metadata = PrefillMetadata(
        positions=position + chunk.offset + compute_position_ids(0, PatchGrid(0, 0), size),
        start=start + chunk.offset,
        length=chunk.length,
        source_snapshot=snapshot,
        target_snapshot=snapshot,
        spans=(size,),
    )
    return DecoderInputs(TokenEmbeddings(chunk.embeddings, {}), metadata)


def split_text_chunks(token_ids: Sequence[int], size: int) -> list[Sequence[int]]:
    """The short chunk comes first, so that the last one has all of the answer positions."""
    first_length = len(token_ids) % size or size
    starts = range(first_length, len(token_ids), size)
    return [token_ids[:first_length], *(token_ids[start : start + size] for start in starts)]


def round_up_token_capacity(token_count: int) -> int:
    """Rounds up to a multiple of `TEXT_CHUNK_SIZE`, with capacity for the last chunk's padding."""
    return (token_count // TEXT_CHUNK_SIZE + 2) * TEXT_CHUNK_SIZE


def get_frame_duration(token_grid: PatchGrid) -> int:
    """Returns the position id increment of a frame with its two markers."""
    return max(token_grid) + 2


@functools.cache
def compute_position_ids(
    frame_count: int, token_grid: PatchGrid, text_length: int
) -> Int[np.ndarray, "tokens 3"]:
    """Returns zero-based (time, row, column) ids for frames with markers, followed by text."""
    duration = get_frame_duration(token_grid)
    image = 1 + np.pad(compute_grid_positions(*token_grid), ((0, 0), (1, 0)))
    frame = np.concatenate([[[0] * 3], image, [[duration - 1] * 3]])
    frames = (frame + index * duration for index in range(frame_count))
    text = frame_count * duration + np.arange(text_length)[:, None].repeat(3, 1)
    return np.concatenate([*frames, text], dtype=np.int32)
