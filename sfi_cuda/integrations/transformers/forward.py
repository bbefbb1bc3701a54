"""The decoder's forward pass, as one transaction on its cache."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from transformers import DynamicCache

from sfi_cuda import ops
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._core.stats import Tally
from sfi_cuda._core.trace import Trace
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.steps import Decode, DraftSteps, Step, steps_of
from sfi_cuda._native import device as _device
from sfi_cuda._native.faults import CHANGED_MASK, STEP_CAUSES
from sfi_cuda.integrations.transformers import generation, masks
from sfi_cuda.integrations.transformers.attention import NAMES
from sfi_cuda.integrations.transformers.cache import convert, edits, paged
from sfi_cuda.integrations.transformers.cache.paged import CacheState
from sfi_cuda.integrations.transformers.cache.unpaged import Snapshot, can_roll_back
from sfi_cuda.integrations.transformers.chunks import chunks
from sfi_cuda.integrations.transformers.compile import is_static_step, plan_static
from sfi_cuda.integrations.transformers.linear import faster_linears
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.passes import Inputs, Pass, Setup, this_thread
from sfi_cuda.integrations.transformers.replay import Replayer
from sfi_cuda.integrations.transformers.reuse.prefill import note_own_pass

# A cache's width, layers and sliding windows before a pass. A static step needs none.
_Before = tuple[int, list[Any], Snapshot] | None


class DecoderForward(Override):
    """All state of a sequence lives on its cache. This object has only the patch's setup."""

    def __init__(
        self, model: nn.Module, decoder: nn.Module, setup: Setup, replayer: Replayer, linear: bool
    ) -> None:
        super().__init__(decoder, "forward")
        self._model, self._setup, self.replayer, self._linear = model, setup, replayer, linear
        self._names = list(inspect.signature(type(decoder).forward).parameters)[1:]
        self._cache_name = "cache" if "cache" in self._names else "past_key_values"
        self.tally: Tally | None = None
        self.traces: list[Trace] = []

    def __call__(self, *args: Any, sfi_ids: Tensor | None = None, **kwargs: Any) -> Any:
        if not self.is_active:
            return self.stock(*args, **kwargs)
        kwargs.update(zip(self._names[: len(args)], args, strict=True))
        if (inputs := self._inputs(kwargs, sfi_ids)) is None:
            return self.stock(**kwargs)
        with faster_linears(inputs.tokens, self._linear):
            state = paged.find_state(inputs.cache)
            if state is None or not is_static_step(inputs, state, self._setup.config):
                return self._planned_on_host(inputs, state)
            if not is_compiling():
                _require_usable(state)
            try:
                return self._decode_step(inputs, state, None)
            except BaseException as error:
                self._undo(inputs, state.kv, error, None)
                raise

    def _decode_step(self, inputs: Inputs, state: CacheState, mask: Tensor | None) -> Any:
        """One new token in each row. A static cache's step has no `mask` of a growing width."""
        # A GPU starts on the recorded step at once, and works while the host does the rest.
        may_replay, is_launched = not (self.traces or is_compiling()), False
        if may_replay and mask is not None and _device.is_async_device(mask):
            is_launched = self.replayer.launch(inputs, state, mask, self._tokens(inputs.ids, 0))
        # Grow the cache, and run the schedule, which makes each row slow, fast or dense.
        if mask is None:
            step = plan_static(inputs, state.kv, self._tokens(inputs.ids, 0))
        else:
            step = self._plan(inputs, state, mask, prompt_end=mask.shape[1] - 1)
        # Run the decoder, or its recording. Each attention call is one `sfi_layer_step`.
        state.kv.begin(step)
        run = partial(self._run_decoder, state, inputs.cache, mask is None)
        if may_replay:
            output = self.replayer.run(run, step, inputs, state, is_launched)
        else:
            output = run(step, inputs.kwargs)
        # Only now does the token become part of the sequence.
        _commit(inputs, state)
        return output

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _prefill(self, inputs: Inputs, state: CacheState, mask: Tensor, prompt_end: int) -> Any:
        """The prompt's tokens, and any draft tokens after them, in chunks if there are many."""
        parts, reason = chunks(self.owner, self._setup, inputs)
        end, outputs = mask.shape[1], []
        for chunk, later in parts:
            step = self._plan(chunk, state, mask[:, : end - later], prompt_end, later)
            state.kv.begin(step)
            outputs.append(self._run_decoder(state, inputs.cache, False, step, chunk.kwargs))
            _commit(chunk, state)
        if len(outputs) > 1:
            outputs[-1].last_hidden_state = torch.cat([x.last_hidden_state for x in outputs], 1)
        state.kv.tally.whole_prefill = reason
        return outputs[-1]

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _planned_on_host(self, inputs: Inputs, state: CacheState | None) -> Any:
        """Any pass but a static cache's decode step."""
        is_own_cache = inputs.cache is None
        if is_own_cache:
            inputs = inputs._replace(cache=DynamicCache(config=self.owner.config))
        cache, count = inputs.cache, inputs.tokens.shape[1]
        state, layers, mask, prompt_end = self._prepare(inputs, state)
        kv, end, former_layers = state.kv, mask.shape[1], list(cache.layers)
        windows = [x for x in layers if type(x) is not paged.PagedLayer and can_roll_back([x])]
        before = end - count, former_layers, Snapshot(windows)
        try:
            edits.install(cache, layers)
            if count == 1 and prompt_end < end:
                output = self._decode_step(inputs, state, mask)
            else:
                output = self._prefill(inputs, state, mask, prompt_end)
        except BaseException as error:
            self._undo(inputs, kv, error, before)
            raise
        self._finish(inputs, state, former_layers, is_own_cache)
        return output

    def _inputs(self, kwargs: dict[str, Any], outer_ids: Tensor | None) -> Inputs | None:
        """Checks the arguments. None if the pass keeps no cache, and so runs as a stock one."""
        config = self.owner.config
        if (implementation := config._attn_implementation) not in NAMES:
            raise ValueError(
                f"the attention implementation changed to {implementation!r} after "
                "sfi_cuda.patch: patch or unpatch the model"
            )
        if _option(kwargs, config, "output_attentions"):
            raise ValueError("a patched model cannot return output_attentions")
        cache, old_name = kwargs.pop("cache", None), kwargs.pop("past_key_values", None)
        cache = old_name if cache is None else cache
        if cache is None and (self.owner.training or not _option(kwargs, config, "use_cache")):
            if not is_compiling() and generation.of(self.owner, None):
                raise ValueError("sfi_cuda needs the KV cache: generate with use_cache=True")
            return None
        ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens = ids if embeds is None else embeds[..., 0]
        if tokens is None:
            raise ValueError("input_ids and inputs_embeds are both missing")
        if tokens.dim() != 2 or not tokens.numel():
            raise ValueError(f"input_ids has shape {list(tokens.shape)}, but must be [batch, n]")
        return Inputs(cache, tokens, outer_ids if ids is None else ids, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _prepare(
        self, inputs: Inputs, state: CacheState | None
    ) -> tuple[CacheState, list[Any], Tensor, int]:
        """Pages the cache if need be. Also returns the layers that it is to hold, the padding of
        all its tokens, and the column from which new tokens are decode steps."""
        if _device.is_capturing(inputs.tokens):
            raise ValueError("only a decode step with a StaticCache can be captured as a graph")
        if state is not None:
            state.kv.require_whole()
        if state is not None and (state.kv.width or state.kv.batch == len(inputs.tokens)):
            layers, width = inputs.cache.layers, state.kv.width
        else:
            state, (layers, numbers) = None, convert.layers_of(inputs.cache, self.owner.config)
            width = int(layers[numbers[0]].get_seq_length())
        prompt_end = generation.prompt_end(self.owner, inputs, width)
        given = inputs.kwargs.get("attention_mask")
        mask = masks.padding(given, inputs.tokens, width)
        if given is not None:
            inputs.kwargs["attention_mask"] = masks.for_paged_layers(given, mask)
        state = state or convert.convert(layers, numbers, mask[:, :width], self._setup.is_latent)
        if len(mask) != state.kv.batch:
            raise ValueError(f"the input has {len(mask)} rows, but the cache has {state.kv.batch}")
        state.kv.require_capacity(mask.shape[1])
        if width:
            _require_usable(state)
        return state, layers, mask, prompt_end

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _plan(
        self, inputs: Inputs, state: CacheState, mask: Tensor, prompt_end: int, later: int = 0
    ) -> Step | DraftSteps:
        """`mask` covers the cached tokens and the new ones. The pass has `later` more in chunks."""
        kv, end = state.kv, mask.shape[1]
        width = end - inputs.tokens.shape[1]
        prompt_end, faults = min(max(prompt_end, width), end), None
        # On CUDA, comparing the masks on the host would make a decode step wait.
        if prompt_end == width and _device.is_async_device(mask):
            faults = (mask[:, :width] != kv.mask).any(1).int() * CHANGED_MASK
        else:
            ops.check_faults()
            if not torch.equal(mask[:, :width], kv.mask):
                raise ValueError(STEP_CAUSES[CHANGED_MASK])
        tokens = [self._tokens(inputs.ids, column - width) for column in range(prompt_end, end)]
        call = generation.of(self.owner, inputs.cache)
        unfed = call.prompt_width - end if call else 0
        state.in_prompt = unfed > 0
        kv.configure(self._setup.config, self._setup.too_wide, self._setup.cuda_channels)
        selects = not later or bool(tokens)  # A chunk that another follows need not.
        return kv.plan(mask, prompt_end, tokens, faults, max(later, unfed), selects)

    def _tokens(self, ids: Tensor | None, column: int) -> DecodeTokens | None:
        """What the schedule needs to see the end of a sentence."""
        if (boundaries := self._setup.boundaries) is None:
            return None
        if ids is None:
            raise ValueError("a decode step needs input_ids: inputs_embeds show no sentence ends")
        if boundaries.device != ids.device:
            boundaries = self._setup.boundaries = boundaries.to(ids.device)
        return DecodeTokens(ids[:, column].int(), boundaries)

    def _run_decoder(
        self, state: CacheState, cache: Any, is_static: bool, step: Step | DraftSteps, kwargs: Any
    ) -> Any:
        running, layers = Pass(state.kv, step, list(kwargs), is_static), state.kv.layers
        traced = [x.plan for x in steps_of(step) if isinstance(x, Decode)] if self.traces else []
        for plan in traced:
            plan.reads = {}
        outer = this_thread.running  # A hook may run a patched model too.
        try:
            this_thread.running = running
            output = self.stock(**kwargs, **{self._cache_name: cache})
        finally:
            this_thread.running = outer
        if len(running.attended) != layers.depth + len(layers.sources):
            raise ValueError(
                f"{type(self.owner).__name__} does not call its attention function once for "
                "each full-attention layer, with the keys that it caches"
            )
        if running.kept_tokens:
            output.last_hidden_state = output.last_hidden_state[:, -running.kept_tokens :]
        for plan in traced:
            for trace in self.traces:
                trace.add(plan, plan.reads or {})
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _finish(
        self, inputs: Inputs, state: CacheState, former_layers: list[Any], is_own_cache: bool
    ) -> None:
        kv, count = state.kv, inputs.tokens.shape[1]
        convert.keep_identities(inputs.cache, former_layers)
        state.note_unpaged(paged.unpaged_layers(inputs.cache))
        if not kv.capacity:  # A stock cache that grows has new tensors now.
            state.stale_copies = []
        if generation.current() is None:  # `generate` does this itself, if its cache outlives it.
            note_own_pass(self._model, kv, inputs.cache.layers, count)
        if is_own_cache and self.tally and generation.starts_over(self.owner, count):
            kv.count_into(self.tally)
        if call := generation.of(self.owner, inputs.cache):
            call.cache = inputs.cache
        if call or not (is_own_cache or generation.current()):
            self.tally = kv.tally

    def _undo(self, inputs: Inputs, kv: LocalCache, error: BaseException, before: _Before) -> None:
        """On failure, restores the unpaged layers, and removes the prompt's earlier chunks."""
        if kv.step is not None:  # Once a commit has begun, there is no way back.
            is_intact, ids = can_roll_back(inputs.cache.layers), inputs.kwargs.get("input_ids")
            if isinstance(error, IndexError) and ids is not None:  # Bad ids fail before a layer.
                size = len(self.owner.get_input_embeddings().weight)
                is_intact |= bool(((ids < 0) | (ids >= size)).any())
            kv.abort(is_intact)
        if before is not None and kv.is_whole and kv.width < before[0] + inputs.tokens.shape[1]:
            width, layers, snapshot = before
            kv.crop(width, snapshot.restore)
            inputs.cache.layers[:] = layers


def _commit(inputs: Inputs, state: CacheState) -> None:
    if not is_compiling():
        state.require_no_late_edit()
    is_known = inputs.ids is not None and inputs.ids.shape == inputs.tokens.shape
    state.kv.note_ids(inputs.ids if is_known else None, inputs.tokens.shape[1])
    state.kv.commit()


def _require_usable(state: CacheState) -> None:
    """For a pass that reads cached tokens."""
    state.require_no_late_edit()
    if forward_ad._current_level >= 0:
        raise ValueError(
            "sfi_cuda's KV cache keeps no tangents, so forward-mode differentiation cannot go on "
            "from it: run the whole sequence in one pass, or unpatch the model"
        )


def _option(kwargs: dict[str, Any], model_config: Any, name: str) -> Any:
    value = kwargs.get(name)
    return getattr(model_config, name, None) if value is None else value
