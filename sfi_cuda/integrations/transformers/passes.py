"""One run of the decoder over a paged cache."""

from __future__ import annotations

from typing import Any
from weakref import ref

from torch import Tensor, nn

from sfi_cuda._local.steps import Chain, Step
from sfi_cuda.integrations.transformers.cache.paged import PagedLayer


class Pass:
    """The decoder hands it to each attention call, as the keyword `sfi_pass`."""

    def __init__(self, step: Step | Chain, keywords: list[str], is_static: bool) -> None:
        self.step, self.is_static = step, is_static
        self.keywords = keywords
        """The caller's own, which models hand on to every layer."""
        self.kept_tokens = 0
        """If set, the model's head expects only so many of the decoder's last tokens."""
        self.attended: list[int] = []
        self._readers = 0
        self._given: list[tuple[PagedLayer, ref[Tensor], ref[Tensor]]] = []

    def expect(self, layer: PagedLayer, keys: Tensor, values: Tensor) -> None:
        """Notes the new tokens that the model has given to a layer of the cache."""
        if any(layer is known for known, _, _ in self._given):
            raise ValueError(f"the model caches the keys of layer {layer.number} more than once")
        self._given.append((layer, ref(keys), ref(values)))

    def claim(self, keys: Tensor, values: Tensor) -> tuple[PagedLayer, int] | None:
        """The layer that was given these very tokens, and the number of the layer that attends.

        The first to attend to them is that layer itself. Later ones, as in Gemma 4, have no place
        in the cache, and are numbered -1, -2 and so on.
        """
        for layer, own_keys, own_values in self._given[::-1]:
            if own_keys() is not keys:
                continue
            if own_values() is not values:
                raise ValueError("the model attends to something other than the values it caches")
            if layer.number in self.attended:
                self._readers += 1
            self.attended.append(-self._readers if layer.number in self.attended else layer.number)
            return layer, self.attended[-1]
        return None


def hand_on_pass(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook for attention modules whose decoder layers drop their keywords, as StableLM's do."""
    layers = getattr(kwargs.get("cache", kwargs.get("past_key_values")), "layers", ())
    paged = next((x for x in layers if isinstance(x, PagedLayer) and x.is_paged), None)
    running = None if paged is None else paged.shared.running
    return args, kwargs if running is None else kwargs | {"sfi_pass": running}
