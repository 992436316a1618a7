"""The interface that orders text and frames in the decoder's token sequence."""

from typing import Protocol

from jaxtyping import Array, Bool, Float

from adageo_jax.models.patches import PatchGrid
from adageo_jax.sequence import tokens
from adageo_jax.sequence.prompt import PromptTokenizer, TokenizedInstruction
from adageo_jax.sequence.stream import StreamLayout
from adageo_jax.sequence.tokens import DecoderInputs, EncodedFrame, SlotOffsets, TextChunk
from adageo_jax.sequence.window import WindowLayout


class SequenceLayout(Protocol):
    """A prefix that is prefilled once, frames, and a suffix that follows each step's frame.

    A layout is hashable and has no arrays. Its `build_` methods are traced for one slot.
    History frames and suffixes of several chunks use further methods, of `WindowLayout`.
    """

    @property
    def max_suffix_length(self) -> int: ...

    @property
    def suffix_chunk_size(self) -> int: ...

    @property
    def uses_history(self) -> bool:
        """Whether a step can need earlier frames again."""

    def split_prompt(self, instruction: TokenizedInstruction) -> tuple[list[int], list[int]]:
        """The token ids of the prefix and of the suffix."""

    def get_cache_shape(self, token_grid: PatchGrid) -> tokens.CacheShape: ...

    def count_uncached_frames(self, step_index: int) -> int:
        """The number of earlier frames to prefill between the previous step and this one."""

    def select_history_frames(self, step_index: int, frame_count: int) -> list[int]:
        """The frames to prefill for a step. `frame_count` may exceed the uncached frames."""

    def build_step_inputs(
        self,
        frame: EncodedFrame,
        markers: Float[Array, "2 width"],
        suffix: TextChunk,
        offsets: SlotOffsets,
        active: Bool[Array, ""] | None,
        token_grid: PatchGrid,
    ) -> DecoderInputs:
        """Inputs for the frame and the first suffix chunk. An inactive slot can repeat them."""

    def get_training_token_ids(self) -> list[int]:
        """The tokens between frames that do not depend on the instruction."""

    def build_training_inputs(
        self, frames: EncodedFrame, fixed_embeddings: Float[Array, "_ width"]
    ) -> tokens.TokenEmbeddings:
        """Concatenates a sample's `frames` with the embeddings of `get_training_token_ids`."""


def create_layout(prompt: PromptTokenizer, stream_frames: int | None) -> SequenceLayout:
    fixed_text = prompt.prefix_ids, prompt.frame_marker_ids, prompt.max_suffix_length
    if stream_frames is None:
        return WindowLayout(*fixed_text)
    return StreamLayout(*fixed_text, tuple(prompt.codec.get_query_token_ids()), stream_frames)
