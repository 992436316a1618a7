"""Splits an instruction into segments, and computes a direction embedding for each."""

import re
from typing import TypeVar

import numpy as np
from jaxtyping import Array, Bool, Float, Int

Values = TypeVar("Values", np.ndarray, Array)  # inference keeps the embedding table on the host

_VERBS = (
    "approach|continue|cross|enter|exit|face|follow|go|head|leave|move|pass|proceed|step|stop|"
    "take|turn|veer|walk"
)
_AFTER_PUNCTUATION = re.compile(r"[.,;:]\s*+(?=\S)")
_CONNECTIVE = re.compile(
    rf"\b(?:and\s+then|after\s+that|then|next(?!\s+to\b)|and(?=\s+(?:{_VERBS})\b))\b", re.IGNORECASE
)


def find_segment_spans(instruction: str) -> Int[np.ndarray, "segments 2"]:
    """Returns the start and end character offset of each segment."""
    starts = sorted(
        {0}
        | {match.end() for match in _AFTER_PUNCTUATION.finditer(instruction)}
        | {match.start() for match in _CONNECTIVE.finditer(instruction)}
    )
    spans = zip(starts, [*starts[1:], len(instruction)], strict=True)
    return np.array([(start, end) for start, end in spans if instruction[start:end].strip()])


def assign_segment_tokens(
    spans: Int[np.ndarray, "segments 2"], token_spans: Int[np.ndarray, "tokens 2"]
) -> Bool[np.ndarray, "segments tokens"]:
    """Assigns each token by maximum overlap. An empty segment gets every overlapping token."""
    starts, ends = spans.T[..., None]
    token_starts, token_ends = token_spans.T
    overlap = np.minimum(ends, token_ends) - np.maximum(starts, token_starts)
    nearest_segment = np.abs(starts - token_ends).argmin(axis=0)
    segment_indices = np.where(overlap.max(axis=0) > 0, overlap.argmax(axis=0), nearest_segment)
    membership_mask = segment_indices == np.arange(len(spans))[:, None]
    return np.where(membership_mask.any(axis=1, keepdims=True), membership_mask, overlap > 0)


def compute_segment_embeddings(
    membership_mask: Bool[Values, "segments tokens"], embeddings: Float[Values, "tokens width"]
) -> Float[Values, "segments width"]:
    """Each segment's L2-normalized mean embedding, or zeros for a segment without tokens."""
    return _normalize_l2(membership_mask.astype(np.float32) @ embeddings.astype(np.float32))


def compute_segment_directions(
    embeddings: Float[Values, "segments width"],
) -> Float[Values, "_ width"]:
    """Mean-centred unit embeddings. Padding repeats the first row, which preserves maxima."""
    valid_mask = embeddings.any(axis=1, keepdims=True)
    count = valid_mask.sum(dtype=np.float32).clip(1)
    directions = _normalize_l2(embeddings - (count > 1) * embeddings.sum(axis=0) / count)
    return valid_mask * directions + ~valid_mask * directions[:1]


def _normalize_l2(x: Values) -> Values:
    return x / ((x * x).sum(axis=-1, keepdims=True) ** 0.5).clip(1e-12)
