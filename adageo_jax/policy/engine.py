"""The state shared by a policy's episodes: parameters, vocabulary tables and compiled steps."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import softmax

from adageo_jax.core.errors import InputError, RunError
from adageo_jax.memory import segments
from adageo_jax.policy import images, memory_usage
from adageo_jax.policy.checkpoint import CheckpointMetadata
from adageo_jax.policy.compilation import compile_episode
from adageo_jax.policy.frame_grid import compute_frame_grid
from adageo_jax.policy.results import ActionProbabilityMass
from adageo_jax.policy.state import PromptInputs, StepConfig, StepParams
from adageo_jax.policy.step import normalize_answer
from adageo_jax.sequence.layout import create_layout
from adageo_jax.sequence.prompt import MAX_SEGMENTS, PromptTokenizer, TokenizedInstruction
from adageo_jax.sequence.tokens import TEXT_CHUNK_SIZE, TextChunk, split_text_chunks
from adageo_jax.settings import Settings

PLACEHOLDER_INSTRUCTION = "."  # the instruction of an unused slot
_HEAD_CHUNK_ROWS = 2**14  # output-head rows cast to float32 at once


class Engine:
    def __init__(
        self,
        params: StepParams,
        vocabulary_tables: tuple[np.ndarray, np.ndarray],
        prompt: PromptTokenizer,
        metadata: CheckpointMetadata,
        settings: Settings,
    ) -> None:
        self.params, self.prompt, self.metadata, self.settings = params, prompt, metadata, settings
        self.layout = create_layout(prompt, metadata.stream_frames)
        # Serializes step dispatch across threads, so that steps complete in order and one
        # episode's rendering overlaps another's computation.
        self.dispatch_lock = threading.Lock()
        self._embedding, self._head = vocabulary_tables
        self._compiled_keys: set[object] = set()
        self._configs: dict[StepConfig, StepConfig] = {}

    def create_config(
        self, frame_shape: tuple[int, ...] | None = None, max_instruction_length: int | None = None
    ) -> StepConfig:
        """Creates the config for unscaled frames of `frame_shape`, by default the camera's.

        `max_instruction_length` shrinks the caches, which by default fit any valid instruction.
        """
        camera, metadata = self.settings.camera, self.metadata
        blank_frame = np.zeros(frame_shape or (camera.height, camera.width, 3), np.uint8)
        height, width, _ = images.clamp_image_size(blank_frame, metadata.settings.camera).shape
        grid = compute_frame_grid(height, width, metadata, self.settings.min_pixels)
        layout: Any = self.layout
        if max_instruction_length:
            layout = dataclasses.replace(layout, max_instruction_length=max_instruction_length)
        config = StepConfig(metadata.model, self.settings, grid, layout, self.prompt.codec)
        # Interns the config: jit compares by identity in O(1), but by equality field by field.
        return self._configs.setdefault(config, config)

    def compile_steps(self, config: StepConfig, frames_shape: tuple[int, ...]) -> None:
        with self.dispatch_lock:
            if (key := (config.layout, frames_shape)) not in self._compiled_keys:
                compile_episode(self.params, config, frames_shape)
                self._compiled_keys.add(key)

    def find_max_instruction_length(self, instructions: Iterable[str]) -> int:
        """Invalid instructions are skipped, since each fails only its own episode."""
        max_length = 1
        for text in {PLACEHOLDER_INSTRUCTION, *instructions}:
            with contextlib.suppress(InputError):
                instruction = self.prompt.tokenize_instruction(text)
                max_length = max(max_length, get_instruction_length(instruction))
        return max_length

    def estimate_episode_bytes(self) -> int:
        """One episode's maximum state and activations, with frames from the camera."""
        slot = memory_usage.estimate_slot_bytes(self.create_config())
        return slot.state + slot.activations

    def estimate_max_batch_size(
        self, max_instruction_length: int, batch_count: int, replica_count: int
    ) -> int:
        """The largest batch size that raises throughput and fits `batch_count` times in memory."""
        config = self.create_config(None, max_instruction_length)
        if config.has_growing_cache or self.settings.memory.plugins:
            return 1  # a batch would recompile as it grows, and plug-ins may not support `vmap`
        slot_capacity = memory_usage.find_limiting_pool(config, replica_count).slot_capacity
        efficient_size = memory_usage.estimate_efficient_batch_size(self.params, config)
        return min(efficient_size, slot_capacity // batch_count)

    def replace_parameters(
        self, params: StepParams, vocabulary_tables: tuple[np.ndarray, np.ndarray]
    ) -> None:
        with self.dispatch_lock:
            self.params, (self._embedding, self._head) = params, vocabulary_tables

    def create_prompt_inputs(self, instruction: TokenizedInstruction) -> PromptInputs:
        prefix_ids, _ = self.layout.split_prompt(instruction)
        directions = None
        if self.params.geometry:
            spans, token_embeddings = instruction.segment_spans, self._embedding[instruction.ids]
            members = segments.assign_segment_tokens(spans, instruction.token_spans)
            embeddings = segments.compute_segment_embeddings(members, token_embeddings)
            directions = segments.compute_segment_directions(embeddings)
            padding_count = MAX_SEGMENTS - len(members)  # so that no shape depends on the text
            directions = np.pad(directions, [(0, padding_count), (0, 0)], "edge")[None]
        prefix = self._embed_texts([prefix_ids], TEXT_CHUNK_SIZE)
        return PromptInputs(prefix, np.array([len(prefix_ids)], np.int32), directions)

    def embed_suffixes(self, instructions: Sequence[TokenizedInstruction]) -> list[TextChunk]:
        suffixes = [self.layout.split_prompt(instruction)[1] for instruction in instructions]
        return self._embed_texts(suffixes, self.layout.suffix_chunk_size)

    def compute_action_mass(
        self, answer_hidden: Float[Array, "batch answer width"], slot_index: int
    ) -> ActionProbabilityMass:
        """Computes the full-vocabulary softmax on the host, which stores the output head."""
        hidden = np.asarray(normalize_answer(self.params.final_norm, answer_hidden))[slot_index]
        chunks = np.split(self._head, range(_HEAD_CHUNK_ROWS, len(self._head), _HEAD_CHUNK_ROWS))
        logits = np.concatenate([chunk.astype(np.float32) @ hidden.T for chunk in chunks]).T
        probabilities, codec = softmax(logits.astype(np.float64), axis=1), self.prompt.codec
        total = codec.sum_action_probabilities(probabilities[codec.get_logit_indices()])
        first_token = self.prompt.get_token_text(int(probabilities[0].argmax()))
        return ActionProbabilityMass(total, first_token or "")

    def _embed_texts(self, texts: Sequence[Sequence[int]], chunk_size: int) -> list[TextChunk]:
        """Embeds one text per slot, and returns batched chunks on the device."""
        slot_chunks = [split_text_chunks(token_ids, chunk_size) for token_ids in texts]
        shape = max(map(len, slot_chunks)), len(texts)
        token_ids, lengths = np.zeros((*shape, chunk_size), np.int32), np.zeros(shape, np.int32)
        for slot_index, chunks in enumerate(slot_chunks):
            for chunk_index, chunk in enumerate(chunks):
                token_ids[chunk_index, slot_index, : len(chunk)] = chunk
                lengths[chunk_index, slot_index] = len(chunk)
        embeddings = self._embedding[token_ids].astype(jnp.dtype(self.settings.dtype))
        offsets = lengths.cumsum(axis=0, dtype=np.int32) - lengths
        arrays = jax.device_put(list(zip(embeddings, offsets, lengths, strict=True)))
        return [TextChunk(*chunk) for chunk in arrays]


def get_instruction_length(instruction: TokenizedInstruction) -> int:
    """The instruction's row count in the decoder's KV cache, or its segment count if larger."""
    return max(len(instruction.suffix_ids), len(instruction.segment_spans))


@contextlib.contextmanager
def use_device_context(
    advice: str = "dtype=bfloat16, a smaller memory.budget or fewer episodes at once",
) -> Iterator[None]:
    """Disables x64 mode, and converts a device out-of-memory error to a `RunError`."""
    try:
        with jax.enable_x64(False):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).splitlines()[0]
        raise RunError(f"the device is out of memory; try {advice} ({cause})") from None
