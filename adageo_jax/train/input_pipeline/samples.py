"""An epoch's samples: steps of routes, each with the instructions that share its window."""

import bisect
import itertools
import random
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.sequence.action_codec import NO_LABEL
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.sequence.window import select_window_frames
from adageo_jax.train.config import TrainingConfig

_MIRRORED_ACTIONS: dict[int, int] = {
    Action.TURN_LEFT: Action.TURN_RIGHT,
    Action.TURN_RIGHT: Action.TURN_LEFT,
}
_MIRRORED_WORDS = {"left": "right", "right": "left", "Left": "Right", "Right": "Left"}


class WindowSample(NamedTuple):
    dataset: Trajectories
    route_index: int
    step_indices: Sequence[int]
    is_mirrored: bool
    actions: Sequence[int]
    suffixes: Sequence[Int[np.ndarray, " tokens"]]


class EpochSamples:
    """A grain source over one dataset: every labeled step with every instruction."""

    def __init__(
        self, dataset: Trajectories, prompt: PromptTokenizer, training: TrainingConfig
    ) -> None:
        self._dataset, self._prompt, self._training = dataset, prompt, training
        if not any(route.label_count for route in dataset.routes):
            raise InputError(f"{dataset.directory} has no routes with labels")
        self._suffixes = []  # indexed by route, then by `is_mirrored`, then by instruction
        for route in dataset.routes:
            variants = [route.instructions, map(swap_left_right, route.instructions)]
            try:
                self._suffixes.append([*map(self._tokenize, variants[: 1 + training.aids.mirror])])
            except InputError as error:
                raise InputError(f"{dataset.directory}, route {route.name}: {error}") from None
        self._labels = [self._create_labels(route.actions) for route in dataset.routes]
        self._repeats = [self._count_repeats(labels) for labels in self._labels]
        self._groups = [  # groups of instructions that share windows
            (route_index, first_instruction)
            for route_index, route in enumerate(dataset.routes)
            if route.label_count
            for first_instruction in range(0, len(route.instructions), training.instructions)
        ]
        sizes = (int(self._repeats[route_index].sum()) for route_index, _ in self._groups)
        self._group_offsets = list(itertools.accumulate(sizes, initial=0))

    def __len__(self) -> int:
        return self._group_offsets[-1]

    def __getitem__(self, index: int) -> WindowSample:
        group_index = bisect.bisect_right(self._group_offsets, index) - 1
        route_index, _ = self._groups[group_index]
        offset = index - self._group_offsets[group_index]
        step_index = int(self._repeats[route_index].cumsum().searchsorted(offset, "right"))
        return self._create_sample(index, group_index, select_window_frames(step_index))

    def _create_sample(self, index: int, group_index: int, steps: Sequence[int]) -> WindowSample:
        training, (route_index, first) = self._training, self._groups[group_index]
        flip = training.aids.mirror and random.Random(index << 32 | training.seed).random() < 0.5
        suffixes = self._suffixes[route_index][flip][first : first + training.instructions]
        actions = [self._labels[route_index][step] for step in steps]
        if flip:
            actions = [_MIRRORED_ACTIONS.get(action, action) for action in actions]
        return WindowSample(self._dataset, route_index, steps, flip, actions, suffixes)

    def _tokenize(self, texts: Iterable[str]) -> list[Int[np.ndarray, " tokens"]]:
        instructions = map(self._prompt.tokenize_instruction, texts)
        return [np.array(instruction.suffix_ids, np.int32) for instruction in instructions]

    def _create_labels(self, actions: tuple[Action | None, ...]) -> list[int]:
        """Labels `aids.early_stops` extra steps STOP, since the exact stop is hard to predict."""
        early_count = min(self._training.aids.early_stops, len(actions) - 1)
        first_stop = len(actions) - 1 - early_count if actions[-1] == Action.STOP else len(actions)
        return [
            NO_LABEL if action is None else action if step < first_stop else Action.STOP
            for step, action in enumerate(actions)
        ]

    def _count_repeats(self, actions: Sequence[int]) -> Int[np.ndarray, " steps"]:
        """Inflection weighting: a step whose action differs from the previous one is repeated."""
        labels = np.array(actions)
        is_inflection = np.diff(labels, prepend=NO_LABEL) != 0
        repeats = np.where(is_inflection, self._training.aids.inflection_repeats, 1)
        return (repeats * (labels != NO_LABEL)).astype(np.int32)


def swap_left_right(instruction: str) -> str:
    return re.sub(r"\w+", lambda word: _MIRRORED_WORDS.get(word[0], word[0]), instruction)
