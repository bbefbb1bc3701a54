"""Records a decode step of the decoder once, and replays it in place of the later ones.

Each step is still planned and committed eagerly. Only its tensors reach the recording, as copies.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from transformers.cache_utils import Cache, StaticSlidingWindowLayer

from sfi_cuda._local.steps import Decode
from sfi_cuda._native import device as _device
from sfi_cuda._native import graphs, tape
from sfi_cuda._native.graphs import CaptureError
from sfi_cuda.integrations.transformers import masks as _masks
from sfi_cuda.integrations.transformers.cache import unpaged as _host_layers
from sfi_cuda.integrations.transformers.cache.convert import Adopted
from sfi_cuda.integrations.transformers.cache.paged import Shared
from sfi_cuda.integrations.transformers.cache.unpaged import State
from sfi_cuda.integrations.transformers.generation import generation_of
from sfi_cuda.integrations.transformers.planner import Inputs
from sfi_cuda.integrations.transformers.shortcuts import Watch, has_users_mode, users_code_in

Keywords = dict[str, Any]
Decoder = Callable[[Decode, Keywords], Any]
"""Runs the stock decoder."""

# Recording costs several eager steps, so a short generation is better off without. These also warm
# up whatever libraries set up at their first call.
_EAGER_STEPS = 4
_WORTH_IT = 16  # replays. After a recording that served fewer, the next waits twice as long.
_NOT_YET = "it was not yet recorded and checked, or its shapes still changed"
# A tape keeps every intermediate tensor. It may take this much, plus an eighth of the weights.
_TAPE_BYTES = 128 << 20


class Replayer:
    """A model's recordings, one for each cache that is decoding."""

    def __init__(self, decoder: Any, on_cpu: bool, on_cuda: bool) -> None:
        self._decoder, self._on_cpu, self._on_cuda = decoder, on_cpu, on_cuda
        self._replays: WeakKeyDictionary[Shared, _Replay] = WeakKeyDictionary()
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has other addresses."""
        return Replayer, (self._decoder, self._on_cpu, self._on_cuda)

    def forget(self, shared: Shared) -> None:
        self._replays.pop(shared, None)

    def run(self, decode: Decoder, step: Decode, inputs: Inputs, found: Adopted) -> Any:
        """The decoder's output for a step that has begun."""
        step.eager_reason = self._obstacle(inputs, found)
        if step.eager_reason is not None:
            return decode(step, inputs.kwargs)
        if found.shared not in self._replays:
            self._replays[found.shared] = _Replay(self._decoder)
        replay = self._replays[found.shared]
        output, step.eager_reason = replay.run(decode, step, inputs, found)
        if replay.refusal and _device.is_async_device(inputs.tokens) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"sfi_cuda decodes {type(self._decoder).__name__} without a CUDA graph, which is "
                f"slower, because {replay.refusal}. patch(model, replay=False) silences this.",
                stacklevel=2,
            )
        return output

    def _obstacle(self, inputs: Inputs, found: Adopted) -> str | None:
        is_cuda = _device.is_async_device(inputs.tokens)
        if not (self._on_cuda if is_cuda else self._on_cpu and inputs.tokens.is_cpu):
            return "replay is turned off"
        if torch.is_grad_enabled():
            return "gradients are enabled"
        if has_users_mode():
            return "a torch mode is active"
        # The host cannot see there whether a row has been given padding.
        if is_cuda and (
            found.shared.owner.capacity or not generation_of(self._decoder, inputs.cache)
        ):
            return "on CUDA, only generate with a growing cache replays"
        return None


