"""Gives the stock model with a static cache the fastest of SDPA's back ends."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sfi_cuda._tools.bench.timing import wall_time
from sfi_cuda._tools.driver import Driver

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_TRIALS = 4  # The first compiles, and a model's second records a graph.


def on_fastest_backend(driver: Driver, ids: Tensor) -> str:
    """Returns the mode's name. On the CPU there is nothing to choose."""
    if driver.model.device.type != "cuda":
        return "static"
    seconds = time_backends(driver)
    if not seconds:
        raise ValueError("no back end of SDPA runs the static mode")
    best = min(seconds, key=seconds.__getitem__)
    driver.context = partial(sdpa_kernel, _BACKENDS[best])
    with _compiling_for(best):
        for _ in range(_TRIALS):
            driver.feed(ids)
    return f"static, {best}"


@torch.no_grad()
def time_backends(driver: Driver) -> dict[str, float]:
    """One layer's attention, compiled, on each back end that takes it."""
    k, v = driver.cache.layers[0].keys, driver.cache.layers[0].values
    heads, module = driver.model.config.get_text_config().num_attention_heads, nn.Module()
    vars(module)["num_key_value_groups"] = heads // k.shape[1]
    q = k.new_ones(len(k), heads, 1, k.shape[3])
    mask = k.new_ones(len(k), 1, 1, k.shape[2], dtype=torch.bool)
    seconds = {}
    for name in _BACKENDS:
        attend = partial(torch.compile(sdpa_attention_forward), module, q, k, v, mask)
        try:
            with _compiling_for(name):
                seconds[name] = min(wall_time(attend, k.device) for _ in range(_TRIALS))
        except Exception as error:  # Flash on CUDA, for one, takes no mask.
            print(f"SDPA's {name} is left out: {str(error)[:200]}", file=sys.stderr)
    return seconds


@contextmanager
def _compiling_for(backend: str) -> Iterator[None]:
    """Compiled code keeps the back end that it first saw, and so does its cache on disk."""
    torch.compiler.reset()
    with sdpa_kernel(_BACKENDS[backend]), functorch_config.patch(enable_autograd_cache=False):
        yield
