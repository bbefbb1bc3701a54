"""What a pass is given, and its state. A pass is one run of the decoder over a paged cache."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.steps import DraftSteps, Step
from sfi_cuda.config import Config


@dataclass
class Setup:
    """The patch's settings, and what its probe has found out about the model."""

    config: Config
    boundaries: Tensor | None
    """For each token, whether it ends a sentence. Dense mode has none."""
    is_latent: bool
    too_wide: set[int] = field(default_factory=set)
    """The layers whose keys fp8 cannot hold."""
    cuda_channels: int | None = None
    """A layer's channels of K and V for each token, if all layers are on CUDA."""
    can_continue: bool = True
    """Whether a pass of several tokens takes up the linear layers' states. Jamba's does not."""
    allows_padding: bool = False
    """Whether left padding is known to leave a row's keys and values as they are."""


class Inputs(NamedTuple):
    cache: Any
    tokens: Tensor
    """[batch, n]. Only its shape and device count."""
    ids: Tensor | None
    kwargs: dict[str, Any]
    """The decoder's arguments, without the cache."""


@dataclass
class Pass:
    kv: LocalCache
    step: Step | DraftSteps
    keywords: list[str]
    """The caller's own, which models hand on to every layer."""
    is_static: bool
    """Whether it is a static cache's decode step, which may be compiled as one graph."""
    kept_tokens: int = 0
    """If set, the model's head expects only so many of the decoder's last tokens."""
    given: list[tuple[int, ref[Tensor], ref[Tensor]]] = field(default_factory=list)
    """The layers that have been given new tokens so far, each with its keys and values."""
    attended: list[int] = field(default_factory=list)

    def give(self, layer: int, keys: Tensor, values: Tensor) -> None:
        if layer in [number for number, _, _ in self.given]:
            raise ValueError(f"the model caches the keys of layer {layer} more than once")
        self.given.append((layer, ref(keys), ref(values)))

    def layer_of(self, keys: Tensor, values: Tensor) -> int | None:
        """The layer that was given these very tensors.

        An attribute of the keys could not tell: torch.compile drops it in `keys.to(keys.device)`.
        """
        for layer, own_keys, own_values in self.given[::-1]:
            if own_keys() is keys:
                if own_values() is not values:
                    raise ValueError(
                        "the model attends to something other than the values it caches"
                    )
                return layer
        return None

    def attend_to(self, layer: int) -> int:
        """Returns the number of the layer that attends to the keys of this one.

        The first is that layer itself. Later ones, as in Gemma 4, have no place in the cache, and
        are numbered -1, -2 and so on.
        """
        self.attended.append(min(0, *self.attended) - 1 if layer in self.attended else layer)
        return self.attended[-1]


class _ThisThread(threading.local):  # torch.compile cannot trace a `ContextVar`.
    def __init__(self) -> None:
        self.running: Pass | None = None  # It would misread a default in the class.


this_thread = _ThisThread()
