"""The one way in which the commands run a model: under some settings, over a cache."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

import sfi_cuda
from sfi_cuda._tools.stock import cache_keyword, fastest_stock, stock_cache
from sfi_cuda.integrations.transformers import generation, shortcuts
from sfi_cuda.integrations.transformers.cache.unpaged import can_roll_back

_HUGE_KL = 1e3  # in place of NaN and infinity, which JSON lacks
# On CUDA each token of a pass saves every layer's selection and fit, so passes are shorter there.
_PASS_TOKENS = {"cpu": 128, "cuda": 16}
_SHOWN_TOKENS = 256  # A shorter reading needs no progress bar.


class Models:
    """One set of weights, as the stock model and under any settings."""

    def __init__(
        self, stock: Any, tokenizer: Any, baseline: Callable[[], Any] | None = None
    ) -> None:
        """`baseline` loads another model to compare with, in place of `stock` itself."""
        self.stock, self.tokenizer = stock, tokenizer
        self._baseline = functools.cache(baseline) if baseline else None
        self._patched: dict[tuple[sfi_cuda.Config, bool], Any] = {}

    def driver(self, config: sfi_cuda.Config, linear: bool = True) -> Driver:
        if (config, linear) not in self._patched:
            twin = copy.deepcopy(self.stock, {id(x): x for x in self.stock.parameters()})
            sfi_cuda.patch(twin, self.tokenizer, config, linear=linear)
            self._patched[config, linear] = twin
        return Driver(self._patched[config, linear], config)

    def stock_driver(self, prompt_tokens: int, new_tokens: int, cached: int = 0) -> Driver:
        """In its fastest dtype for requests of this size."""
        model = self._baseline() if self._baseline else self.stock
        return Driver(fastest_stock(model, prompt_tokens, new_tokens, cached), None)


class Driver:
    """A model and a cache. Without `config`, the model is stock."""

    def __init__(self, model: Any, config: sfi_cuda.Config | None, cache: Any = None) -> None:
        self.model, self.config = model, config
        self.cache: Any = DynamicCache(config=model.config) if cache is None else cache
        names = inspect.signature(model.forward).parameters
        self._keyword = cache_keyword(model)
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in names else {}
        self.forward: Callable[..., Any] = model
        self.context: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.after_chunk: Callable[[], None] | None = None
        """As in `generation.after_chunk`."""

    def continuing(self, other: Driver) -> Driver:
        """This model, over a copy of what the other has read."""
        cache = copy.deepcopy(other.cache)
        if self.config is None:
            cache = stock_cache(cache, self.model.dtype)
        return Driver(self.model, self.config, cache)

    def fork(self) -> Driver:
        return self.continuing(self)

    def why_whole(self, start: int, longest: int) -> str | None:
        """Why prompts of up to `longest` tokens cannot share the prefill of their first `start`."""
        if not shortcuts.rotates_alike(self.model.config.get_text_config(), start, longest):
            return "the rotary embedding depends on the length"
        with torch.no_grad():
            return shortcuts.why_not_skip(self.model, self.cache, is_decoder=False)

    def read(self, ids: list[int]) -> None:
        """Makes the cache hold these tokens. A stock model's must be empty."""
        if not ids:
            return
        prompt = torch.tensor([ids], device=self.model.device)
        with _progress(self.model, self.cache, len(ids)), generation.pausing(self.after_chunk):
            if self.config is None:
                self.feed(prompt)
            else:
                sfi_cuda.prefill(self.model, prompt, self.cache)
        torch.get_device_module(prompt.device).synchronize(prompt.device)

    @torch.no_grad()
    def feed(self, ids: Tensor, all_logits: bool = False, **options: Any) -> Tensor:
        """Adds tokens to the cache, in one pass. Returns the last one's logits, or all."""
        options |= {self._keyword: self.cache, "use_cache": True}
        options |= {} if all_logits else self._last_only
        with self.context():
            logits: Tensor = self.forward(ids.to(self.model.device), **options).logits
        return logits if all_logits else logits[:, -1:]

    def force(self, tokens: list[int]) -> Iterator[Tensor]:
        """The logits after each token, in pieces. Each token takes its own decode step."""
        length = int(self.cache.get_seq_length())
        is_safe = can_roll_back(self.cache.layers) and not self.why_whole(1, length + len(tokens))
        size = _PASS_TOKENS[self.model.device.type] if is_safe else 1
        for first in range(0, len(tokens), size):
            with sfi_cuda.decoding(self.model):
                logits = self.feed(torch.tensor([tokens[first : first + size]]), all_logits=True)
            yield logits[0]

    def generate(self, ids: list[int] | list[list[int]], **options: Any) -> None:
        """`ids` are whole prompts. A streamer or a stopping criterion gets the result."""
        prompt = torch.tensor(ids, device=self.model.device)
        prompt = prompt.view(-1, prompt.shape[-1])
        # A checkpoint's own settings could ask for beams, or for another kind of cache.
        fixed: dict[str, Any] = {"num_beams": 1, "use_cache": True, "cache_implementation": None}
        fixed |= {"num_return_sequences": 1, "prompt_lookup_num_tokens": None}
        fixed |= {"attention_mask": torch.ones_like(prompt), self._keyword: self.cache}
        with generation.pausing(self.after_chunk):
            self.model.generate(prompt, **fixed | options)

    def stats(self) -> sfi_cuda.Stats | None:
        return None if self.config is None else sfi_cuda.stats(self.model)


def divergence(exact: Tensor, ours: Tensor) -> list[float]:
    """The KL divergence of each row of logits from the exact one's."""
    exact, ours = (x.float().log_softmax(1) for x in (exact, ours))
    terms = (exact.exp() * (exact - ours)).masked_fill(exact.isneginf(), 0)
    return terms.sum(1).nan_to_num(_HUGE_KL, _HUGE_KL).clamp(min=0).tolist()


@contextmanager
def _progress(model: Any, cache: Any, end: int) -> Iterator[None]:
    """It counts arithmetic, since later tokens attend to more, so that the time left is right."""
    decoder = model.get_decoder()
    layers = [m for m in decoder.modules() if isinstance(m, GradientCheckpointingLayer)]
    weights = {layer: sum(x.numel() for x in layer.parameters()) for layer in layers}
    width: int = model.get_input_embeddings().weight.shape[1]
    reached: dict[nn.Module, int] = {}
    bars: list[Any] = []

    def work(layer: nn.Module, first: int, last: int) -> int:
        return (last - first) * (weights[layer] + width * (first + last))

    def begin(*_: object) -> None:
        """Only now is it known how much the cache has kept."""
        if not bars:
            reached.update(dict.fromkeys(layers, start := int(cache.get_seq_length())))
            style = "{desc} {percentage:3.0f}% |{bar:20}| {elapsed}, {remaining} left"
            looks = {"bar_format": style, "mininterval": 1, "smoothing": 0}
            total, text = sum(work(x, start, end) for x in layers), f"Reading {end - start} tokens"
            bars.append(tqdm(total=total, desc=text, disable=end - start < _SHOWN_TOKENS, **looks))

    def advance(layer: Any, inputs: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        first, reached[layer] = reached[layer], min(reached[layer] + hidden.shape[-2], end)
        bars[0].update(work(layer, first, reached[layer]))

    hooks = [model.register_forward_pre_hook(begin)]
    hooks += [layer.register_forward_hook(advance) for layer in layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for bar in bars:
            bar.close()