class _Replay:
    """Decides when to record a cache's step, checks the recording, and drops a stale one."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder
        self._recording: _Recording | None = None
        self._signature: object = None
        self._repeats, self._patience = 0, _EAGER_STEPS
        self.refusal: str | None = None
        """Why no step of this cache can be replayed."""

    def run(
        self, decode: Decoder, step: Decode, inputs: Inputs, found: Adopted
    ) -> tuple[Any, str | None]:
        """The output, and unless it was replayed the reason why not."""
        if self.refusal is not None:
            return decode(step, inputs.kwargs), self.refusal
        keywords = inputs.kwargs
        if not found.shared.owner.capacity:  # The mask grows, so a recording cannot take it.
            keywords = _masks.of_fixed_size(
                self._decoder.config, inputs.cache, keywords, inputs.tokens
            )
        state = _host_layers.state_of(found.host_layers)
        signature, recording = self._signature_of(step, keywords, state), self._recording
        if signature != self._signature or (recording and recording.watch.has_changed()):
            if recording is not None:
                self._patience = (
                    _EAGER_STEPS if recording.replays >= _WORTH_IT else 2 * self._patience
                )
            self._signature, self._recording, self._repeats = signature, None, 1
            return decode(step, inputs.kwargs), _NOT_YET

        self._repeats += 1
        if recording is None:
            is_due = self._repeats > self._patience
            refusal = self._record(decode, step, inputs.cache, keywords, found) if is_due else None
            # The first replay is the next step's, where a number that was frozen is out of date.
            output = decode(step, inputs.kwargs)
            self.refusal = refusal  # Only now is it clear that the input was not at fault.
            return output, refusal or _NOT_YET
        leaves, after = recording.replay(step, keywords, state)
        if recording.is_checked:
            _host_layers.assign(found.host_layers, after)
            step.plan.count_as(recording.step.plan)
            leaves = [inputs.cache if x is Cache else x for x in leaves]
            return tree_unflatten(leaves, recording.layout), None
        # A step can be repeated until it commits. The eager one comes last, so its writes stay.
        output = decode(step, inputs.kwargs)
        expected = [*_flattened(output)[0], *_host_layers.state_of(found.host_layers).values()]
        actual = [*leaves, *after.values()]
        recording.is_checked = len(actual) == len(expected) and all(map(_agree, actual, expected))
        if not recording.is_checked:
            self._recording, self.refusal = None, "its first replay differed from an eager step"
        return output, self.refusal or _NOT_YET

    def _record(
        self, decode: Decoder, step: Decode, cache: Any, keywords: Keywords, found: Adopted
    ) -> str | None:
        """Returns why it cannot."""
        if any(isinstance(x, StaticSlidingWindowLayer) for x in found.host_layers):
            return "its static sliding windows count on the host"
        if refusal := users_code_in(self._decoder, cache):
            return refusal
        try:
            self._recording = _Recording(self._decoder, decode, step, cache, keywords, found)
        except CaptureError as error:
            return str(error)
        return None

    def _signature_of(self, step: Decode, keywords: Keywords, state: State) -> object:
        """All that a recording freezes, beside the model."""
        mask, plan = step.after.mask, step.plan
        is_wide = mask.shape[1] > (getattr(self._decoder.config, "sliding_window", None) or 0)
        padding = None
        if not (_device.is_async_device(mask) or step.layers.is_static):
            padding = [mask.shape[1] - n for n in plan.rows.seq_lens.tolist()]
        device = mask.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        modes = autocast, torch.is_inference_mode_enabled()
        held = {place: None if type(x) is int else x for place, x in state.items()}
        tensors = _described(keywords), _described(held)
        return step.layers.version, plan.schedule is None, is_wide, padding, modes, tensors


class _Recording:
    """One step, on inputs and on a state of the host's layers that are its own."""

    def __init__(
        self,
        decoder: Any,
        decode: Decoder,
        step: Decode,
        cache: Any,
        keywords: Keywords,
        found: Adopted,
    ) -> None:
        self.watch, self.step = Watch(decoder), step.frozen()
        self.replays, self.is_checked = 0, False
        device, host = step.after.mask.device, found.host_layers
        self._position = torch.full((), found.shared.owner.width, device=device)
        self._keywords = tree_map_only(Tensor, torch.clone, keywords)
        state = _host_layers.state_of(host)
        self._before: State = tree_map_only(Tensor, torch.clone, state)
        is_cuda = _device.is_async_device(self._position)
        # A model that asks for its position gets a tensor, so that no number is frozen.
        asked = [] if found.shared.owner.capacity else cache.layers
        try:
            _host_layers.assign(host, self._before)
            for layer in asked:
                layer.get_seq_length = self._position.clone
            run = partial(decode, self.step, self._keywords)
            room = _TAPE_BYTES + self.watch.weight_bytes // 8
            self._replay, output = (
                graphs.capture(run, device) if is_cuda else tape.capture(run, room)
            )
            self._after = _host_layers.state_of(host)
        finally:
            for layer in asked:
                vars(layer).pop("get_seq_length", None)
            _host_layers.assign(host, state)
        self._leaves, self.layout = _flattened(output)
        if self._after.keys() != state.keys():
            raise CaptureError("its cache's layers change their form")
        if self.watch.has_changed():
            raise CaptureError("the model changes its own attributes in a step")

    def replay(self, step: Decode, keywords: Keywords, state: State) -> tuple[list[Any], State]:
        """The leaves of the output, and the state that the host's layers are to take."""
        self.replays += 1
        self._position.fill_(step.after.mask.shape[1] - 1)
        self.step.plan.copy_from(step.plan)
        own = (*_tensors(self._keywords), *_tensors(self._before))
        for target, x in zip(own, (*_tensors(keywords), *_tensors(state)), strict=True):
            if target is not x:
                target.copy_(x)
        self._replay()
        after = dict(self._after)
        for place, x in after.items():
            if type(x) is int:
                after[place] = state[place] + x - self._before[place]
            elif isinstance(x, Tensor) and x is not self._before[place]:
                after[place] = x.clone()
        return [x.clone() if isinstance(x, Tensor) else x for x in self._leaves], after


def _flattened(output: Any) -> tuple[list[Any], Any]:
    """The class `Cache` stands for the cache, which a recording must not keep alive."""
    leaves, layout = tree_flatten(output, lambda x: isinstance(x, Cache))
    return [Cache if isinstance(x, Cache) else x for x in leaves], layout


def _tensors(values: dict[Any, Any]) -> list[Tensor]:
    return [x for x in tree_flatten(list(values.values()))[0] if isinstance(x, Tensor)]


def _described(x: Any) -> object:
    if isinstance(x, Tensor):
        return x.shape, x.dtype, x.device
    if isinstance(x, dict):
        return [(name, _described(value)) for name, value in x.items()]
    if isinstance(x, list | tuple):
        return list(map(_described, x))
    return x.is_causal if type(x) is _masks.LazyMask else x


def _agree(ours: Any, theirs: Any) -> bool:
    """They did the same arithmetic. But torch's attention rounds otherwise on another thread."""
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and bool(ours == theirs)
    if ours.shape != theirs.shape or not ours.is_floating_point():
        return torch.equal(ours, theirs)
    a, b = (x.float().nan_to_num(0, 0, 0) for x in (ours, theirs))
    is_close = (a - b).norm() <= max(torch.finfo(ours.dtype).eps, 1e-5) * b.norm()
    return bool(is_close) and torch.equal(ours.isfinite(), theirs.isfinite())
