"""Plants facts in a text, and writes the sentences that recall them."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

Encode = Callable[[str], list[int]]

TASKS = ("one needle", "many needles", "values", "variables", "quote")
PROSE_TOKENS = 256
MAX_QUESTIONS = 50

# A fact this near the document's end would be in the recent window of the first questions.
MARGIN = 320
_CUE_TOKENS, _QUOTED_TOKENS = 12, 6
FULL_STOPS = (".", "?", "!", "。")
_HEADING = "\n\nThese sentences are copied from the text above.\n"

_SUBJECTS = (
    "The combination of the bank vault is",
    "The serial number of the stolen bicycle is",
    "The winning lottery ticket was number",
    "The population of the island is exactly",
    "The telephone number of the dentist is",
    "The height of the volcano in feet is",
    "The patent for the steam whistle has number",
    "The price of the racing yacht in dollars was",
    "The library owns a total of books equal to",
    "The postal code of the lighthouse is",
)
ANIMALS = (
    "badger",
    "camel",
    "dolphin",
    "falcon",
    "gorilla",
    "leopard",
    "otter",
    "penguin",
    "rabbit",
    "walrus",
)
CITIES = (
    "Athens",
    "Berlin",
    "Cairo",
    "Dublin",
    "Lisbon",
    "Madrid",
    "Nairobi",
    "Oslo",
    "Sydney",
    "Tokyo",
)
_NAMES = (
    "alpha amber basil cedar cobalt coral delta gamma hazel lemon maple nickel olive omega pearl "
    "quartz ruby sigma tiger zinc"
)


class Question(NamedTuple):
    task: str
    answer: list[int]
    """The places in the quiz of the tokens that the model must predict."""


class Document(NamedTuple):
    context: list[int]
    """The text with its facts."""
    quiz: list[int]
    """Follows the context: each question's sentence, with its right answer."""
    questions: list[Question]
    prose: list[int]
    """How the text itself goes on after the context."""


class _Fact(NamedTuple):
    planted: list[str]
    recalled: list[str]
    """The parts of one sentence: cue, answer, cue, answer and so on."""


def _facts(rng: random.Random) -> dict[str, Iterator[_Fact]]:
    numbers = iter(f" {n}" for n in rng.sample(range(10_000, 100_000), 10 * MAX_QUESTIONS))
    animals, cities, names = (rng.sample(w, len(w)) for w in (ANIMALS, CITIES, _NAMES.split()))

    def needle(cue: str) -> _Fact:
        number = next(numbers)
        return _Fact([cue + number], [cue, number])

    def values(city: str) -> _Fact:
        a, b, c = islice(numbers, 3)
        cue = f"The lucky numbers of {city} are"
        return _Fact([f"{cue}{a},{b} and{c}"], [cue, a, ",", b, " and", c])

    def variables(copy: str, original: str) -> _Fact:
        number, holds = next(numbers), f" variable {original} holds the value"
        link = f"The variable {copy} is a copy of"
        planted = [f"The{holds}{number}", f"{link} {original}"]
        return _Fact(planted, [link, f" {original}", f", and the{holds}", number])

    return {
        "one needle": map(needle, rng.sample(_SUBJECTS, len(_SUBJECTS))),
        "many needles": (needle(f"The secret code of the {animal} is") for animal in animals),
        "values": map(values, cities),
        "variables": map(variables, names[0::2], names[1::2]),
    }


def _sentence(parts: list[str], encode: Encode) -> tuple[list[int], list[int]]:
    """The tokens, and the places of those that hold a piece of an answer."""
    tokens, answer = encode(" " + "".join(parts) + "."), list[int]()
    for i in range(1, len(parts), 2):
        before, through = (encode(" " + "".join(parts[:j])) for j in (i, i + 1))
        answer += range(len(before), len(through))
    return tokens, answer


