"""The stream layout's input pipeline.

A step is `batch_size` complete episodes, so no state is carried between steps. Its episodes are
assigned to slots, longest first, and each microbatch takes one chunk from every slot.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from adageo_jax.core.errors import InputError
from adageo_jax.memory.segments import assign_segment_tokens
from adageo_jax.models.config import NavigatorConfig
from adageo_jax.models.patches import PatchGrid
from adageo_jax.policy.frame_grid import compute_frame_grid
from adageo_jax.sequence.action_codec import NO_LABEL
from adageo_jax.sequence.layout import SequenceLayout, create_layout
from adageo_jax.sequence.prompt import PromptTokenizer, TokenizedInstruction
from adageo_jax.train.input_pipeline.batch import Pixels, select_bucket_length
from adageo_jax.train.input_pipeline.samples import EpochSamples, WindowSample, swap_left_right
from adageo_jax.train.input_pipeline.window import MicrobatchSplit, WindowPipeline

_PREFETCH_STEP_COUNT = 64  # steps are scheduled and prefetched in groups of this size


class Chunk(NamedTuple):
    """Each slot's next frames, which may end in padding. An idle slot has no labels."""

    pixels: Pixels  # [slots, frames]
    start_step: Int[ArrayLike, " slots"]  # the first frame's step index; 0 starts an episode
    actions: Int[ArrayLike, "slots frames"]
    labels: Int[ArrayLike, "slots frames answer"]  # from `ActionCodec.encode_actions`
    label_weights: Float[ArrayLike, "slots frames 1"]
    text_ids: Int[ArrayLike, "slots prefix+tokens"]
    text_length: Int[ArrayLike, " slots"]
    instruction_ids: Int[ArrayLike, "slots tokens"]  # without the prompt, for the relevance signal
    segment_mask: Bool[ArrayLike, "slots segments=tokens tokens"]

    @property
    def target_actions(self) -> Int[ArrayLike, "slots frames"]:
        return self.actions


class EpisodeSegment(NamedTuple):
    instruction: TokenizedInstruction
    start_step: int
    frames: Sequence[Pixels]
    actions: Sequence[int]
    label_weights: Sequence[float]


def get_text_capacity(instruction: TokenizedInstruction) -> int:
    return max(len(instruction.suffix_ids), len(instruction.ids), len(instruction.segment_spans))


def create_empty_chunk(
    model: NavigatorConfig, prompt: PromptTokenizer, grid: PatchGrid, shape: tuple[int, int, int]
) -> Chunk:
    slot_count, frame_count, token_count = shape
    answer_length = 1 + len(prompt.codec.get_query_token_ids())
    return Chunk(
        Pixels.create_zeros(model, grid, slot_count, frame_count),
        start_step=np.zeros(slot_count, np.int32),
        actions=np.full((slot_count, frame_count), NO_LABEL, np.int32),
        labels=np.full((slot_count, frame_count, answer_length), NO_LABEL, np.int32),
        label_weights=np.zeros((slot_count, frame_count, 1), np.float32),
        text_ids=np.zeros((slot_count, len(prompt.prefix_ids) + token_count), np.int32),
        text_length=np.ones(slot_count, np.int32),
        instruction_ids=np.zeros((slot_count, token_count), np.int32),
        segment_mask=np.zeros((slot_count, token_count, token_count), bool),
    )


def fill_chunk(
    empty_chunk: Chunk,
    segments: Sequence[EpisodeSegment | None],
    prompt: PromptTokenizer,
    layout: SequenceLayout,
) -> Chunk:
    chunk: Any = empty_chunk
    for slot, segment in enumerate(segments):
        if segment is None:
            continue
        instruction, count = segment.instruction, len(segment.frames)
        chunk.pixels.write_row(slot, segment.frames)
        chunk.start_step[slot] = segment.start_step
        chunk.actions[slot, :count] = segment.actions
        chunk.labels[slot, :count] = prompt.codec.encode_actions(np.array(segment.actions)[:, None])
        chunk.label_weights[slot, :count, 0] = segment.label_weights
        text_ids, _ = layout.split_prompt(instruction)
        chunk.text_ids[slot, : len(text_ids)], chunk.text_length[slot] = text_ids, len(text_ids)
        chunk.instruction_ids[slot, : len(instruction.ids)] = instruction.ids
        mask = assign_segment_tokens(instruction.segment_spans, instruction.token_spans)
        chunk.segment_mask[slot, : len(mask), : len(instruction.ids)] = mask
    return chunk


