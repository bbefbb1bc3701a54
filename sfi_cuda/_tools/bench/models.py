"""Loading a transformers model, filling its cache and stepping it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache

import sfi_cuda
from sfi_cuda._core.free_memory import require_room
from sfi_cuda._extras import require
from sfi_cuda._selftest.workload import noise
from sfi_cuda._tools import loading
from sfi_cuda._tools.stock import stock_cache
from sfi_cuda.integrations.transformers._adopt import find_adopted
from sfi_cuda.integrations.transformers._generate import only_decoding, running
from sfi_cuda.integrations.transformers._linear import faster_linears

_REAL_TOKENS = 16  # at the end of a synthetic prompt: their queries make the first selection


class Source(NamedTuple):
    model: str
    tokenizer: str
    dtype: torch.dtype
    device: torch.device
    random_weights: bool
    is_int8: bool = False

    def load(self) -> Any:
        if self.random_weights:
            config = loading.model_config(self.model)
            with self.device:
                model = AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        else:
            model = loading.model(self.model, self.dtype)
        model = model.to(self.device).eval()
        if self.is_int8:
            torchao = require("torchao.quantization", "dev")
            torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
        return model

    def twin(self, model: Any, config: sfi_cuda.Config | None, linear: bool = True) -> Any:
        """A model of its own over the same weights. Without `config` it is stock."""
        twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        if config is not None:
            sfi_cuda.patch(twin, loading.tokenizer(self.tokenizer), config, linear=linear)
        return twin

    def job(self, prompt: int, context: int, batch: int) -> dict[str, Any]:
        """What another engine is told."""
        job = {"model": self.model, "dtype": loading.name_of(self.dtype)}
        sizes = {"prompt": prompt, "context": context, "batch": batch}
        return {**job, **sizes, "device": str(self.device), "threads": torch.get_num_threads()}


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Stepper:
    def __init__(self, model: Any, cache: Any = None) -> None:
        self.model = model
        self.cache = DynamicCache(config=model.config) if cache is None else cache
        self._keyword = cache_keyword(model)
        self.forward: Callable[..., Any] = model
        self.context: Callable[[], AbstractContextManager[Any]] = nullcontext

    @torch.no_grad()
    def __call__(self, ids: Tensor) -> None:
        with self.context():
            self.forward(ids.to(self.model.device), logits_to_keep=1, **{self._keyword: self.cache})


class Prompt:
    """One row, read once by the stock model. A synthetic one has random keys and values."""

    def __init__(self, model: Any, ids: Tensor, length: int, steps: int, synthetic: bool) -> None:
        c = model.config.get_text_config()
        limit = getattr(c, "max_position_embeddings", length + steps)
        if length + steps > limit and not getattr(c, "rope_parameters", None):
            raise ValueError(f"--context is {length + steps}, but the model has {limit} positions")
        head, self._context = max(length - _REAL_TOKENS, 1), length + steps
        stock = Stepper(model)
        with faster_linears(ids.to(model.device)):
            stock(ids[None, : 1 if synthetic else head])
        self._cache, self._tail = stock.cache, ids[-(length - head) :] if length > head else None
        self._random_tokens = head - 1 if synthetic else 0

    def stepper(self, model: Any, batch: int) -> Stepper:
        held = [x for x in self._cache.layers if type(x) is DynamicLayer and x.keys is not None]
        token = sum(x.keys[:, :, 0].nbytes + x.values[:, :, 0].nbytes for x in held)
        require_room(batch * self._context * token, model.device)
        stepper = Stepper(model, stock_cache(self._cache, model.dtype))
        # These are drawn again for each mode, since a stored copy could fill a GPU.
        random = torch.Generator(model.device).manual_seed(0)
        for layer in stepper.cache.layers if self._random_tokens else ():
            if getattr(layer, "keys", None) is not None:
                given = (layer.keys, layer.values)
                shapes = [(1, x.shape[1], self._random_tokens, x.shape[3]) for x in given]
                layer.update(*(noise(shape, model.dtype, random) for shape in shapes))
        if self._tail is not None:
            stepper(self._tail[None])
        stepper.cache.reorder_cache(torch.zeros(batch, dtype=torch.long, device=model.device))
        # Rows that share pages would be read from the processor's cache.
        if (found := find_adopted(stepper.cache)) is not None:
            found.shared.owner.unshare()
        # A patched model then takes its steps as it does in `generate`.
        stepper.context = partial(running, only_decoding(model.get_decoder()))
        return stepper

    def static_stepper(self, model: Any, batch: int) -> Stepper:
        """For a stock model. On CUDA it is compiled, as `generate` does it."""
        cache = StaticCache(config=model.config, max_cache_len=self._context)
        sources = self.stepper(model, 1).cache.layers
        for number in range(len(sources)):
            if type(source := sources.pop(0)) is not DynamicLayer:
                raise ValueError("the static mode takes only models whose layers all attend fully")
            tokens = (x.expand(batch, -1, -1, -1) for x in (source.keys, source.values))
            cache.layers[number].update(*tokens)
        stepper = Stepper(model, cache)
        if model.device.type == "cuda":
            stepper.forward = model.get_compiled_call(None)
        return stepper
