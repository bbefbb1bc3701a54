"""Records a decode step of the decoder once, and replays it in place of the later ones.

Each step is still planned and committed eagerly. Only its tensors reach the recording, as copies.
On CUDA, a graph that has served for a while is captured again, with its small ops fused.

A step changes no shape or address until the cache moves. But even code that `shortcuts` allows can
do what a recording cannot repeat, so there are four guards:

- The recorder refuses an op that reads a tensor's values, or draws random numbers.
- The first replay must equal an eager step, which catches a number that changes in every step.
- Each step compares a signature of its shapes, padding, modes and addresses.
- In each step, `Watch` looks for a replaced weight, module, hook or function.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from transformers.cache_utils import Cache, StaticSlidingWindowLayer

from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._local.steps import Decode
from sfi_cuda._native import device as _device
from sfi_cuda._native import graphs, tape
from sfi_cuda._native.dataflow import Dataflow
from sfi_cuda._native.fusion import Fusion
from sfi_cuda._native.graphs import CaptureError
from sfi_cuda.integrations.transformers import generation, masks, shortcuts
from sfi_cuda.integrations.transformers.cache import unpaged
from sfi_cuda.integrations.transformers.cache.paged import CacheState, unpaged_layers
from sfi_cuda.integrations.transformers.cache.unpaged import Attributes
from sfi_cuda.integrations.transformers.passes import Inputs
from sfi_cuda.integrations.transformers.watch import Watch

Keywords = dict[str, Any]
Decoder = Callable[[Decode, Keywords], Any]
"""Runs the stock decoder."""

# Recording costs several eager steps, so a short generation is better off without. These also warm
# up whatever libraries set up at their first call.
_EAGER_STEPS = 4
_WORTH_IT = 16  # replays. After a recording that served fewer, the next waits twice as long.
# Fusing costs a second capture, so it waits for this many replays.
_FUSED_AFTER = 12
# How far a fused step may be from an eager one, in units of its dtype's rounding.
_FUSED_ROUNDING = 8
_LEAST_ROUNDING = 1e-5  # In fp32, the errors of a whole step far exceed one operation's.
_NOT_YET = "it was not yet recorded and checked, or its shapes still changed"
# A tape keeps every intermediate tensor. It may take this much, plus an eighth of the weights.
_TAPE_BYTES = 128 << 20


class Replayer:
    """A model's recordings, one for each cache that is decoding."""

    def __init__(self, decoder: Any, on_cpu: bool, on_cuda: bool) -> None:
        self._decoder, self._on_cpu, self._on_cuda = decoder, on_cpu, on_cuda
        self._replays: WeakKeyDictionary[CacheState, _Replay] = WeakKeyDictionary()
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has other addresses."""
        return Replayer, (self._decoder, self._on_cpu, self._on_cuda)

    def forget(self, state: CacheState) -> None:
        self._replays.pop(state, None)

    def launch(
        self, inputs: Inputs, state: CacheState, mask: Tensor, tokens: DecodeTokens | None
    ) -> bool:
        """Starts a CUDA graph for a step that is not yet planned, if one seems to fit.

        A step can be repeated until it commits, so `run` may still discard the result.
        """
        replay = self._replays.get(state)
        if replay is None or self._obstacle(inputs, state):
            return False
        if not unpaged.can_roll_back(inputs.cache.layers):  # A graph changes such states in place.
            return False
        return replay.launch(inputs, state, mask, tokens)

    def run(
        self, decode: Decoder, step: Decode, inputs: Inputs, state: CacheState, is_launched: bool
    ) -> Any:
        """The decoder's output for a step that has begun."""
        step.eager_reason = self._obstacle(inputs, state)
        if step.eager_reason is not None:
            return decode(step, inputs.kwargs)
        replay = self._replays.get(state) or self._replays.setdefault(state, _Replay(self._decoder))
        output, step.eager_reason = replay.run(decode, step, inputs, state, is_launched)
        cause = replay.refusal or replay.why_unfused
        if cause and _device.is_async_device(inputs.tokens) and not self._has_warned:
            self._has_warned = True
            lacking = "a CUDA graph" if replay.refusal else "fused ops"
            warnings.warn(
                f"sfi_cuda decodes {type(self._decoder).__name__} without {lacking}, which is "
                f"slower, because {cause}. patch(model, replay=False) silences this.",
                stacklevel=2,
            )
        return output

    def _obstacle(self, inputs: Inputs, state: CacheState) -> str | None:
        is_cuda = _device.is_async_device(inputs.tokens)
        if not (self._on_cuda if is_cuda else self._on_cpu and inputs.tokens.is_cpu):
            return "replay is turned off"
        # The host cannot see there whether a row has been given padding.
        if is_cuda and (state.kv.capacity or not generation.of(self._decoder, inputs.cache)):
            return "on CUDA, only generate with a growing cache replays"
        return shortcuts.active_mode()


