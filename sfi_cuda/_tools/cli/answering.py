"""What `generate`, `chat` and `compare` do before and after an answer."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sfi_cuda._files import require_writable
from sfi_cuda._native import device as _device
from sfi_cuda._tools import loading
from sfi_cuda._tools.ask.template import Template
from sfi_cuda._tools.cli import options
from sfi_cuda._tools.terminal import note, printable

if TYPE_CHECKING:
    from sfi_cuda._tools.ask.reader import Answer, Speaker


class Setup:
    """Its steps go from the quickest refusals to the slowest."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.config = options.config(args, budget=args.budget, recent=args.recent, sink=args.sink)
        options.at_least(args, max_new_tokens=1, top_k=0, seed=0)
        if args.seed >= 2**63:
            raise ValueError(f"--seed is {args.seed}, but must be below 2**63")
        self._device = _device.choose(args.device)
        self._sampling = _sampling(args)
        self._file: Path | None = getattr(args, "prompt_cache", None)
        if self._file is not None and not self._file.is_file():
            require_writable(self._file)
        if not all(question.strip() for question in getattr(args, "questions", ())):
            raise ValueError("a question is empty")

    def template(self) -> Template:
        config = loading.model_config(self._args.model)
        from sfi_cuda.integrations.transformers._file import saved_dtype

        resumed = self._file and saved_dtype(self._file)
        self._dtype = options.dtype(self._args, config, self._device, resumed)
        self._tokenizer = loading.tokenizer(self._args.model)
        return Template(self._tokenizer, self._args.system, config, self._args.max_new_tokens)

    def speaker(self) -> Speaker:
        from sfi_cuda._tools.ask.reader import Speaker

        note(f"Loading {self._args.model}, for {_device.describe(self._device)}")
        model = loading.model(self._args.model, self._dtype).to(self._device)
        # A checkpoint's own settings could ask for beams, or for another kind of cache.
        fixed = {"num_beams": 1, "use_cache": True, "cache_implementation": None}
        fixed |= {"num_return_sequences": 1, "prompt_lookup_num_tokens": None}
        fixed["pad_token_id"] = self._tokenizer.eos_token_id
        speaker = Speaker(model, self._tokenizer, self._sampling | fixed)
        speaker.use(self.config)
        return speaker

    def facts(self) -> dict[str, Any]:
        """The head of a JSON document."""
        facts = {"format": 1, "model": self._args.model, "device": _device.describe(self._device)}
        facts |= {"dtype": loading.name_of(self._dtype), "settings": vars(self.config)}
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
    return {"max_new_tokens": args.max_new_tokens, "do_sample": bool(args.temperature)} | given


def show(text: str) -> None:
    print(printable(text), end="", flush=True)


def summary(answer: Answer) -> str:
    rate = f"{answer.tokens_per_s:.1f} tokens/s" if answer.tokens_per_s else "No decode step"
    read = f"read {answer.stats.kv_read_fraction if answer.stats else 1:.0%} of the KV cache"
    if stats := answer.stats:
        read += (
            f" ({stats.fast_steps} fast, {stats.slow_steps} slow, {stats.dense_steps} dense steps)"
        )
    return f"{rate}, {read}"
