"""Generates instructions for a route. The templates were written by a language model."""

from __future__ import annotations

import dataclasses
import itertools
from typing import TYPE_CHECKING

import numpy as np

from adageo_jax.sim.houses.catalogue import COLOURS, FURNITURE, ROOM_KINDS

if TYPE_CHECKING:  # the demo's configs import this module, and must not import SciPy
    from adageo_jax.sim.houses.routes import Route

MENTION_PROBABILITY = 0.6  # probability that an instruction mentions a passed landmark


@dataclasses.dataclass(frozen=True)
class Phrasebook:
    turn_phrases: dict[str, list[str]]
    passing_templates: list[str]  # formatted with a landmark and its side
    entry_templates: list[str]
    stop_templates: list[str]
    start_templates: list[str]
    connectives: list[str]
    sentence_template: str  # formatted with the clauses for one room, and their goal
    translations: dict[str, str] | None = None  # a furniture name may have a colour placeholder

    def choose_phrase(self, templates: list[str], rng: np.random.Generator, *english: str) -> str:
        return templates[rng.integers(len(templates))].format(*map(self._translate, english))

    def _translate(self, english: str) -> str:
        if self.translations is None:
            return english
        colour, _, item = english.partition(" ")
        if colour in COLOURS:
            return self.translations[item].format(self.translations[colour])
        return self.translations[english]


ENGLISH = Phrasebook(
    turn_phrases={
        "straight": ["go straight", "walk straight ahead", "head straight on"],
        "left": ["turn left", "go left", "take a left"],
        "right": ["turn right", "go right", "take a right"],
        "around": ["turn around", "turn all the way around"],
    },
    passing_templates=[
        "pass the {} on your {}",
        "walk past the {} on your {}",
        "go by the {} on the {}",
    ],
    entry_templates=["enter the {}", "walk into the {}", "go through the door into the {}"],
    stop_templates=["stop next to the {}", "wait by the {}", "stop beside the {}"],
    start_templates=["", "", "in the {}, ", "from the {}, "],
    connectives=["", "", "then ", "once inside, "],
    sentence_template="{} and {}.",
)


def generate_instructions(
    route: Route, count: int, rng: np.random.Generator, phrasebook: Phrasebook = ENGLISH
) -> list[str]:
    """Returns `count` distinct instructions for `route`, with one sentence per room."""
    texts: dict[str, None] = {}
    while len(texts) < count:
        choose_phrase, next_legs = phrasebook.choose_phrase, route.legs[1:]
        prefixes = [choose_phrase(phrasebook.start_templates, rng, route.legs[0].room)]
        prefixes += [choose_phrase(phrasebook.connectives, rng) for _ in next_legs]
        goals = [choose_phrase(phrasebook.entry_templates, rng, leg.room) for leg in next_legs]
        goals += [choose_phrase(phrasebook.stop_templates, rng, route.target)]
        sentences = []
        for prefix, leg, goal in zip(prefixes, route.legs, goals, strict=True):
            clauses = [choose_phrase(phrasebook.turn_phrases[leg.turn], rng)]
            if leg.passed_landmark and rng.random() < MENTION_PROBABILITY:
                templates = phrasebook.passing_templates
                clauses.append(choose_phrase(templates, rng, *leg.passed_landmark))
            sentence = phrasebook.sentence_template.format(prefix + ", ".join(clauses), goal)
            sentences.append(sentence.capitalize())
        texts[" ".join(sentences)] = None
    return list(texts)


def phrases() -> tuple[str, ...]:
    """Returns the phrases that English instructions are composed of."""
    turns = [*itertools.chain(*ENGLISH.turn_phrases.values())]
    templates = [connective + turn for connective in ENGLISH.connectives for turn in turns]
    templates += [f"and {goal}" for goal in ENGLISH.entry_templates + ENGLISH.stop_templates]
    templates += [f", {phrase}" for phrase in ENGLISH.passing_templates]
    templates += ENGLISH.start_templates
    parts = {part.strip() for phrase in templates for part in phrase.split("{}")}
    return tuple(sorted(parts - {"", ","} | {*ROOM_KINDS, *FURNITURE}))
