"""Slow-Fast Inference: faster long-context decoding with no retraining."""

from __future__ import annotations

from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sfi_cuda import config as _config
from sfi_cuda.config import Config

if TYPE_CHECKING:
    from collections.abc import Collection
    from contextlib import AbstractContextManager
    from os import PathLike
    from types import ModuleType

    from torch import Tensor, nn

    from sfi_cuda import ops
    from sfi_cuda._core.boundaries import Tokenizer
    from sfi_cuda._core.stats import Stats
    from sfi_cuda._core.trace import TracedStep

__all__ = [
    "Config",
    "Stats",
    "cmake_prefix_path",
    "decoding",
    "load_cache",
    "ops",
    "patch",
    "prefill",
    "save_cache",
    "stats",
    "trace",
    "unpatch",
]

cmake_prefix_path = str(Path(__file__).with_name("_prefix"))
"""The C package, for CMAKE_PREFIX_PATH: `include/sfi/sfi.h`, and the libraries in `lib`."""


def patch(
    model: nn.Module,
    tokenizer: Tokenizer | None = None,
    config: Config | None = None,
    *,
    replay: bool = True,
    cuda_graph: bool = True,
    linear: bool = True,
    prefix_cache: int | None = None,
    **settings: Any,
) -> AbstractContextManager[Any]:
    """Makes a transformers model decode with Slow-Fast Inference, from now on.

    `tokenizer` tells which tokens end a sentence; by default it is loaded from the model's name or
    folder. Decode steps are recorded once and replayed, unless `replay` is False; `cuda_graph`
    turns that off on CUDA alone. On the CPU, linear layers run on faster kernels unless `linear` is
    False. With `prefix_cache`, `generate` keeps that many tokens of earlier calls, and reads only
    what is new in a prompt. Other keywords replace fields of `config`. Patching again replaces the
    settings. In a `with` statement, the patch ends with the block.
    """
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config is a {type(config).__name__}, but must be an sfi_cuda.Config")
    for name, switch in {"replay": replay, "cuda_graph": cuda_graph, "linear": linear}.items():
        if not isinstance(switch, bool):
            raise TypeError(f"{name} is {switch!r}, but must be True or False")
    tokens = 0 if prefix_cache is None else prefix_cache
    if isinstance(tokens, bool) or not isinstance(tokens, Integral):
        raise TypeError(f"prefix_cache is {prefix_cache!r}, but must be a number of tokens")
    if tokens < 0:
        raise ValueError(f"prefix_cache is {tokens}, but must be at least 0")
    switches = _adapter().Switches(replay, cuda_graph, linear, int(tokens))
    scope: AbstractContextManager[Any] = _adapter().patch(
        model, tokenizer, _config.with_settings(config or Config(), settings), switches
    )
    return scope


def unpatch(model: nn.Module) -> None:
    """Restores the stock model. Does nothing if it is not patched."""
    _adapter().unpatch(model)


def stats(model: nn.Module, *, total: bool = False) -> Stats:
    """Counts for the patched model's last generation, or with `total` for all since `patch`."""
    result: Stats = _adapter().stats(model, total)
    return result


def trace(
    model: nn.Module, layers: Collection[int] = ()
) -> AbstractContextManager[list[TracedStep]]:
    """Records the patched model's decode steps, in the list that the `with` statement gives.

    Each step has its rows' `kinds`, and for each of these `layers` the positions that were read.
    Traced steps give the same results, but are slower.
    """
    scope: AbstractContextManager[list[TracedStep]] = _adapter().trace(model, layers)
    return scope


def prefill(model: nn.Module, input_ids: Tensor, cache: Any = None) -> Any:
    """Returns a cache that holds these tokens, for `generate` or `save_cache`.

    Given a `cache`, it keeps the start that the two have in common, and reads only the rest.
    """
    return _adapter().prefill(model, input_ids, cache)


def decoding(model: nn.Module) -> AbstractContextManager[None]:
    """In this `with` block, each token of a forward pass takes the decode step that it would alone.

    So one pass scores a text as decoding would see it. The block's passes must share one cache.
    """
    scope: AbstractContextManager[None] = _adapter().decoding(model)
    return scope


def save_cache(model: nn.Module, cache: Any, path: str | PathLike[str]) -> None:
    """Writes a patched model's cache as a safetensors file, which only its owner can read."""
    _adapter().save_cache(model, cache, Path(path))


def load_cache(model: nn.Module, path: str | PathLike[str]) -> Any:
    """Opens `save_cache`'s file as a `DynamicCache` on the model's devices. It runs no code.

    It refuses the file of a model that differs in any weight, and one of another `cache_dtype`
    or `prompt_budget`.
    """
    return _adapter().load_cache(model, Path(path))


def __getattr__(name: str) -> Any:
    """These two need torch, which takes a second or more to import."""
    if name == "ops":
        return import_module("sfi_cuda.ops")
    if name == "Stats":
        return import_module("sfi_cuda._core.stats").Stats
    raise AttributeError(f"module 'sfi_cuda' has no attribute {name!r}")


def _adapter() -> ModuleType:
    from sfi_cuda._extras import require_transformers

    require_transformers()
    from sfi_cuda.integrations.transformers import patch

    return patch
