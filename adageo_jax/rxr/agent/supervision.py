"""Attention supervision targets, from pose traces."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from adageo_jax.core.errors import InputError
from adageo_jax.rxr.agent.config import Experiment
from adageo_jax.rxr.files import list_archives
from adageo_jax.rxr.grounding import compute_panorama_masks, compute_view_weights
from adageo_jax.rxr.predictions import GraphTrajectory
from adageo_jax.rxr.traces import read_trace
from adageo_jax.rxr.views import VIEW_COUNT

logger = logging.getLogger(__name__)

_VALIDATED_TRACE_COUNT = 8
BatchMask = Bool[np.ndarray, "steps batch items"]  # the items are the 36 views, or the tokens


class Example(NamedTuple):
    trajectory: GraphTrajectory  # the guide's or a follower's path
    trace_name: str
    is_original: bool  # false for a translation, whose tokens do not match the trace's text mask


class AttentionTargets:
    """Builds attention targets from pose traces, which R2R and a few RxR examples lack."""

    def __init__(
        self, directory: Path, examples: Sequence[Example], experiment: Experiment
    ) -> None:
        self._files, self._experiment = list_archives(directory), experiment
        self._read_cached = functools.cache(self._read_masks)
        supervised = [example for example in examples if example.trace_name in self._files]
        self.paths = [self._files[example.trace_name] for example in supervised]
        name = examples[0].trace_name
        if not supervised:
            raise InputError(f"{directory} has none of the examples' pose traces, such as {name}")
        logger.info("%d of %d examples have a pose trace", len(supervised), len(examples))
        texts = (self._get_masks(example)[1] for example in supervised[:_VALIDATED_TRACE_COUNT])
        if experiment.train.text_attention and all(text is None for text in texts):
            raise InputError(
                "train.text_attention needs a text_mask with one row per step of the path; "
                f"traces such as {supervised[0].trace_name} have none"
            )

    def create_batch(
        self, examples: Sequence[Example], token_mask: Bool[np.ndarray, "any tokens"]
    ) -> tuple[BatchMask | None, BatchMask | None]:
        training, max_steps = self._experiment.train, self._experiment.agent.max_steps
        view_masks = np.zeros((max_steps, len(examples), VIEW_COUNT), bool)
        text_masks = np.zeros((max_steps, len(examples), token_mask.shape[1]), bool)
        for row, example in enumerate(examples):
            if example.trace_name not in self._files:
                continue
            views, text = self._get_masks(example)
            view_masks[: len(views), row] = views[:max_steps]
            if example.is_original and text is not None:
                text = text[:max_steps, : token_mask.shape[1]]
                if text.shape[1] == token_mask[row].sum():
                    text_masks[: len(text), row, : text.shape[1]] = text
        return (
            view_masks if training.view_attention else None,
            text_masks if training.text_attention else None,
        )

    def _get_masks(self, example: Example) -> tuple[np.ndarray, np.ndarray | None]:
        _, graph, path = example.trajectory
        return self._read_cached(example.trace_name, tuple(graph.names[node] for node in path))

    def _read_masks(
        self, name: str, path: tuple[str, ...]
    ) -> tuple[Bool[np.ndarray, "steps 36"], Bool[np.ndarray, "steps tokens"] | None]:
        trace = read_trace(self._files[name])
        panoramas, text = trace.image_mask, trace.text_mask
        if panoramas is None or len(panoramas) != len(path):
            panoramas = compute_panorama_masks(trace, path)
        if not self._experiment.train.text_attention or text is None or len(text) != len(path):
            text = None
        return compute_view_weights(panoramas) > 0, text
