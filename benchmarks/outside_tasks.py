"""The questions of L-Eval, RULER and MATH-500, and how their answers are scored."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from math_verify import parse, verify

from sfi_cuda._tools.ask.comparison import contains
from sfi_cuda._tools.ask.template import Template

MATH, _GSM = "math500", "gsm100"
_LIMITS = {MATH: 3072, _GSM: 400}
_LENGTHS = range(8000, 20001)  # the tokens of L-Eval's other documents
_OWN = 16  # The paper's method selects from so many of the prompt's last tokens.
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_INSTRUCTION = "\n\nPut your final answer within \\boxed{}."


class Question(NamedTuple):
    start: list[int]
    """The tokens that it shares with others."""
    ids: list[int]
    expected: list[str]


def token_limit(task: str) -> int:
    return _LIMITS.get(task, 64)


def questions_of(folder: Path, task: str, template: Template) -> Iterator[Question]:
    """RULER's task is a folder of that name. Any other is a file."""
    paths = [*folder.rglob(f"{task}.jsonl"), *folder.rglob(f"{task}/validation.jsonl")]
    if len(paths) != 1:
        raise SystemExit(f"{folder} has {len(paths)} files of the task {task}, but must have one")
    encode = template.tokenizer.encode
    for row in map(json.loads, paths[0].read_bytes().splitlines()):
        if task == MATH:
            yield _problem(row, template)
        elif "answer_prefix" in row:
            ids = template.encode([template.question(row["input"])])
            ids += encode(row["answer_prefix"].strip(), add_special_tokens=False)
            yield Question(ids[:-_OWN], ids, row["outputs"])
        elif task == _GSM or len(encode(row["input"], verbose=False)) in _LENGTHS:
            start = template.shared_start(row["input"])
            for question, expected in zip(row["instructions"], row["outputs"], strict=True):
                ids = template.encode([template.question(question, row["input"])])
                # The data has a space before each punctuation mark.
                yield Question(start, ids, [re.sub(r" (?=[,.;'])", "", expected)])


def stored_text(task: str, answer: str) -> str:
    """A worked solution restates its problem, so only its result is stored."""
    if task != MATH:
        return answer
    found = parse(answer)
    return str(found[-1]) if found else ""


def score(task: str, text: str, expected: list[str]) -> float:
    """The share of the expected texts that it has. A GSM8K answer is its last number."""
    if task == MATH:
        return float(verify(*(parse(f"\\boxed{{{x}}}") for x in (*expected, text))))
    if task == _GSM:
        text = "".join(_NUMBER.findall(text)[-1:]).replace(",", "")
    return fmean(contains(text, x) for x in expected)


def _problem(row: dict[str, str], template: Template) -> Question:
    """Copies of the data differ: `answer` is the result, or a solution that ends with it."""
    problem = row.get("problem") or row["question"]
    ids = template.encode([template.question(problem + _INSTRUCTION)])
    return Question(template.shared_start(), ids, [row["answer"].rpartition("The answer is: ")[2]])
