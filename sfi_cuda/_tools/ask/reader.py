"""Reads the start that several prompts share once, and answers each from a copy of its cache."""

from __future__ import annotations

import copy
import hashlib
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import TextStreamer
from transformers.modeling_layers import GradientCheckpointingLayer

import sfi_cuda
from sfi_cuda._core.boundaries import boundary_table
from sfi_cuda._tools import loading
from sfi_cuda._tools.stock import fastest_stock, stock_cache
from sfi_cuda._tools.terminal import note
from sfi_cuda.integrations.transformers import _patch

_SHOWN_TOKENS = 256  # A shorter reading needs no progress bar.
_QUESTION_TOKENS = 32  # of a usual one


@dataclass
class Answer:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    first_token_s: float = 0
    """It includes reading whatever part of the prompt was not read for an earlier answer."""
    tokens_per_s: float | None = None
    """Of the decode steps."""
    stats: sfi_cuda.Stats | None = None
    is_interrupted: bool = False
    dtype: str = ""

    def as_json(self) -> dict[str, Any]:
        facts = {n: getattr(self, n) for n in ("text", "dtype", "first_token_s", "tokens_per_s")}
        return facts | {"tokens": len(self.tokens), "stats": self.stats and vars(self.stats)}


class Speaker:
    """A model that takes turns at being stock and patched."""

    def __init__(self, model: Any, tokenizer: Any, sampling: dict[str, Any]) -> None:
        self.model, self.tokenizer, self.sampling = model, tokenizer, sampling
        names = inspect.signature(model.forward).parameters
        self.keyword = "cache" if "cache" in names else "past_key_values"
        self.last_only = {"logits_to_keep": 1} if "logits_to_keep" in names else {}
        self.config: sfi_cuda.Config | None = None
        self._boundaries: Tensor | None = None

    def use(self, config: sfi_cuda.Config | None) -> None:
        """None is stock."""
        if config is self.config:
            return
        if config is None:
            sfi_cuda.unpatch(self.model)
        else:
            _patch.check(self.model)
            if self._boundaries is None and config.budget is not None:
                vocabulary = self.model.get_input_embeddings().weight.shape[0]
                self._boundaries = boundary_table(self.tokenizer, vocabulary)
            _patch.install(self.model, self._boundaries, config)
        self.config = config

    def stock(self, prompt_tokens: int) -> Speaker:
        """The stock model in its fastest dtype, for answers that read so many tokens each."""
        self.use(None)
        model = fastest_stock(self.model, prompt_tokens, self.sampling["max_new_tokens"])
        return self if model is self.model else Speaker(model, self.tokenizer, self.sampling)


