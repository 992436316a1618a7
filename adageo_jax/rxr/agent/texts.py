"""The agent's text input: precomputed features, word ids, or a single placeholder token."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
from tokenizers import normalizers, pre_tokenizers

from adageo_jax.rxr.agent.model import AgentMetadata, TextBatch
from adageo_jax.rxr.annotations import Guide
from adageo_jax.rxr.features import find_text_feature_files, read_text_features

logger = logging.getLogger(__name__)

MAX_WORD_COUNT = 100_000
MIN_WORD_FREQUENCY = 2  # rarer words train the embedding for unknown words
_NORMALIZER = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
_SPLITTER = pre_tokenizers.BertPreTokenizer()


def split_words(instruction: str) -> list[str]:
    """Splits at whitespace and punctuation, but not at Hindi and Telugu vowel signs."""
    return [word for word, _ in _SPLITTER.pre_tokenize_str(_NORMALIZER.normalize_str(instruction))]


def build_vocabulary(instructions: Iterable[str]) -> tuple[str, ...]:
    counts = Counter(word for text in set(instructions) for word in split_words(text))
    frequent_words = sorted(word for word, count in counts.items() if count >= MIN_WORD_FREQUENCY)
    return tuple(sorted(frequent_words, key=lambda word: -counts[word])[:MAX_WORD_COUNT])


class TextBatcher:
    """Pads every batch to the same length, to avoid recompilation."""

    def __init__(
        self, metadata: AgentMetadata, guides: Sequence[Guide], features: Path | None
    ) -> None:
        self._width, max_tokens = metadata.text_width, metadata.config.max_tokens
        self._files: list[Path] = []  # read lazily, since RxR's text features are 142 GB
        self._ids: list[np.ndarray] = []
        if metadata.config.text == "features" and features:
            self._files, self.length = find_text_feature_files(features, guides), max_tokens
            return
        ids = {word: index for index, word in enumerate(metadata.words, 1)}
        uses_words = metadata.config.text == "words"
        for guide in guides:
            words = split_words(guide.instruction) if uses_words else []
            self._ids.append(np.array([ids.get(word, 0) for word in words] or [0], np.int32))
        self.length = min(max_tokens, max(map(len, self._ids)))
        if count := sum(len(tokens) > max_tokens for tokens in self._ids):
            logger.info("%d instructions are truncated to agent.max_tokens=%d", count, max_tokens)

    def create_batch(self, indices: Sequence[int]) -> TextBatch:
        rows = [self._load_tokens(index)[: self.length] for index in indices]
        tokens = np.zeros((len(rows), self.length, *rows[0].shape[1:]), rows[0].dtype)
        for padded_row, row in zip(tokens, rows, strict=True):
            padded_row[: len(row)] = row
        mask = np.arange(self.length) < np.array([[len(row)] for row in rows])
        return TextBatch(*jax.device_put((tokens, mask)))

    def _load_tokens(self, index: int) -> np.ndarray:
        if self._files:
            features = read_text_features(self._files[index], self._width)
            return features.astype(np.float32, copy=False)
        return self._ids[index]
