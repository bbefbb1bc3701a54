"""`sfi-cuda chat`: a conversation over a document."""

from __future__ import annotations

import argparse
import io
import sys

from sfi_cuda._tools.cli.answering import Setup, show, summary
from sfi_cuda._tools.cli.document import read_document
from sfi_cuda._tools.terminal import note


def run(args: argparse.Namespace) -> int:
    if args.document == "-":
        raise ValueError("the document must be a file, since standard input holds the questions")
    setup, document = Setup(args), read_document(args.document)
    template = setup.template()
    start = template.shared_start([], document)
    from sfi_cuda._tools.ask.reader import Reader

    reader = Reader(setup.speaker(), setup.config)
    reader.read(start, args.prompt_cache)
    note("Ask about the document. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    if isinstance(sys.stdin, io.TextIOWrapper):  # A bad byte then costs only its question.
        sys.stdin.reconfigure(errors="surrogateescape")
    messages: list[dict[str, str]] = []
    while (line := _next_question()) is not None:
        turn = [*messages, template.question(line, None if messages else document)]
        try:
            ids = template.encode(turn)
        except ValueError as error:
            note(f"That question is left out: {error}")
            continue
        try:
            if messages:
                reader.read(template.shared_start(messages))
            answer = reader.answer(ids, args.seed + len(messages), show, can_stop=True)
        except KeyboardInterrupt:
            note("\nStopped before the answer began.")
            continue
        note("Stopped." if answer.is_interrupted else summary(answer))
        messages = [*turn, {"role": "assistant", "content": answer.text.replace("\0", "")}]
    return 0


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
