"""Which settings are compared, and the order of the work."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tqdm import tqdm

from sfi_cuda._tools.eval.hard import HardDocument
from sfi_cuda._tools.eval.measure import DENSE, Examiner, HardExaminer, divergence, sampled
from sfi_cuda._tools.eval.runner import Runner
from sfi_cuda._tools.eval.store import Store
from sfi_cuda._tools.eval.tasks import Document, opening
from sfi_cuda.config import Config

REASONING = "reasoning"
_PROBLEM = (
    "A ferry carries 14 cars or 4 lorries a trip, and a trip takes 25 minutes. 230 cars and 37 "
    "lorries wait, and 20 more cars arrive each hour. When is the queue empty? Think step by step, "
    "at length, and check each step."
)
_NEVER = 2**28


class Setting(NamedTuple):
    name: str
    budget: int | None
    config: Config


def settings_for(configs: list[Config], skipped: Collection[str]) -> list[Setting]:
    settings = [Setting("dense", None, DENSE)]
    for c in configs:
        assert c.budget is not None
        # All of the budget but one token lengthens the window, and no step is slow.
        window = Config.paper(sink=c.sink, recent=c.recent + c.budget - 1, budget=1)
        settings += [
            Setting("given", c.budget, c),
            Setting("paper", c.budget, Config.paper(budget=c.budget)),
            Setting(
                "window", c.budget, replace(window, min_fast_steps=_NEVER, max_fast_steps=_NEVER)
            ),
        ]
    return [s for s in settings if s.name not in skipped]


def part_of(document: int, is_hard: bool = False) -> str:
    return f"{'hard ' if is_hard else ''}document {document + 1}"


def examine(
    runner: Runner,
    tokenizer: Any,
    documents: Sequence[Document | HardDocument],
    settings: list[Setting],
    store: Store,
) -> None:
    def left(part: str) -> list[Setting]:
        return [s for s in settings if store.find(part, s.config) is None]

    for number, document in enumerate(documents):
        part = part_of(number, isinstance(document, HardDocument))
        if not left(part):
            continue
        with _progress(f"{part} of {len(documents)}", len(left(part)) + 1) as bar:
            bar.set_postfix_str(f"reading {len(document.context)} tokens")
            examiner: Examiner | HardExaminer
            if isinstance(document, HardDocument):
                examiner = HardExaminer(runner, document, tokenizer)
            else:
                examiner = Examiner(runner, document)
            for setting in left(part):
                bar.set_postfix_str(f"{setting.name} {setting.budget or ''}", refresh=False)
                bar.update()
                store.add(part, setting.config, examiner.examine(setting.config))
            bar.update()


def reasoning_prompt(tokenizer: Any) -> list[int]:
    if tokenizer.chat_template is None:
        return opening(tokenizer) + list(tokenizer.encode(_PROBLEM, add_special_tokens=False))
    turn = [{"role": "user", "content": _PROBLEM}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def reason(
    runner: Runner, tokenizer: Any, count: int, seed: int, settings: list[Setting], store: Store
) -> None:
    """Leaves out the settings whose budget covers the whole text: all their steps are dense."""
    prompt = reasoning_prompt(tokenizer)
    sparse = [s for s in settings if (s.config.dense_limit or _NEVER) < len(prompt) + count]
    left = [s for s in sparse if store.find(REASONING, s.config) is None]
    if not (count and left):
        return
    runner.read(prompt)
    with _progress("reasoning, dense", count) as bar:
        text = sampled(runner, count, seed, tokenizer.all_special_ids, bar.update)
    with _progress("reasoning, the others", len(left)) as bar:
        for setting in left:
            kl, _ = divergence(runner, setting.config, text)
            store.add(REASONING, setting.config, {"kl": kl})
            bar.update()


def _progress(name: str, total: int) -> Any:
    style = "{desc} |{bar:20}| {n}/{total} {elapsed}{postfix}"
    return tqdm(total=total, desc=name, bar_format=style, mininterval=1, miniters=1)