def plant(text: list[int], inserts: list[tuple[int, list[int]]]) -> list[int]:
    """Puts each sentence before its place in `text`. Those with one place keep their order."""
    context = list(text)
    for place, sentence in sorted(inserts, key=lambda pair: pair[0])[::-1]:
        context[place:place] = sentence
    return context


def _document(
    text: list[int], tokenizer: Any, length: int, count: int, rng: random.Random
) -> Document:
    """With `count` questions. The context and what follows it have `length` tokens at most."""

    def encode(words: str) -> list[int]:
        return list(tokenizer.encode(words, add_special_tokens=False))

    facts, tasks = _facts(rng), list(islice(cycle(TASKS), count))
    chosen = [(task, next(facts[task])) for task in tasks if task != "quote"]
    planted = [[encode(f" {sentence}.") for sentence in fact.planted] for _, fact in chosen]
    asked = [(task, *_sentence(fact.recalled, encode)) for task, fact in chosen]

    heading, stop, quotes = encode(_HEADING), encode(".")[-1:], tasks.count("quote")
    span = _CUE_TOKENS + _QUOTED_TOKENS
    quiz_tokens = len(heading) + sum(len(x[1]) for x in asked) + quotes * (span + 1)
    own = max(quiz_tokens, PROSE_TOKENS) + sum(len(s) for group in planted for s in group)
    size, least = length - own, MARGIN + 4 * span * (quotes + 1)
    if size < least:
        raise ValueError(f"--length is {length}, but {count} questions need at least {own + least}")

    pieces = [tokenizer.decode([token]) for token in text[:size]]
    ends = [piece.rstrip().endswith(FULL_STOPS) for piece in pieces]
    breaks = [end or "\n" in piece for end, piece in zip(ends, pieces, strict=True)]

    # Passages to quote: each in a stretch of its own, with as few breaks as can be, answer first.
    stretch, kept = (size - MARGIN) // max(quotes, 1), set[int]()
    for first in range(0, quotes * stretch, stretch):
        starts = rng.sample(range(first, first + stretch - span), stretch - span)
        start = min(
            starts, key=lambda s: [sum(breaks[s + i : s + span]) for i in (_CUE_TOKENS - 2, 0)]
        )
        asked.append(("quote", text[start : start + span] + stop, list(range(_CUE_TOKENS, span))))
        kept.update(range(start + 1, start + span))

    # Facts go between sentences, or in a text without enough of them anywhere.
    free = [j for j in range(span, size - MARGIN) if j not in kept]
    between = [j for j in free if ends[j - 1]]
    places = between if len(between) >= count else free
    inserts = [
        pair
        for group in planted
        for pair in zip(sorted(rng.choices(places, k=len(group))), group, strict=True)
    ]
    context = plant(text[:size], inserts)

    rng.shuffle(asked)
    quiz, questions = heading, []
    for task, tokens, answer in asked:
        questions.append(Question(task, [len(quiz) + place for place in answer]))
        quiz += tokens
    return Document(context, quiz, questions, text[size : size + PROSE_TOKENS])


def opening(tokenizer: Any) -> list[int]:
    """The token with which the model expects a text to start, if there is one."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def stretches(
    text: str, tokenizer: Any, length: int, documents: int, rng: random.Random
) -> list[list[int]]:
    """Each comes from a part of the text of its own."""
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if len(tokens) < documents * length:
        raise ValueError(
            f"the text has {len(tokens)} tokens, but --documents {documents} of --length {length} "
            f"need {documents * length}"
        )
    part, first = len(tokens) // documents, opening(tokenizer)
    starts = [i * part + rng.randint(0, part - length) for i in range(documents)]
    return [first + tokens[start : start + length] for start in starts]


def make_documents(
    text: str, tokenizer: Any, length: int, documents: int, questions: int, seed: int
) -> list[Document]:
    rng = random.Random(seed)
    parts = stretches(text, tokenizer, length, documents, rng)
    return [_document(part, tokenizer, length, questions, rng) for part in parts]
