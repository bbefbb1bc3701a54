"""The decoder's forward pass, as one transaction on its cache."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sfi_cuda._core.stats import Tally
from sfi_cuda._core.trace import Trace
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.steps import Chain, Decode, Step, steps_of
from sfi_cuda.integrations.transformers.attention import NAMES
from sfi_cuda.integrations.transformers.cache.convert import Adopted, find_adopted
from sfi_cuda.integrations.transformers.cache.paged import Shared, shared_of
from sfi_cuda.integrations.transformers.cache.unpaged import Snapshot, can_roll_back
from sfi_cuda.integrations.transformers.chunks import chunks_of
from sfi_cuda.integrations.transformers.generation import current, generation_of, rereads
from sfi_cuda.integrations.transformers.linear import faster_linears
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.passes import Pass
from sfi_cuda.integrations.transformers.planner import Inputs, Planner
from sfi_cuda.integrations.transformers.replay import Replayer
from sfi_cuda.integrations.transformers.reuse.checkpoints import take_checkpoint
from sfi_cuda.integrations.transformers.reuse.identity import LONG_PROMPT, origin_of
from sfi_cuda.integrations.transformers.reuse.media import Media


class ModelForward(Override):
    """Around the decoder: the head, and in a multimodal model the embeddings."""

    def __init__(self, model: nn.Module, decoder: nn.Module, media: Media, linear: bool) -> None:
        super().__init__(model, "forward")
        self._media = media
        self._linear, self._is_multimodal = linear, decoder.config is not model.config

    def call(self, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args else kwargs.get("input_ids")
        if self._is_multimodal:  # Its decoder gets only embeddings, which show no sentence ends.
            kwargs["sfi_ids"] = ids
        with _linears(self._linear, kwargs.get("inputs_embeds") if ids is None else ids):
            if torch.compiler.is_compiling() or current():
                return self.stock(*args, **kwargs)
            return self._with_media(args, kwargs)

    def _with_media(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A pass of the user's own. `generate` does the same once for its whole prompt."""
        for shared in shared_of(kwargs.get("cache"), kwargs.get("past_key_values")):
            self._media.resume(shared.owner)
        output = self.stock(*args, **kwargs)
        if self._media.among(given := self._media.by_name(args, kwargs)):
            for shared in shared_of(*(output.values() if hasattr(output, "values") else output)):
                self._media.note(shared.owner, self._media.digest(given))
        return output


