"""Fills caches for a benchmark of decode steps."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, StaticCache

import sfi_cuda
from sfi_cuda._core.free_memory import require_room
from sfi_cuda._selftest.workload import noise
from sfi_cuda._tools.driver import Driver, Models
from sfi_cuda._tools.stock import stock_cache
from sfi_cuda.integrations.transformers.cache.paged import states_of

_REAL_TOKENS = 16  # at the end of a synthetic prompt: their queries make the first selection


class Prompt:
    """One row, which is read once. A synthetic one has random keys and values."""

    def __init__(
        self,
        models: Models,
        ids: Tensor,
        length: int,
        steps: int,
        synthetic: bool,
        shorter: Prompt | None = None,
    ) -> None:
        """`shorter` is a real prompt with the start of `ids`, which is reused if that is safe."""
        c = models.stock.config.get_text_config()
        limit = getattr(c, "max_position_embeddings", length + steps)
        if length + steps > limit and not getattr(c, "rope_parameters", None):
            raise ValueError(f"--context is {length + steps}, but the model has {limit} positions")
        head, self._context = max(length - _REAL_TOKENS, 1), length + steps
        reader = models.driver(sfi_cuda.Config(budget=None))
        if shorter is not None and not reader.why_whole(1, length):
            reader = reader.continuing(shorter._read)
        if len(new := ids[reader.cache.get_seq_length() : 1 if synthetic else head]):
            reader.feed(new[None])
        held = stock_cache(reader.cache, models.stock.dtype)
        self._read: Driver = Driver(models.stock, None, held)
        self._tail = ids[-(length - head) :] if length > head else None
        self._random_tokens = head - 1 if synthetic else 0

    def fill(self, empty: Driver, batch: int) -> Driver:
        """A driver like `empty`, with the prompt in each row."""
        model, layers = empty.model, self._read.cache.layers
        held = [x for x in layers if type(x) is DynamicLayer and x.keys is not None]
        token = sum(x.keys[:, :, 0].nbytes + x.values[:, :, 0].nbytes for x in held)
        require_room(batch * self._context * token, model.device)
        driver = empty.continuing(self._read)
        # These are drawn again for each mode, since a stored copy could fill a GPU.
        random = torch.Generator(model.device).manual_seed(0)
        for layer in driver.cache.layers if self._random_tokens else ():
            if getattr(layer, "keys", None) is not None:
                given = (layer.keys, layer.values)
                shapes = [(1, x.shape[1], self._random_tokens, x.shape[3]) for x in given]
                layer.update(*(noise(shape, model.dtype, random) for shape in shapes))
        if self._tail is not None:
            driver.feed(self._tail[None])
        driver.cache.reorder_cache(torch.zeros(batch, dtype=torch.long, device=model.device))
        if driver.config is not None:
            for pages in pages_of(driver):  # Shared ones would be read from the processor's cache.
                pages.unshare()
            driver.context = partial(sfi_cuda.decoding, model)  # as in `generate`
        return driver

    def fill_static(self, empty: Driver, batch: int) -> Driver:
        """For a stock model. On CUDA it is compiled, as `generate` does it."""
        model = empty.model
        cache = StaticCache(config=model.config, max_cache_len=self._context)
        sources = self.fill(empty, 1).cache.layers
        for number in range(len(sources)):
            if type(source := sources.pop(0)) is not DynamicLayer:
                raise ValueError("the static mode takes only models whose layers all attend fully")
            tokens = (x.expand(batch, -1, -1, -1) for x in (source.keys, source.values))
            cache.layers[number].update(*tokens)
        driver = Driver(model, None, cache)
        if model.device.type == "cuda":
            driver.forward = model.get_compiled_call(None)
        return driver


def pages_of(driver: Driver) -> set[Any]:
    """The library's own part of the cache, for what only a benchmark would want of it."""
    return {state.kv for state in states_of(driver.cache)}
