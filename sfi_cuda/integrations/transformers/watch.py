"""Tells when a model has changed, so that its recorded step is out of date."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from sfi_cuda.integrations.transformers import shortcuts

# Attributes of a module that a forward pass never reads.
_IDLE = re.compile("_(backward|(load_)?state_dict|non_persistent|forward(_pre)?_hooks_)")


class Watch:
    """Notices any change to what a decoder's Python reads, except to the values of its tensors."""

    def __init__(self, decoder: Any) -> None:
        modules = list(decoder.modules())
        self._live: list[Any] = [*map(vars, shortcuts.definitions(modules))]
        self._live += [global_hooks._global_forward_hooks, global_hooks._global_forward_pre_hooks]
        for attributes in map(vars, (decoder.config, *modules)):
            self._live.append(attributes)
            read = (x for name, x in attributes.items() if not _IDLE.match(name))
            # compressed-tensors keeps the weights in a mapping of its own.
            read = (
                getattr(x, "offloaded_values", x) if isinstance(x, Mapping) else x for x in read
            )
            self._live += [x for x in read if isinstance(x, dict | list | set)]
        self._seen = [x.copy() for x in self._live]
        weights = (*decoder.parameters(), *decoder.buffers())
        self._quantized = [x for x in weights if type(x) not in (Tensor, nn.Parameter)]
        self._their_parts = [vars(x).copy() for x in self._quantized]
        self._tensors = [x for weight in weights for x in shortcuts.plain_tensors(weight)]
        self._memory = [x.detach() for x in self._tensors]
        self.weight_bytes = sum(x.nbytes for x in self._tensors)

    def has_changed(self) -> bool:
        with torch._C.DisableTorchFunction():
            try:  # Objects are compared by identity first, so only a new array is looked at.
                return (
                    self._live != self._seen
                    or list(map(vars, self._quantized)) != self._their_parts
                    or not all(map(Tensor.is_set_to, self._tensors, self._memory))
                )
            except (RuntimeError, ValueError):
                return True