class Forward(Override):
    """Has a step planned, runs the decoder, and commits. A sequence's state lives on its cache."""

    def __init__(
        self,
        model: nn.Module,
        decoder: nn.Module,
        planner: Planner,
        replayer: Replayer,
        linear: bool,
    ) -> None:
        super().__init__(decoder, "forward")
        self._model = model
        self.planner, self.replayer, self._linear = planner, replayer, linear
        self.tally: Tally | None = None
        self.traces: list[Trace] = []
        self._names = list(inspect.signature(type(decoder).forward).parameters)[1:]
        self._cache_name = "cache" if "cache" in self._names else "past_key_values"

    def __call__(self, *args: Any, sfi_ids: Tensor | None = None, **kwargs: Any) -> Any:
        return (
            self.call(*args, sfi_ids=sfi_ids, **kwargs)
            if self.is_active
            else self.stock(*args, **kwargs)
        )

    def call(self, *args: Any, sfi_ids: Tensor | None, **kwargs: Any) -> Any:
        if args:
            kwargs.update(zip(self._names[: len(args)], args, strict=True))
        model_config = self.owner.config
        if (implementation := model_config._attn_implementation) not in NAMES:
            raise ValueError(
                f"the attention implementation changed to {implementation!r} after "
                "sfi_cuda.patch: patch or unpatch the model"
            )
        if _option(kwargs, model_config, "output_attentions"):
            raise ValueError("a patched model cannot return output_attentions")
        cache, old_name = kwargs.pop("cache", None), kwargs.pop("past_key_values", None)
        cache = old_name if cache is None else cache
        if cache is None and (
            self.owner.training or not _option(kwargs, model_config, "use_cache")
        ):
            if not torch.compiler.is_compiling() and generation_of(self.owner, None):
                raise ValueError("sfi_cuda needs the KV cache: generate with use_cache=True")
            return self.stock(**kwargs)

        ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens = ids if embeds is None else embeds[..., 0]
        if tokens is None:
            raise ValueError("input_ids and inputs_embeds are both missing")
        if tokens.dim() != 2 or not tokens.numel():
            raise ValueError(f"input_ids has shape {list(tokens.shape)}, but must be [batch, n]")
        inputs = Inputs(cache, tokens, sfi_ids if ids is None else ids, kwargs)
        with _linears(self._linear, tokens):
            found = find_adopted(cache)
            if found is not None and (step := self.planner.static(inputs, found)) is not None:
                return self._run(inputs, found, step, is_static=True)
            return self._run_growing(inputs, found)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _run_growing(self, inputs: Inputs, found: Adopted | None) -> Any:
        """Any pass but a static cache's decode step. It is planned on the host."""
        is_own_cache = inputs.cache is None
        if is_own_cache:
            inputs = inputs._replace(cache=DynamicCache(config=self.owner.config))
        found, layers, mask = self.planner.adopt(inputs, found)
        shared, owner, outputs = found.shared, found.shared.owner, []
        with _undone_on_failure(inputs.cache, found, mask.shape[1]):
            inputs.cache.layers[:] = layers
            for chunk, end in chunks_of(self.owner, self.planner, inputs, found, mask):
                step = self.planner.growing(chunk, shared, mask[:, :end], mask.shape[1] - end)
                outputs.append(self._run(chunk, found, step, is_static=False))
        if not owner.capacity:  # A stock cache that grows has new tensors now.
            shared.stale_copies = []
        if len(outputs) > 1:
            outputs[-1].last_hidden_state = torch.cat([x.last_hidden_state for x in outputs], 1)
        if current() is None:  # `generate` does this itself, if its cache outlives it.
            self._note(owner, inputs)
        if is_own_cache and self.tally and rereads(self.owner, inputs.tokens.shape[1]):
            owner.count_into(self.tally)
        if generation := generation_of(self.owner, inputs.cache):
            generation.cache = inputs.cache
        if generation or not (is_own_cache or current()):
            self.tally = owner.tally
        return outputs[-1]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note(self, owner: LocalCache, inputs: Inputs) -> None:
        """What a later prompt, or `save_cache`, will need to know of a pass of the user's own."""
        if (count := inputs.tokens.shape[1]) > 1:
            take_checkpoint(owner, inputs.cache.layers)
        if count > 1 or owner.transcript.origin is None:
            origin = origin_of(self._model, owner.config, may_recall=count < LONG_PROMPT)
            owner.transcript = owner.transcript.filled_by(origin)

    def _run(self, inputs: Inputs, found: Adopted, step: Step | Chain, is_static: bool) -> Any:
        owner = found.shared.owner
        decode = partial(self._decode, found.shared, inputs.cache, is_static)
        try:
            owner.begin(step)
            if self.traces:
                output = self._traced(decode, step, inputs.kwargs)
            elif type(step) is Decode and not torch.compiler.is_compiling():
                output = self.replayer.run(decode, step, inputs, found)
            else:
                output = decode(step, inputs.kwargs)
            if not torch.compiler.is_compiling():
                found.shared.require_no_late_edit()
            ids = inputs.ids
            is_known = ids is not None and ids.shape == inputs.tokens.shape
            owner.note_ids(ids if is_known else None, inputs.tokens.shape[1])
            owner.commit()
        except BaseException as error:
            if owner.step is not None:  # Once the commit has begun, there is no way back.
                is_whole = can_roll_back(found.host_layers) or self._is_bad_id(inputs, error)
                owner.abort(host_is_whole=is_whole)
            raise
        return output

    def _decode(
        self,
        shared: Shared,
        cache: Any,
        is_static: bool,
        step: Step | Chain,
        keywords: dict[str, Any],
    ) -> Any:
        """Runs the stock decoder."""
        running, layers = Pass(step, list(keywords), is_static), shared.owner.layers
        try:
            shared.running = running
            output = self.stock(**keywords, **{self._cache_name: cache}, sfi_pass=running)
        finally:
            shared.running = None
        if len(running.attended) != layers.depth + len(layers.sources):
            raise ValueError(
                f"{type(self.owner).__name__} does not call its attention function once for "
                "each full-attention layer, with the keys that it caches"
            )
        if running.kept_tokens:
            output.last_hidden_state = output.last_hidden_state[:, -running.kept_tokens :]
        return output

    def _traced(self, decode: Any, step: Step | Chain, keywords: dict[str, Any]) -> Any:
        plans = [x.plan for x in steps_of(step) if isinstance(x, Decode)]
        for plan in plans:
            plan.reads = {}
        output = decode(step, keywords)
        for plan in plans:
            for trace in self.traces:
                trace.add(plan, plan.reads or {})
        return output

    def _is_bad_id(self, inputs: Inputs, error: BaseException) -> bool:
        """A token outside the vocabulary fails before any layer has run."""
        ids = inputs.kwargs.get("input_ids")
        if ids is None or not isinstance(error, IndexError):
            return False
        return bool(((ids < 0) | (ids >= len(self.owner.get_input_embeddings().weight))).any())


@contextmanager
def _undone_on_failure(cache: Any, found: Adopted, end: int) -> Iterator[None]:
    """A step takes back its own part. This takes back the host's, and a prompt's earlier chunks."""
    owner, snapshot = found.shared.owner, Snapshot(cache, found.host_layers)
    width = owner.width
    try:
        yield
    except BaseException:
        if owner.is_whole and owner.width < end:
            owner.crop(width)
            owner.is_whole = False
            snapshot.restore()
            owner.is_whole = True
        raise
    snapshot.keep_identities()


def _linears(is_wanted: bool, tokens: Any) -> AbstractContextManager[object]:
    return faster_linears(tokens) if is_wanted and isinstance(tokens, Tensor) else nullcontext()


def _option(kwargs: dict[str, Any], model_config: Any, name: str) -> Any:
    value = kwargs.get(name)
    return getattr(model_config, name, None) if value is None else value
