"""Assigns timestamps to a transcript's words by aligning it with speech recognition output."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from adageo_jax.core.errors import InputError
from adageo_jax.eval.dtw import find_alignment
from adageo_jax.rxr.annotations import TimedWord

MAX_WORD_COUNT = 2000  # per sequence; alignment time is the product of the two lengths
_SPECIAL_TOKENS = ("[CLS]", "[SEP]")  # BERT's; they are not spoken
_PAIR_COST = 1e-3  # added to every pair, so that repeated words align one to one


def align_words(words: Sequence[str], recognised: Sequence[TimedWord]) -> list[TimedWord]:
    """Gives each of `words` the timestamps of its dynamic time warping matches in `recognised`."""
    if not (0 < len(words) <= MAX_WORD_COUNT and 0 < len(recognised) <= MAX_WORD_COUNT):
        raise InputError(
            f"cannot align {len(words):,} words with {len(recognised):,}; "
            f"each sequence needs 1 to {MAX_WORD_COUNT:,}"
        )
    queries = [_normalize_word(word) for word in words]
    candidates = [_normalize_word(timed_word.word) for timed_word in recognised]
    costs = cdist(queries, candidates, scorer=Levenshtein.normalized_distance, dtype=np.float64)
    matches = defaultdict(list)
    for word_index, recognised_index in find_alignment(costs + _PAIR_COST):
        matches[word_index].append(recognised[recognised_index])
    aligned_words = []
    for index, word in enumerate(words):
        starts = [match.start_time for match in matches[index] if match.start_time is not None]
        ends = [match.end_time for match in matches[index] if match.end_time is not None]
        start_time, end_time = min(starts, default=None), max(ends, default=None)
        aligned_words.append(TimedWord(word=word, start_time=start_time, end_time=end_time))
    return aligned_words


def compute_start_times(words: Sequence[TimedWord]) -> Float[np.ndarray, " words"]:
    """Returns non-decreasing times. An untimed word starts when the previous word ends."""
    starts, current_time = [], 0.0
    for word in words:
        starts.append(current_time if word.start_time is None else word.start_time)
        current_time = starts[-1] if word.end_time is None else word.end_time
    return np.maximum.accumulate(starts)


def assign_token_times(tokens: Sequence[str], words: Sequence[TimedWord]) -> list[TimedWord]:
    """Gives each BERT subword its word's timestamps. Punctuation joins the previous word."""
    groups: list[list[str]] = []
    group_texts: list[str] = []
    for token in tokens:
        letters = "" if token in _SPECIAL_TOKENS else _normalize_word(token)
        if not groups or (letters and group_texts[-1] and not token.startswith("##")):
            groups.append([])
            group_texts.append("")
        groups[-1].append(token)
        group_texts[-1] += letters
    return [
        word.model_copy(update={"word": token})
        for word, group in zip(align_words(group_texts, words), groups, strict=True)
        for token in group
    ]


def _normalize_word(word: str) -> str:
    """Keeps only letters, digits and combining marks (Hindi and Telugu vowel signs)."""
    letters = unicodedata.normalize("NFC", word.casefold())
    return "".join(letter for letter in letters if unicodedata.category(letter)[0] in "LMN")
