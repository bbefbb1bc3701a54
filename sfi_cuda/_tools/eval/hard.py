"""Tasks that need the whole text at once, or an answer in the model's own words."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from sfi_cuda._tools.eval.tasks import ANIMALS, CITIES, FULL_STOPS, MARGIN, TASKS, plant, stretches

HARD_TASKS = ("commonest", "count", "free answer")
CHANCE = {"commonest": 1 / 3, "count": 1 / 5}
"""What a model scores that does not count at all."""

_HEADING = "\n\nAnswer these questions about the text above."
_WORDS = {
    "colour": "red blue green yellow purple",
    "fruit": "apple banana cherry lemon orange",
    "metal": "gold silver copper iron zinc",
    "tree": "oak pine maple birch cedar",
    "sport": "tennis golf cricket rugby hockey",
    "drink": "tea coffee milk wine beer",
    "planet": "Mars Venus Jupiter Saturn Mercury",
    "instrument": "piano guitar flute trumpet drum",
    "flower": "rose lily daisy tulip orchid",
    "vegetable": "carrot onion potato cabbage spinach",
}
_VOTES = (5, 2, 2)
_COUNTS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class FreeQuestion(NamedTuple):
    task: str
    tokens: list[int]
    limit: int
    """The most tokens that the answer may have."""
    choices: str
    """A pattern for any answer of the right kind. The first one that the model writes counts."""
    right: str
    """A pattern for the right one."""

    def judge(self, answer: str) -> bool:
        found = re.search(rf"\b({self.choices})\b", answer, re.IGNORECASE)
        return bool(found and re.fullmatch(self.right, found[0], re.IGNORECASE))


class HardDocument(NamedTuple):
    context: list[int]
    questions: list[FreeQuestion]


class _Fact(NamedTuple):
    planted: list[str]
    asked: str
    limit: int
    choices: str
    right: str


def _commonest(rng: random.Random) -> Iterator[_Fact]:
    for kind in rng.sample(list(_WORDS), len(_WORDS)):
        words = rng.sample(_WORDS[kind].split(), len(_VOTES))
        votes = [word for word, n in zip(words, _VOTES, strict=True) for _ in range(n)]
        cue = f"{kind} of the day"
        asked = f"Which {cue} is named most often?\nAnswer: Most often, the {cue} is"
        yield _Fact([f"The {cue} is {w}" for w in votes], asked, 4, "|".join(words), words[0])


def _count(rng: random.Random) -> Iterator[_Fact]:
    """The counts take turns, so a model that always says the same is right one time in five."""
    choices = "|".join([r"\d+", *_COUNTS])
    for city, n in zip(rng.sample(CITIES, len(CITIES)), cycle(rng.sample(range(2, 7), 5))):
        asked = (
            f"How many times does the text say that a letter came from {city}?\n"
            f"Answer: The number of letters from {city} is"
        )
        yield _Fact([f"A letter came from {city}"] * n, asked, 4, choices, f"{n}|{_COUNTS[n]}")


def _free_answer(rng: random.Random) -> Iterator[_Fact]:
    numbers = rng.sample(range(10_000, 100_000), len(ANIMALS))
    for animal, number in zip(rng.sample(ANIMALS, len(ANIMALS)), numbers, strict=True):
        code = f"secret code of the {animal}"
        asked = f"What is the {code}?\nAnswer:"
        yield _Fact([f"The {code} is {number}"], asked, 24, r"\d+", str(number))


def _document(
    text: list[int], tokenizer: Any, length: int, each: int, rng: random.Random
) -> HardDocument | None:
    """With `each` questions for each task, or None if they do not fit."""

    def encode(words: str) -> list[int]:
        return list(tokenizer.encode(words, add_special_tokens=False))

    kinds = zip(HARD_TASKS, (_commonest, _count, _free_answer), strict=True)
    facts = [(task, fact) for task, make in kinds for fact in islice(make(rng), each)]
    rng.shuffle(facts)
    planted = [encode(f" {sentence}.") for _, fact in facts for sentence in fact.planted]
    questions = [
        FreeQuestion(task, encode(f"{'' if i else _HEADING}\nQuestion: {fact.asked}"), *fact[2:])
        for i, (task, fact) in enumerate(facts)
    ]
    own = sum(map(len, planted)) + sum(len(q.tokens) + q.limit for q in questions)
    if (size := length - own) < MARGIN + len(planted):
        return None

    # Facts go between sentences, or in a text without enough of them anywhere.
    free = range(1, size - MARGIN + 1)
    between = [j for j in free if tokenizer.decode([text[j - 1]]).rstrip().endswith(FULL_STOPS)]
    places = rng.choices(between if len(between) >= len(facts) else free, k=len(planted))
    context = plant(text[:size], sorted(zip(places, planted, strict=True)))
    return HardDocument(context, questions)


def make_hard_documents(
    text: str, tokenizer: Any, length: int, documents: int, questions: int, seed: int
) -> list[HardDocument]:
    """Each task gets as many questions as a recall task, or as fit. It is empty if none does."""
    rng = random.Random(seed)
    parts = stretches(text, tokenizer, length, documents, rng)
    for each in range(-(-questions // len(TASKS)), 0, -1):
        made = [_document(part, tokenizer, length, each, rng) for part in parts]
        if all(made):
            return list(filter(None, made))
    return []
