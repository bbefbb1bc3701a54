"""Peak memory while decoding, above the loaded model. Each measurement has a process of its own."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from sfi_cuda._tools.bench.prompt import Prompt
from sfi_cuda._tools.driver import Driver
from sfi_cuda._tools.loading import Source
from sfi_cuda._tools.memory import peak, start_over
from sfi_cuda.config import Config

STEPS = 8
COLUMNS = {
    "context": ("Context", "{}"),
    "batch": ("Batch", "{}"),
    "mode": ("Mode", "{}"),
    "mib": ("MiB", "{:.0f}"),
}


def measure(source: Source, config: Config | None, context: int, batch: int) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, source, config, context, batch).result() / 2**20


def _peak(source: Source, config: Config | None, context: int, batch: int) -> int:
    models, ids = source.load(), torch.arange(1, 17)
    driver = Driver(models.stock, None) if config is None else models.driver(config)
    driver.fork().feed(ids[None])  # mapped weights become resident
    loaded = start_over(source.device)
    driver = Prompt(models, ids, context - STEPS, STEPS, synthetic=True).fill(driver, batch)
    start_over(source.device)
    for token in ids[:STEPS]:
        driver.feed(token.expand(batch, 1))
    return peak(source.device) - loaded
