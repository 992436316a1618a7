"""A word-level tokenizer, for a model that trains from scratch."""

import re
from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from adageo_jax.core.actions import Action
from adageo_jax.sequence import prompt

MAX_WORD_COUNT = 8000
CONTROL_TOKENS = [*prompt.MARKERS, "<|image_pad|>", "<|video_pad|>", "<|endoftext|>"]
_WORD = r"_[A-Z]+| ?[\p{L}\p{M}]+|\S|\s"


def build_word_tokenizer(instructions: Iterable[str], phrases: Iterable[str] = ()) -> str:
    """Returns tokenizer JSON: one token per phrase or fixed prompt part, bytes for rare words."""
    texts = prompt.PROMPT_PREFIX, prompt.PROMPT_SUFFIX, prompt.GENERATION_PROMPT, prompt.ANSWER_END
    parts = re.split(r"<\|\w+\|>|\{\}", "{}".join(texts))
    fixed_parts = _sort_longest_first(part.rstrip(" ") for part in parts)
    patterns = [*map(re.escape, fixed_parts)]
    patterns += [rf"(?i: ?{re.escape(phrase)}\b)" for phrase in _sort_longest_first(phrases)]
    word_splitter = pre_tokenizers.Split(Regex("|".join([*patterns, _WORD])), "isolated")
    byte_encoder = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splitter = pre_tokenizers.Sequence([word_splitter, byte_encoder])

    def split_words(texts: Iterable[str]) -> list[str]:
        return [word for text in texts for word, _ in splitter.pre_tokenize_str(text)]

    # An instruction follows a space in the prompt, and is also tokenized alone.
    counts = Counter(split_words(form for text in instructions for form in (text, f" {text}")))
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += split_words([*fixed_parts, *(action.name for action in Action)])
    tokens += [word for word, _ in counts.most_common(MAX_WORD_COUNT)]
    ids = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.BPE(ids, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    return tokenizer.to_str()


def _sort_longest_first(texts: Iterable[str]) -> list[str]:
    return sorted(set(texts) - {""}, key=lambda text: (-len(text), text))