class _Replay:
    """Decides when to record a cache's step, checks the recording, and drops a stale one."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder
        self._recording: _Recording | None = None
        self._signature: object = None
        self._repeats, self._patience = 0, _EAGER_STEPS
        self._unfused: _Recording | None = None  # until the fused one has been checked
        self.refusal: str | None = None
        """Why no step of this cache can be replayed."""
        self.why_unfused: str | None = None

    def launch(
        self, inputs: Inputs, state: CacheState, mask: Tensor, tokens: DecodeTokens | None
    ) -> bool:
        if (recording := self._recording) is None or not recording.is_checked:
            return False
        state.kv.reserve(mask)
        keywords, held = self._arguments(inputs, state)
        if self._signature_of(state, mask, None, keywords, held) != self._signature:
            return False
        state.kv.plan_ahead(recording.step, mask, tokens)
        recording.launch(mask, keywords, held)
        return True

    def run(
        self, decode: Decoder, step: Decode, inputs: Inputs, state: CacheState, is_launched: bool
    ) -> tuple[Any, str | None]:
        """The output, and unless it was replayed the reason why not."""
        if self.refusal is not None:
            return decode(step, inputs.kwargs), self.refusal
        (keywords, held), mask = self._arguments(inputs, state), step.after.mask
        layers, recording = unpaged_layers(inputs.cache), self._recording
        signature = self._signature_of(state, mask, step.after.seq_lens, keywords, held)
        if signature != self._signature or (recording and recording.watch.has_changed()):
            if recording is not None:
                self._patience = (
                    _EAGER_STEPS if recording.replays >= _WORTH_IT else 2 * self._patience
                )
            self._signature, self._repeats = signature, 1
            self._recording = self._unfused = None
            return decode(step, inputs.kwargs), _NOT_YET

        self._repeats += 1
        fixed = inputs._replace(kwargs=keywords)
        if recording is None:
            is_due = self._repeats > self._patience
            refusal = self._start(decode, step, fixed, state) if is_due else None
            # The first replay is the next step's, where a number that was frozen is out of date.
            output = decode(step, inputs.kwargs)
            self.refusal = refusal  # Only now is it clear that the input was not at fault.
            return output, refusal or _NOT_YET
        if not is_launched:
            recording.step.plan.copy_from(step.plan)
            recording.launch(mask, keywords, held)
        leaves, after = recording.results(held)
        if is_launched:  # The graph started before the plan could refuse a row.
            leaves[0].masked_fill_(step.after.seq_lens[:, None, None] < 0, torch.nan)
        if recording.is_checked:
            if recording.replays >= _FUSED_AFTER and not self.why_unfused:
                self._fuse(recording, decode, step, fixed, state)
            unpaged.assign(layers, after)
            step.plan.count_as(recording.step.plan)
            leaves = [inputs.cache if x is Cache else x for x in leaves]
            return tree_unflatten(leaves, recording.layout), None
        # A step can be repeated until it commits. The eager one comes last, so its writes stay.
        output = decode(step, inputs.kwargs)
        expected = [*_flattened(output)[0], *unpaged.attributes_of(layers).values()]
        self._check(recording, [*leaves, *after.values()], expected)
        return output, self.refusal or _NOT_YET

    def _check(self, recording: _Recording, actual: list[Any], expected: list[Any]) -> None:
        unfused, self._unfused = self._unfused, None
        # Even a state in fp32 has the rounding errors of the hidden states, which come first.
        allowed = _FUSED_ROUNDING * _rounding_of(expected[0].dtype) if unfused else 0
        agree = partial(_agree, allowed=allowed)
        recording.is_checked = len(actual) == len(expected) and all(map(agree, actual, expected))
        if recording.is_checked:
            return
        self._recording, cause = unfused, "its first replay differed from an eager step"
        if unfused:
            self.why_unfused = cause
        else:
            self.refusal = cause

    def _fuse(
        self, plain: _Recording, run: Decoder, step: Decode, inputs: Inputs, state: CacheState
    ) -> None:
        """Captures the step once more. The next step checks that graph."""
        flow, plain.flow = plain.flow, None
        if flow is None or not (fusion := Fusion(flow)).replaced:
            return
        fusion.warm_up()
        try:
            fused = _Recording(self._decoder, run, step, inputs, state, fusion)
        except CaptureError as error:
            self.why_unfused = str(error)
            return
        fused.replays = plain.replays
        self._recording, self._unfused = fused, plain

    def _start(self, run: Decoder, step: Decode, inputs: Inputs, state: CacheState) -> str | None:
        """Records the step, or returns why it cannot."""
        if any(isinstance(x, StaticSlidingWindowLayer) for x in inputs.cache.layers):
            return "its static sliding windows count on the host"
        if refusal := shortcuts.why_not_skip(self._decoder, inputs.cache, is_decoder=True):
            return refusal
        try:
            self._recording = _Recording(self._decoder, run, step, inputs, state)
        except CaptureError as error:
            return str(error)
        return None

    def _arguments(self, inputs: Inputs, state: CacheState) -> tuple[Keywords, Attributes]:
        """What a recording takes copies of: the keywords, and the unpaged layers' attributes."""
        keywords = inputs.kwargs
        if not state.kv.capacity:  # The mask grows, so a recording cannot take it.
            config = self._decoder.config
            keywords = masks.of_fixed_size(config, inputs.cache, keywords, inputs.tokens)
        return keywords, unpaged.attributes_of(unpaged_layers(inputs.cache))

    def _signature_of(
        self,
        state: CacheState,
        mask: Tensor,
        seq_lens: Tensor | None,
        keywords: Keywords,
        held: Attributes,
    ) -> object:
        """All that a recording freezes, beside the model. On CUDA it needs no `seq_lens`."""
        kv, width, padding = state.kv, mask.shape[1], None
        is_wide = width > (getattr(self._decoder.config, "sliding_window", None) or 0)
        if not (seq_lens is None or _device.is_async_device(mask) or kv.capacity):
            padding = [width - n for n in seq_lens.tolist()]
        device = mask.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        modes = autocast, torch.is_inference_mode_enabled()
        fixed = {place: None if type(x) is int else x for place, x in held.items()}
        tensors = _described(keywords), _described(fixed)
        return kv.layers.version, kv.config.selects_at(width), is_wide, padding, modes, tensors


