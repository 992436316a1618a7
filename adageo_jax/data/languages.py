"""Filters a split's episodes by the language of their instructions."""

import logging
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeVar

from adageo_jax.core.errors import InputError

logger = logging.getLogger(__name__)

ENGLISH, ALL_LANGUAGES = ("en",), ("all",)
_RXR_ONLY_LANGUAGES = {"en-in", "hi", "hi-in", "te", "te-in"}

Episode = TypeVar("Episode")


def parse_list(text: str) -> tuple[str, ...]:
    """Accepts commas or spaces as separators: "en,hi" or "en hi"."""
    return tuple(text.replace(",", " ").split())


def filter_by_language(
    languages: Sequence[str],
    episodes: list[Episode],
    split: str,
    get_language: Callable[[Episode], str | None] = attrgetter("instruction.language"),
) -> list[Episode]:
    """`en` matches `en-IN` and `en-US`, and `all` every tag. R2R has no tags, and is English."""
    requested_tags = {language.lower() for language in languages}
    tags = [get_language(episode) or "en-US" for episode in episodes]
    aliases = {tag: {tag.lower(), tag.lower().partition("-")[0], "all"} for tag in set(tags)}
    bad_tags = requested_tags.difference(*aliases.values())
    if bad_tags != requested_tags and not get_language(episodes[0]):
        bad_tags -= _RXR_ONLY_LANGUAGES  # so that one --languages list works for R2R and RxR
    if bad_tags or not requested_tags:
        raise InputError(
            f"split {split!r} has no instructions in {', '.join(sorted(bad_tags)) or 'nothing'}; "
            f"its languages are {', '.join(sorted(aliases))}"
        )
    excluded = sorted(tag for tag in aliases if not aliases[tag] & requested_tags)
    matches = [episode for episode, tag in zip(episodes, tags, strict=True) if tag not in excluded]
    if excluded_count := len(episodes) - len(matches):
        logger.info("leaving out %d episodes in %s", excluded_count, ", ".join(excluded))
    return matches