class Reader:
    def __init__(self, speaker: Speaker, config: sfi_cuda.Config | None) -> None:
        self._speaker, self.config = speaker, config
        self._ids: list[int] = []
        self._cache: Any = None
        self._unreported_s = 0.0

    @property
    def dtype(self) -> str:
        return loading.name_of(self._speaker.model.dtype)

    def with_config(self, config: sfi_cuda.Config) -> Reader:
        """Prompts are read densely under all settings, so it keeps what is read, unless as fp8."""
        other = Reader(self._speaker, config)
        if (self.config and self.config.cache_dtype) == config.cache_dtype:
            other._ids, other._cache = self._ids, self._cache
        return other

    def as_stock(self) -> Reader:
        """It keeps what is read."""
        other = Reader(self._speaker.stock(_QUESTION_TOKENS), None)
        if self._ids:
            other._ids, other._cache = (
                self._ids,
                stock_cache(self._cache, other._speaker.model.dtype),
            )
        return other

    def read(self, ids: list[int], file: Path | None = None) -> None:
        """Makes these tokens the shared start. An interrupt leaves the former one."""
        speaker, known = self._speaker, self._known(ids)
        speaker.use(self.config)
        began, digest = time.perf_counter(), hashlib.sha256(repr(ids).encode()).hexdigest()
        if file is not None and file.exists():
            self._cache, self._ids = _patch.load_cache(speaker.model, file, digest), ids
            note(f"Loaded {len(ids)} tokens from {file}")
        elif known < len(ids):
            cache = copy.deepcopy(self._cache) if known else None
            new = torch.tensor([ids[known:]], device=speaker.model.device)
            with torch.no_grad(), _progress(speaker.model, known, len(ids)):
                options = {speaker.keyword: cache, "use_cache": True} | speaker.last_only
                output = speaker.model(new, **options)
            output.logits[0, -1, 0].item()  # A GPU has finished only now.
            self._cache, self._ids = output[speaker.keyword], ids
        self._unreported_s += time.perf_counter() - began
        if file is not None and not file.exists():
            _patch.save_cache(speaker.model, self._cache, file, digest)
            note(f"Saved them to {file}")

    def answer(
        self,
        ids: list[int],
        seed: int,
        show: Callable[[str], None] | None = None,
        can_stop: bool = False,
        **options: Any,
    ) -> Answer:
        """With `can_stop`, Ctrl-C ends the answer. Other keywords go to `generate`."""
        speaker, result = self._speaker, Answer(dtype=self.dtype)
        speaker.use(self.config)
        torch.manual_seed(seed)
        streamer, began = _Streamer(speaker.tokenizer, result, show), time.perf_counter()
        prompt = torch.tensor([ids], device=speaker.model.device)
        options |= {"attention_mask": torch.ones_like(prompt), "streamer": streamer}
        options["tokenizer"] = speaker.tokenizer  # for a checkpoint's stop strings
        if self._known(ids[:-1]):
            options[speaker.keyword] = copy.deepcopy(self._cache)
        try:
            speaker.model.generate(prompt, **speaker.sampling, **options)
        except KeyboardInterrupt:
            if not can_stop:
                raise
            result.is_interrupted = True
            streamer.end()
        result.text = speaker.tokenizer.decode(result.tokens, skip_special_tokens=True)
        if times := streamer.arrivals:
            result.first_token_s, self._unreported_s = times[0] - began + self._unreported_s, 0
        if len(times) > 1:
            result.tokens_per_s = (len(times) - 1) / (times[-1] - times[0])
        if self.config is not None:
            result.stats = sfi_cuda.stats(speaker.model)
        return result

    def _known(self, ids: list[int]) -> int:
        return len(self._ids) if ids[: len(self._ids)] == self._ids else 0


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, answer: Answer, show: Callable[[str], None] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._answer, self._show = answer, show
        self.arrivals: list[float] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals.append(time.perf_counter())
            self._answer.tokens += value.flatten().tolist()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._show is not None:
            self._show(text + "\n" * stream_end)


@contextmanager
def _progress(model: Any, start: int, end: int) -> Iterator[None]:
    """It counts arithmetic, since later tokens attend to more, so that the time left is right."""
    layers = [m for m in model.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]
    reached = dict.fromkeys(layers, start)
    weights = {layer: sum(x.numel() for x in layer.parameters()) for layer in layers}
    width: int = model.get_input_embeddings().weight.shape[1]

    def work(layer: nn.Module, first: int, last: int) -> int:
        return (last - first) * (weights[layer] + width * (first + last))

    style = "{desc} {percentage:3.0f}% |{bar:20}| {elapsed}, {remaining} left"
    with tqdm(
        total=sum(work(layer, start, end) for layer in layers),
        desc=f"Reading {end - start} tokens",
        disable=end - start < _SHOWN_TOKENS,
        bar_format=style,
        mininterval=1,
        smoothing=0,
    ) as bar:

        def advance(layer: Any, inputs: object, output: Any) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            first, reached[layer] = reached[layer], min(reached[layer] + hidden.shape[-2], end)
            bar.update(work(layer, first, reached[layer]))

        hooks = [layer.register_forward_hook(advance) for layer in layers]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
