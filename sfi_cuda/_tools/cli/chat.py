"""`sfi-cuda chat`: a conversation over a document."""

from __future__ import annotations

import argparse
import io
import sys
from contextlib import suppress

from sfi_cuda._tools.ask.template import Message, Template, TooLongError
from sfi_cuda._tools.cli.answering import Screen, Setup, summary
from sfi_cuda._tools.documents import read_documents
from sfi_cuda._tools.terminal import note

Turns = list[tuple[str, str]]
"""Questions with their answers."""


def run(args: argparse.Namespace) -> int:
    if "-" in args.documents:
        raise ValueError("a document must be a file, since standard input holds the questions")
    setup, document = Setup(args), read_documents(args.documents)
    template = setup.template()
    start, (models, asker) = template.shared_start(document), setup.load()
    shared = setup.shared(models, start, [])
    setup.read(driver := models.driver(setup.config), shared, document)
    # Earlier turns give way to an answer, but keep half of what the document leaves.
    longest = template.context - min(
        asker.sampling["max_new_tokens"], (template.context - len(start)) // 2
    )
    note("Ask about the document. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    if isinstance(sys.stdin, io.TextIOWrapper):  # A bad byte then costs only its question.
        sys.stdin.reconfigure(errors="surrogateescape")
    turns: Turns = []
    seed, status = args.seed, 0
    while (line := _next_question()) is not None:
        try:
            kept, ids = _fitted(template, document, turns, line, longest)
            if dropped := len(turns) - len(kept):
                note(f"The context is full, so the oldest turns are left out: {dropped}.")
            own = driver.fork()  # Ctrl-C in the middle of a step can spoil a cache.
            answer = asker.ask(own, ids, seed, Screen(), can_stop=True)
        except ValueError as error:
            note(f"That question is left out: {error}")
            continue
        except KeyboardInterrupt:
            note("\nStopped before the answer began.")
            continue
        print(flush=True)
        note(summary(answer))
        status |= answer.is_missing and answer.finish_reason != "interrupted"
        driver = driver if answer.finish_reason == "interrupted" or shared != start else own
        if answer.text.strip():
            turns, seed = [*kept, (line, answer.text.replace("\0", ""))], seed + 2
    return status


def _fitted(
    template: Template, document: str, turns: Turns, question: str, longest: int
) -> tuple[Turns, list[int]]:
    """The latest turns that fit, and the prompt with them."""
    for first in range(len(turns)):
        with suppress(TooLongError):
            ids = template.encode(_messages(template, document, turns[first:], question))
            if len(ids) <= longest:
                return turns[first:], ids
    return [], template.encode(_messages(template, document, [], question))


def _messages(template: Template, document: str, turns: Turns, question: str) -> list[Message]:
    messages: list[Message] = []
    for asked, answer in (*turns, (question, "")):
        messages.append(template.question(asked, None if messages else document))
        messages.append({"role": "assistant", "content": answer})
    return messages[:-1]


def _next_question() -> str | None:
    while True:
        print("\n> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except KeyboardInterrupt:  # It may have been meant for an answer that has just ended.
            note("\nCtrl-D ends the chat.")
            continue
        if not line:
            return None
        if line := line.lstrip("\ufeff").strip():
            return line
