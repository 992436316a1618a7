"""The paper's layout: the prompt prefix, up to nine frames, and the instruction."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.qwen.prefill import PrefillMetadata
from adageo_jax.sequence import tokens
from adageo_jax.sequence.prompt import TokenizedInstruction
from adageo_jax.sequence.tokens import DecoderInputs, EncodedFrame, SlotOffsets, TextChunk

HISTORY_LENGTH = 8  # frames before the current one; also the period of the uncached frame count


def select_window_frames(step_index: int) -> list[int]:
    """Returns the prompt's frame indices: all frames while they fit, then evenly spaced ones."""
    if step_index <= HISTORY_LENGTH:
        return list(range(step_index + 1))
    return [index * step_index // HISTORY_LENGTH for index in range(HISTORY_LENGTH + 1)]


@dataclasses.dataclass(frozen=True)
class WindowLayout:
    """Snapshot i is the state after the prefix and i frames. The suffix uses the next one.

    Between steps, the decoder's state holds the history frames of the next step.
    """

    prefix_ids: tuple[int, ...]
    frame_marker_ids: tuple[int, ...]
    max_instruction_length: int  # in tokens, including the prompt suffix

    suffix_chunk_size = tokens.TEXT_CHUNK_SIZE
    uses_history = True

    @property
    def max_suffix_length(self) -> int:
        return self.max_instruction_length

    def split_prompt(self, instruction: TokenizedInstruction) -> tuple[list[int], list[int]]:
        return list(self.prefix_ids), instruction.suffix_ids

    def get_cache_shape(self, token_grid: PatchGrid) -> tokens.CacheShape:
        frame_tokens = (HISTORY_LENGTH + 1) * _get_span(token_grid)
        token_count = len(self.prefix_ids) + frame_tokens + self.max_instruction_length
        return tokens.CacheShape(tokens.round_up_token_capacity(token_count), HISTORY_LENGTH + 3)

    def count_uncached_frames(self, step_index: int) -> int:
        history = select_window_frames(step_index)[:-1]
        matches = map(operator.eq, select_window_frames(step_index - 1), history)
        return len(history) - len(list(itertools.takewhile(bool, matches)))

    def select_history_frames(self, step_index: int, frame_count: int) -> list[int]:
        """Returns the last `frame_count` history indices, right-padded with zeros."""
        history = select_window_frames(step_index)[:-1][-frame_count:]
        return history + [0] * (frame_count - len(history))

    def build_history_inputs(
        self,
        frames: Sequence[EncodedFrame],
        markers: Float[Array, "2 width"],
        offsets: SlotOffsets,
        token_grid: PatchGrid,
    ) -> DecoderInputs:
        first_frame = jnp.maximum(_count_history_frames(offsets) - len(frames), 0)
        metadata = _build_metadata(first_frame, len(frames), None, offsets, token_grid)
        return DecoderInputs(tokens.concatenate_embeddings(frames, markers), metadata)

    def build_step_inputs(
        self,
        frame: EncodedFrame,
        markers: Float[Array, "2 width"],
        suffix: TextChunk,
        offsets: SlotOffsets,
        active: Bool[Array, ""] | None,
        token_grid: PatchGrid,
    ) -> DecoderInputs:
        """Writes only the rows after the history, so an inactive slot needs no masking."""
        metadata = _build_metadata(_count_history_frames(offsets), 1, suffix, offsets, token_grid)
        embeddings = tokens.concatenate_embeddings([frame], markers, suffix.embeddings)
        return DecoderInputs(embeddings, metadata)

    def locate_suffix(
        self, offsets: SlotOffsets, token_grid: PatchGrid
    ) -> tuple[Int[Array, ""], Int[Array, ""], Int[Array, ""]]:
        """Returns the suffix's first row, first position and snapshot, for its later chunks."""
        frame_count = _count_history_frames(offsets) + 1
        return *locate_frame(frame_count, offsets.prefix_length, token_grid), frame_count + 1

    def get_training_token_ids(self) -> list[int]:
        return [*self.prefix_ids, *self.frame_marker_ids]

    def build_training_inputs(
        self, frames: EncodedFrame, fixed_embeddings: Float[Array, "_ width"]
    ) -> tokens.TokenEmbeddings:
        prefix, markers = jnp.split(fixed_embeddings, [len(self.prefix_ids)])
        window = [jax.tree.map(operator.itemgetter(i), frames) for i in range(HISTORY_LENGTH + 1)]
        embeddings, residuals = tokens.concatenate_embeddings(window, markers)
        residuals = jax.tree.map(lambda x: jnp.pad(x, ((len(prefix), 0), (0, 0))), residuals)
        return tokens.TokenEmbeddings(jnp.concatenate([prefix, embeddings]), residuals)


def locate_frame(
    frame_index: Int[Array, ""], prefix_length: Int[Array, ""] | int, token_grid: PatchGrid
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The first row and the first position of the frame at `frame_index` in the window."""
    row = prefix_length + frame_index * _get_span(token_grid)
    return row, prefix_length + frame_index * tokens.get_frame_duration(token_grid)


def _get_span(token_grid: PatchGrid) -> int:
    """The number of tokens in a frame with its two markers."""
    return token_grid.cells + 2


def _count_history_frames(offsets: SlotOffsets) -> Int[Array, ""]:
    return jnp.minimum(offsets.step_index, HISTORY_LENGTH)


def _build_metadata(
    first_frame: Int[Array, ""],
    frame_count: int,
    text: TextChunk | None,
    offsets: SlotOffsets,
    token_grid: PatchGrid,
) -> PrefillMetadata:
    start, position = locate_frame(first_frame, offsets.prefix_length, token_grid)
    frame_spans = (_get_span(token_grid),) * frame_count
    text_spans = (len(text.embeddings),) if text else ()
    return PrefillMetadata(
        positions=position + tokens.compute_position_ids(frame_count, token_grid, sum(text_spans)),
        start=start,
        length=sum(frame_spans) + (text.length if text else 0),
        source_snapshot=first_frame,
        target_snapshot=first_frame + 1,
        spans=frame_spans + text_spans,
    )
