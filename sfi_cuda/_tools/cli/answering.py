"""What `generate`, `chat` and `compare` do before and after an answer."""

from __future__ import annotations

import argparse
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sfi_cuda._extras import require_transformers
from sfi_cuda._files import require_writable
from sfi_cuda._native import device as _device
from sfi_cuda._tools import loading
from sfi_cuda._tools.ask.template import Template
from sfi_cuda._tools.cli import options
from sfi_cuda._tools.cli.parser import REASONING_TOKENS
from sfi_cuda._tools.terminal import note, printable

if TYPE_CHECKING:
    from sfi_cuda._tools.ask.answer import Answer, Asker
    from sfi_cuda._tools.driver import Driver, Models


class Setup:
    """Its steps go from the quickest refusals to the slowest."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.config = options.config(args, budget=args.budget, recent=args.recent, sink=args.sink)
        options.at_least(args, max_new_tokens=1, top_k=0, seed=0)
        if args.seed >= 2**63:
            raise ValueError(f"--seed is {args.seed}, but must be below 2**63")
        self._device = _device.choose(args.device)
        self._sampling, self._variables = _sampling(args), options.template_variables(args)
        self._file: Path | None = getattr(args, "prompt_cache", None)
        if self._file is not None and not self._file.is_file():
            require_writable(self._file)
        if not all(question.strip() for question in getattr(args, "questions", ())):
            raise ValueError("a question is empty")
        require_transformers()

    def template(self) -> Template:
        from sfi_cuda._tools.ask.prompt_cache import saved_date, saved_dtype

        args, config = self._args, loading.model_config(self._args.model)
        self._dtype = options.dtype(
            args, config, self._device, self._file and saved_dtype(self._file)
        )
        date = saved_date(self._file) if self._file else None
        tokenizer = loading.tokenizer(args.model)
        self._template = Template(tokenizer, args.system, config, self._variables, date)
        if date and self._template.date and date.date() != datetime.now().date():
            note(f"The model is told that today is {date:%Y-%m-%d}, as it was in {self._file}.")
        return self._template

    def load(self) -> tuple[Models, Asker]:
        from sfi_cuda._tools.ask.answer import Asker, Rules

        name = self._args.model
        note(f"Loading {name}, for {_device.describe(self._device)}")
        models = loading.Source(
            name, name, self._dtype, self._device, quantized=self._args.quantized
        ).load()
        own = models.stock.generation_config.repetition_penalty or 1.0
        self._sampling.setdefault("repetition_penalty", float(own))
        rules = Rules()
        if self._args.max_new_tokens is None and self._template.response.reasoning:
            rules = Rules(text_tokens=self._args.usual_tokens)
            self._sampling["max_new_tokens"] += REASONING_TOKENS
        return models, Asker(self._template, self._sampling, rules)

    def shared(self, models: Models, start: list[int], prompts: list[list[int]]) -> list[int]:
        """The part of `start` that may be prefilled once for all prompts: all of it, or nothing."""
        longest = max(map(len, [start, *prompts]))
        if not start or not (reason := models.driver(self.config).why_whole(len(start), longest)):
            return start
        unused = "" if self._file is None else ", without --prompt-cache"
        note(f"Each prompt is prefilled whole{unused}, because {reason}.")
        return []

    def read(self, driver: Driver, start: list[int], document: str) -> None:
        """Through `--prompt-cache`, if that is given."""
        from sfi_cuda._tools.ask.prompt_cache import read_through

        if self._file is None or not start:
            driver.read(start)
        else:
            own = self._template.tokenizer.encode(document, add_special_tokens=False, verbose=False)
            read_through(self._file, driver, start, own, self._template.date)

    def facts(self) -> dict[str, Any]:
        """The head of a JSON document."""
        facts = {"format": 1, "model": self._args.model, "device": _device.describe(self._device)}
        facts |= {"dtype": loading.name_of(self._dtype), "settings": vars(self.config)}
        facts |= options.quantization(self._args)
        return facts | {"sampling": self._sampling | {"seed": self._args.seed}}


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    if not (args.temperature == 0 or 1e-4 <= args.temperature <= 100):
        raise ValueError(f"--temperature is {args.temperature}, but must be 0, or 0.0001 to 100")
    if args.top_p is not None and not 0 < args.top_p <= 1:
        raise ValueError(f"--top-p is {args.top_p}, but must be above 0 and at most 1")
    given = {name: x for name in ("top_p", "top_k") if (x := getattr(args, name)) is not None}
    if given and not args.temperature:
        raise ValueError("--top-p and --top-k need a --temperature above 0")
    given |= {"temperature": args.temperature} if args.temperature else {}
    if (penalty := args.repetition_penalty) is not None:
        if not 0.01 <= penalty <= 100:
            raise ValueError(f"--repetition-penalty is {penalty}, but must be 0.01 to 100")
        given["repetition_penalty"] = penalty
    limit = args.max_new_tokens or args.usual_tokens
    return {"max_new_tokens": limit, "do_sample": bool(args.temperature)} | given


class Screen:
    """Shows an answer as it comes. Reasoning goes to standard error, under a heading."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def __call__(self, text: str, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            note("Reasoning:" if is_reasoning else "\n\nAnswer:")
        self._is_reasoning = is_reasoning
        print(printable(text), end="", file=sys.stderr if is_reasoning else sys.stdout, flush=True)


def summary(answer: Answer) -> str:
    rate = f"{answer.tokens_per_s:.1f} tokens/s" if answer.tokens_per_s else "No decode step"
    read = f"read {answer.stats.kv_read_fraction if answer.stats else 1:.0%} of the KV cache"
    if stats := answer.stats:
        read += (
            f" ({stats.fast_steps} fast, {stats.slow_steps} slow, {stats.dense_steps} dense steps)"
        )
    text = f"{rate}, {read}; the first token took {answer.first_token_s:.2f} s"
    if answer.finish_reason == "length":
        part = "reasoning" if answer.is_missing else "answer"
        limit = "which is all that --max-new-tokens and the model's context allow"
        return f"The {part} is cut off after {len(answer.tokens)} tokens, {limit}.\n{text}"
    if answer.finish_reason == "interrupted":
        return "Stopped."
    return "The model reasoned, but gave no answer.\n" * answer.is_missing + text