class _Recording:
    """One step, on its own copies of the inputs and of the unpaged layers' tensors."""

    def __init__(
        self,
        decoder: Any,
        decode: Decoder,
        step: Decode,
        inputs: Inputs,
        state: CacheState,
        fusion: Fusion | None = None,
    ) -> None:
        cache, keywords = inputs.cache, inputs.kwargs
        self.watch, self.step = Watch(decoder), step.frozen()
        self.replays, self.is_checked = 0, False
        device, layers = step.after.mask.device, unpaged_layers(cache)
        self._position = torch.full((), state.kv.width, device=device)
        self._keywords = tree_map_only(Tensor, torch.clone, keywords)
        held = unpaged.attributes_of(layers)
        self._before: Attributes = tree_map_only(Tensor, torch.clone, held)
        is_cuda = _device.is_async_device(self._position)
        self.flow = Dataflow() if is_cuda and fusion is None else None
        """The ops of a graph that is yet to be fused. A tape must keep an eager step's bits."""

        def run() -> Any:
            with fusion or self.flow or nullcontext():
                return decode(self.step, self._keywords)

        # A model that asks for its position gets a tensor, so that no number is frozen.
        asked = [] if state.kv.capacity else cache.layers
        try:
            unpaged.assign(layers, self._before)
            for layer in asked:
                layer.get_seq_length = self._position.clone
            room = _TAPE_BYTES + self.watch.weight_bytes // 8
            self._replay, output = (
                graphs.capture(run, device) if is_cuda else tape.capture(run, room)
            )
            self._after = unpaged.attributes_of(layers)
        finally:
            for layer in asked:
                vars(layer).pop("get_seq_length", None)
            unpaged.assign(layers, held)
        self._leaves, self.layout = _flattened(output)
        if self._after.keys() != held.keys():
            raise CaptureError("its cache's layers change their form")
        if self.watch.has_changed():
            raise CaptureError("the model changes its own attributes in a step")

    def launch(self, mask: Tensor, keywords: Keywords, held: Attributes) -> None:
        """Runs the step that its plan now stands for."""
        self._position.fill_(mask.shape[1] - 1)
        own = (*_tensors(self._keywords), *_tensors(self._before))
        for target, x in zip(own, (*_tensors(keywords), *_tensors(held)), strict=True):
            if target is not x:
                target.copy_(x)
        self._replay()

    def results(self, held: Attributes) -> tuple[list[Any], Attributes]:
        """The leaves of the output, and the attributes that the unpaged layers are to take."""
        self.replays += 1
        after = dict(self._after)
        for place, x in after.items():
            if type(x) is int:
                after[place] = held[place] + x - self._before[place]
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
    return x.is_causal if type(x) is masks.LazyMask else x


def _rounding_of(dtype: torch.dtype) -> float:
    device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    return max(torch.finfo(dtype).eps, _LEAST_ROUNDING)


def _agree(ours: Any, theirs: Any, allowed: float) -> bool:
    """They did the same arithmetic. But torch's attention rounds otherwise on another thread."""
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and bool(ours == theirs)
    if ours.shape != theirs.shape or not ours.is_floating_point():
        return torch.equal(ours, theirs)
    a, b = (x.float().nan_to_num(0, 0, 0) for x in (ours, theirs))
    is_close = (a - b).norm() <= max(
        torch.finfo(ours.dtype).eps, _LEAST_ROUNDING, allowed
    ) * b.norm()
    return bool(is_close) and torch.equal(ours.isfinite(), theirs.isfinite())