class EpisodeSample(NamedTuple):
    window: WindowSample  # covers every step of the route
    instruction: TokenizedInstruction
    label_weights: Sequence[float]


class SlotCursor(NamedTuple):
    episode: EpisodeSample
    start_step: int


class EpochEpisodes(EpochSamples):
    """A grain source over one dataset: every labeled route with every instruction."""

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> Any:
        route_index, instruction_index = self._groups[index]
        route = self._dataset.routes[route_index]
        window = self._create_sample(index, index, range(len(route.actions)))
        text = route.instructions[instruction_index]
        text = swap_left_right(text) if window.is_mirrored else text
        label_weights = self._repeats[route_index].tolist()
        return EpisodeSample(window, self._prompt.tokenize_instruction(text), label_weights)


class StreamPipeline(WindowPipeline):
    source_class = EpochEpisodes

    def __post_init__(self) -> None:
        max_steps = self.metadata.settings.max_steps
        for dataset in self.datasets:
            longest = max(dataset.routes, key=lambda route: len(route.actions))
            if len(longest.actions) > max_steps:
                raise InputError(
                    f"{dataset.directory}, route {longest.name}, has {len(longest.actions)} steps; "
                    f"raise max_steps from {max_steps} to train on all of it"
                )
        super().__post_init__()
        self.get_schedule = functools.lru_cache(2 * _PREFETCH_STEP_COUNT)(self._schedule_step)

    def count_microbatches(self, step_index: int, split: MicrobatchSplit) -> int:
        return len(self.get_schedule(step_index, split))

    def iterate_microbatches(
        self, step_indices: range, split: MicrobatchSplit, host_index: int = 0, host_count: int = 1
    ) -> Iterator[Any]:
        load_chunk = functools.partial(self._load_chunk, slice(host_index, None, host_count))
        for start in range(0, len(step_indices), _PREFETCH_STEP_COUNT):
            group = step_indices[start : start + _PREFETCH_STEP_COUNT]
            schedule = [cursors for index in group for cursors in self.get_schedule(index, split)]
            yield from self._prefetch(schedule, load_chunk)

    def _schedule_step(self, step_index: int, split: MicrobatchSplit) -> list[Sequence[Any]]:
        """For each microbatch of the step, every slot's `SlotCursor`, or None if it is idle."""
        slot_count = self.training.batch_size // split.microbatch_count
        slots: list[list[SlotCursor]] = [[] for _ in range(slot_count)]
        episodes = self._get_step_samples(step_index)
        for episode in sorted(episodes, key=lambda episode: -len(episode.label_weights)):
            start_steps = range(0, len(episode.label_weights), self.training.stream.chunk)
            min(slots, key=len).extend(SlotCursor(episode, step) for step in start_steps)
        return list(itertools.zip_longest(*slots))

    def _load_chunk(self, shard: slice, cursors: Sequence[SlotCursor | None]) -> Chunk:
        training, camera = self.training, self.metadata.settings.camera
        length = max(get_text_capacity(cursor.episode.instruction) for cursor in cursors if cursor)
        segments = [self._load_segment(*cursor) if cursor else None for cursor in cursors[shard]]
        grid = compute_frame_grid(camera.height, camera.width, self.metadata)
        shape = len(segments), training.stream.chunk, select_bucket_length(length, training.buckets)
        chunk = create_empty_chunk(self.metadata.model, self.prompt, grid, shape)
        layout = create_layout(self.prompt, training.stream_frames)
        return fill_chunk(chunk, segments, self.prompt, layout)

    def _load_segment(self, episode: EpisodeSample, start_step: int) -> EpisodeSegment:
        steps, window = slice(start_step, start_step + self.training.stream.chunk), episode.window
        frames = self._load_frames(window._replace(step_indices=window.step_indices[steps]))
        actions, label_weights = window.actions[steps], episode.label_weights[steps]
        return EpisodeSegment(episode.instruction, start_step, frames, actions, label_weights)
