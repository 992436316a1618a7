"""The stream layout: all of the text, and then each frame once, followed by the query tokens."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from adageo_jax.models.patches import PatchGrid
from adageo_jax.models.qwen.prefill import PrefillMetadata
from adageo_jax.ops.batching import select_if_active
from adageo_jax.sequence import tokens
from adageo_jax.sequence.prompt import TokenizedInstruction
from adageo_jax.sequence.tokens import DecoderInputs, EncodedFrame, SlotOffsets, TextChunk


@dataclasses.dataclass(frozen=True)
class StreamLayout:
    """In the attention layers, earlier frames are in a ring buffer after the text.

    The new frame is appended after the ring, and then overwrites the oldest. The order of the
    rows is irrelevant, because keys carry their positions.
    """

    prefix_ids: tuple[int, ...]
    frame_marker_ids: tuple[int, ...]
    max_instruction_length: int  # in tokens, including the prompt suffix
    query_ids: tuple[int, ...]
    attended_frame_count: int  # including the current frame

    uses_history = False

    @property
    def suffix_chunk_size(self) -> int:
        return len(self.query_ids)

    @property
    def max_suffix_length(self) -> int:
        return len(self.query_ids)

    def split_prompt(self, instruction: TokenizedInstruction) -> tuple[list[int], list[int]]:
        text = instruction.suffix_ids[: -len(self.query_ids)]
        return [*self.prefix_ids, *text], list(self.query_ids)

    def get_span(self, token_grid: PatchGrid) -> int:
        """The number of tokens in a frame with its two markers and the query tokens."""
        return token_grid.cells + 2 + len(self.query_ids)

    def compute_frame_positions(
        self, offsets: SlotOffsets, token_grid: PatchGrid
    ) -> Int[Array, "span 3"]:
        duration = tokens.get_frame_duration(token_grid) + len(self.query_ids)
        position = offsets.prefix_length + offsets.step_index * duration
        return position + tokens.compute_position_ids(1, token_grid, len(self.query_ids))

    def get_cache_shape(self, token_grid: PatchGrid) -> tokens.CacheShape:
        frame_tokens = self.attended_frame_count * self.get_span(token_grid)
        token_count = len(self.prefix_ids) + self.max_instruction_length + frame_tokens
        return tokens.CacheShape(tokens.round_up_token_capacity(token_count), 1)

    def count_uncached_frames(self, step_index: int) -> int:
        return 0

    def select_history_frames(self, step_index: int, frame_count: int) -> list[int]:
        return []

    def build_step_inputs(
        self,
        frame: EncodedFrame,
        markers: Float[Array, "2 width"],
        suffix: TextChunk,
        offsets: SlotOffsets,
        active: Bool[Array, ""] | None,
        token_grid: PatchGrid,
    ) -> DecoderInputs:
        span, ring_size = self.get_span(token_grid), self.attended_frame_count - 1
        start = offsets.prefix_length + span * jnp.minimum(offsets.step_index, ring_size)
        oldest_row = offsets.prefix_length + span * (offsets.step_index % max(ring_size, 1))
        # An inactive slot's tokens are padding, and stay outside the ring.
        length, ring_offset = select_if_active(active, (span, oldest_row), (0, start))
        metadata = PrefillMetadata(
            positions=self.compute_frame_positions(offsets, token_grid),
            start=start,
            length=length,
            ring_offset=ring_offset,
            spans=(span,),
        )
        embeddings = tokens.concatenate_embeddings([frame], markers, suffix.embeddings)
        return DecoderInputs(embeddings, metadata)

    def get_training_token_ids(self) -> list[int]:
        return [*self.frame_marker_ids, *self.query_ids]

    def build_training_inputs(
        self, frames: EncodedFrame, fixed_embeddings: Float[Array, "_ width"]
    ) -> tokens.TokenEmbeddings:
        markers, query = jnp.split(fixed_embeddings, [len(self.frame_marker_ids)])
        by_frame = jax.vmap(lambda x: tokens.concatenate_embeddings([x], markers, query))(frames)
        return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), by_frame)
