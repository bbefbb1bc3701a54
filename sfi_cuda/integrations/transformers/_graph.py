"""Replays the decoder's pass of a `generate` call as a CUDA graph.

Each step is still planned and committed eagerly. Only its tensors reach the graph, as copies.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle
from transformers.cache_utils import Cache

from sfi_cuda._local.steps import Decode
from sfi_cuda._native.graphs import CaptureError, capture
from sfi_cuda.integrations.transformers._layer import Shared

Keywords = dict[str, Any]
Decoder = Callable[[Keywords], Any]
"""Runs the stock decoder on the running step."""

# A capture costs several eager steps, so a short generation is better off without. These also warm
# up whatever libraries set up at their first call.
_EAGER_STEPS = 4
_MOST_CHANGES = 8  # in a row, after which it stops waiting for steps that repeat


class _Graph:
    def __init__(self, shared: Shared, step: Decode, keywords: Keywords, decoder: Decoder) -> None:
        owner = shared.owner
        self.is_checked, self._step = False, step.frozen()
        self._position = torch.full((), owner.width, device=owner.mask.device)
        # The mask grows, and the step has taken all that attention needs from it.
        self._keywords = tree_map_only(Tensor, torch.clone, _without_mask(keywords))
        owner.step, shared.position = self._step, self._position
        try:
            self._replay, self._output = capture(
                lambda: decoder(self._keywords), self._position.device
            )
        finally:
            owner.step, shared.position = step, None

    def replay(self, step: Decode, keywords: Keywords) -> Any:
        self._position.fill_(step.after.mask.shape[1] - 1)
        self._step.plan.copy_from(step.plan)
        given = _tensors(_without_mask(keywords))
        for own, new in zip(_tensors(self._keywords), given, strict=True):
            own.copy_(new)
        self._replay()
        return tree_map_only(Tensor, torch.clone, self._output, _is_cache)

    def lend_counters(self, step: Decode) -> None:
        step.plan.count_as(self._step.plan)


class Replays:
    """One `generate` call's graph: it captures once steps repeat, and again if the cache moves."""

    def __init__(self, model: nn.Module, warn: Callable[[str], None]) -> None:
        """`model` is the decoder. `warn` gets the reason why steps stay eager."""
        self._model, self._warn = model, warn
        self._graph: _Graph | None = None
        self._signature: object = None
        self._repeats = self._changes = 0
        self.is_off = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(
        self, shared: Shared, step: Decode, keywords: Keywords, decoder: Decoder, is_paged: bool
    ) -> Any:
        """`is_paged` says that the cache has no layers but those of `shared`."""
        try:
            graph = self._graph_for(shared, step, keywords, decoder, is_paged)
        except CaptureError as error:
            graph = None
            self._turn_off(str(error))
        if graph is not None:
            return self._replay(graph, step, keywords, decoder)
        return decoder(keywords)

    def _graph_for(
        self, shared: Shared, step: Decode, keywords: Keywords, decoder: Decoder, is_paged: bool
    ) -> _Graph | None:
        """None if this step is to run eagerly."""
        # Any new hook changes the last of these, and so has the model inspected again.
        signature = (shared.owner.layers.version, _described(keywords), RemovableHandle.next_id)
        if signature != self._signature:
            self._changes = 0 if self._repeats > 1 else self._changes + 1
            self._signature, self._graph, self._repeats = signature, None, 0
            if self._changes > _MOST_CHANGES:
                raise CaptureError("its cache moves or its inputs grow at every step")
        self._repeats += 1
        if self._graph is not None or self._repeats <= _EAGER_STEPS:
            return self._graph
        if not is_paged:
            raise CaptureError("its cache has sliding-window or linear layers")
        _require_no_hooks(self._model)
        # The first replay is the next step's, where a number that the capture froze is out of date.
        self._graph = _Graph(shared, step, keywords, decoder)
        return None

    def _replay(self, graph: _Graph, step: Decode, keywords: Keywords, decoder: Decoder) -> Any:
        output = graph.replay(step, keywords)
        if graph.is_checked:
            graph.lend_counters(step)
            return output
        # A step can be repeated until it commits. The eager one comes last, so its writes stay.
        expected = decoder(keywords)
        ours, theirs = _tensors(output), _tensors(expected)
        graph.is_checked = len(ours) == len(theirs) and all(map(_agree, ours, theirs))
        if not graph.is_checked:
            self._turn_off("its first replay differed from an eager step")
        return expected

    def _turn_off(self, reason: str) -> None:
        self.is_off, self._graph = True, None
        self._warn(reason)


def _is_cache(value: object) -> bool:
    return isinstance(value, Cache)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree, _is_cache) if isinstance(x, Tensor)]


def _without_mask(keywords: Keywords) -> Keywords:
    return keywords | {"attention_mask": None} if "attention_mask" in keywords else keywords


def _described(keywords: Keywords) -> object:
    """All that a graph freezes of its inputs."""
    return tree_map_only(Tensor, lambda x: (x.shape, x.dtype, x.device), _without_mask(keywords))


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """They ran the same kernels, so only the order of some atomic additions may differ."""
    if ours.shape != theirs.shape or not ours.is_floating_point():
        return torch.equal(ours, theirs)
    a, b = (x.float().nan_to_num(0, 0, 0) for x in (ours, theirs))
    is_close = (a - b).norm() <= torch.finfo(ours.dtype).eps * b.norm()
    return bool(is_close) and torch.equal(ours.isfinite(), theirs.isfinite())


def _require_no_hooks(model: nn.Module) -> None:
    """A replay runs no Python. Hooks on `model` itself run outside the graph."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        raise CaptureError("there is a forward hook on all modules")
    for name, module in model.named_modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # transformers' own hooks collect hidden states, which become outputs of the graph.
        own = "transformers.utils.output_capturing"
        is_hooked = any(getattr(hook, "__module__", None) != own for hook in hooks)
        if name and (is_hooked or "forward" in vars(module)):
            raise CaptureError(f"the module {name} has a hook, or a forward of its own")
