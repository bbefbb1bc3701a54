"""Prefills a prompt from where the caller's cache, or an earlier call, has left off."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.integrations.transformers import chunks, generation, shortcuts
from sfi_cuda.integrations.transformers.cache import convert, edits
from sfi_cuda.integrations.transformers.cache.paged import PagedLayer, find_state
from sfi_cuda.integrations.transformers.generation import Generation
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.passes import Setup
from sfi_cuda.integrations.transformers.reuse import checkpoints
from sfi_cuda.integrations.transformers.reuse.identity import attributes_of, origin_of
from sfi_cuda.integrations.transformers.reuse.media import Media
from sfi_cuda.integrations.transformers.reuse.prefix_cache import PrefixCache
from sfi_cuda.integrations.transformers.reuse.rewind import Prompt, rewind, shared_width

# The next prompt often lacks the last few tokens of this one, such as the opening of a thought.
_TAIL = 16
_PER_TOKEN = ("position_ids", "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")

Feed = Callable[[int | None, bool], Any]
"""Prefills the prompt up to a column, or to its end, with or without its media."""


class PromptPrefill(Override):
    """`generate` calls `_prefill` once it has checked and expanded its arguments."""

    def __init__(self, model: Any, decoder: Any, setup: Setup, media: Media, tokens: int) -> None:
        """`tokens` is the size of the prefix cache."""
        super().__init__(model, "_prefill")
        self._decoder, self._setup, self._media = decoder, setup, media
        self._prefixes = PrefixCache(tokens, decoder.config, setup, media) if tokens else None
        names = inspect.signature(model.forward).parameters
        self._keyword = "cache" if "cache" in names else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in names else {}

    def call(self, ids: Tensor, config: Any, kwargs: dict[str, Any], **options: Any) -> Any:
        cache, mask = kwargs.get(self._keyword), kwargs.get("attention_mask")
        call = generation.of(self._decoder, cache)
        length = getattr(config, "_mask_length", None) if mask is None else mask.shape[1]
        if call is None or cache is None or getattr(config, "is_assistant", False):
            return self.stock(ids, config, kwargs, **options)
        call.is_cache_returned |= bool(config.return_dict_in_generate)
        if not (call.is_cache_returned or self._prefixes):
            return self.stock(ids, config, kwargs, **options)
        mask = torch.ones_like(ids) if mask is None else mask
        media, device = self._media.digest(call.arguments), self._device(ids)
        prompt = Prompt(ids.to(device), mask.to(device, torch.bool), media)

        def feed(end: int | None, takes_media: bool) -> Any:
            own = options if takes_media or not media else options | {"is_first_iteration": False}
            if end is None:
                return self.stock(ids, config, kwargs, **own)
            part = {x: kwargs[x][..., :end] for x in _PER_TOKEN if kwargs.get(x) is not None}
            part["attention_mask"] = mask[:, :end]
            return self.stock(ids[:, :end], config, kwargs | part, **own)

        is_whole = length == ids.shape[-1] and kwargs.get("inputs_embeds") is None
        if not (is_whole and (call.is_cache_given or self._prefixes)):
            return self._feed(call, cache, prompt.media, feed, {}, takes=True)
        known = {self._keyword, "attention_mask", *_PER_TOKEN, *self._media.names_in(kwargs)}
        known -= {"position_ids"} if call.arguments.get("position_ids") is not None else set()
        known |= {"logits_to_keep"} if kwargs.get("logits_to_keep") == 1 else set()
        arguments = kwargs | {"output_hidden_states": config.output_hidden_states}
        call.whole_prefill = self._why_whole(cache, arguments, known)
        return self._reuse(call, cache, prompt, ids.shape[1] - 1, feed)

    def prefill(self, call: Generation, ids: Tensor, cache: Any) -> None:
        """As `generate` would, but the cache may end up holding all of `ids` with no pass."""
        ids = ids.to(self._device(ids))

        def feed(end: int | None, takes_media: bool) -> None:
            if (new := ids[:, int(cache.get_seq_length()) : end]).numel():
                self.owner(new, use_cache=True, **{self._keyword: cache}, **self._last_only)

        self._media.start_afresh()
        call.whole_prefill = self._why_whole(cache, {}, set())
        prompt = Prompt(ids, torch.ones_like(ids, dtype=torch.bool), "")
        call.origin = origin_of(self.owner, self._setup.config)
        self._reuse(call, cache, prompt, ids.shape[1], feed)

    def finish(self, call: Generation, kv: LocalCache, layers: list[Any]) -> None:
        """After the call, even if it was cancelled."""
        is_edited = any(isinstance(x, PagedLayer) and x.unpaged is not None for x in layers)
        if is_edited or not (kv.is_whole and kv.width):
            return
        if call.is_cache_returned:
            origin = call.origin or origin_of(self.owner, self._setup.config, may_recall=True)
            kv.transcript = kv.transcript.filled_by(origin)
        is_alike = shortcuts.rotates_alike(self._decoder.config, call.prompt_width, kv.width)
        if self._prefixes and call.uses_prefixes and is_alike:
            # If the model has changed during the call, its key differs, and nothing is kept.
            self._prefixes.keep((call.origin, attributes_of(self.owner)), kv, layers)

    def _why_whole(self, cache: Any, arguments: dict[str, Any], known: set[str]) -> str | None:
        if not self._setup.can_continue:
            return "its linear layers cannot continue a prompt"
        reason = shortcuts.why_not_split(self._decoder, arguments, known)
        return reason or shortcuts.why_not_skip(self.owner, cache, is_decoder=False)

    def _reuse(self, call: Generation, cache: Any, prompt: Prompt, most: int, feed: Feed) -> Any:
        """At `most` columns are reused: `generate` needs the last for its logits, `prefill` not."""
        state, common = find_state(cache), 0
        if state is not None:
            state.kv.require_whole()
            if state.kv.batch == len(prompt.ids):
                common = self._rewind(call, state.kv, cache, prompt, most)
        elif self._prefixes and not (call.whole_prefill or call.is_cache_given):
            common = self._start_from_prefix(call, cache, prompt, most)
        kv = state.kv if (state := find_state(cache)) else None
        kept = kv.width if kv else 0
        takes_media = not kept or bool(self._media.places(prompt.ids)[:, kept:].any())
        if kv is not None:
            call.reused = int(kv.mask.sum())
            takes_media |= kv.transcript.media != prompt.media
            if not prompt.media:
                self._media.resume(kv)

        stops = self._stops(call, cache, prompt, kept, common, most)
        try:
            return self._feed(call, cache, prompt.media, feed, stops, takes_media)
        except ValueError:
            # Stock takes media for the new tokens alone. It refuses those of the whole prompt.
            has_cached = prompt.media and self._media.places(prompt.ids)[:, :kept].any()
            if not (kv and has_cached and takes_media and kv.is_whole and kv.width == kept):
                raise
        rewind(self.owner, self._media, kv, cache.layers, prompt, most=0)
        call.reused = 0
        return self._feed(call, cache, prompt.media, feed, {}, takes=True)

    def _rewind(
        self, call: Generation, kv: LocalCache, cache: Any, prompt: Prompt, most: int
    ) -> int:
        width, length = kv.width, prompt.ids.shape[1]
        call.origin = call.origin or origin_of(self.owner, self._setup.config)
        # Without shortcuts, a cache is continued as stock transformers would, or not used at all.
        is_continued = (shared := shared_width(kv.ids, prompt.held_ids())) == width <= most
        is_continued &= self._setup.can_continue or length <= width + 1
        if (
            kv.transcript.origin not in (None, call.origin)
            or (call.whole_prefill and not is_continued)
            or not shortcuts.rotates_alike(self._decoder.config, width, length)
        ):
            most = 0
        common = rewind(self.owner, self._media, kv, cache.layers, prompt, most)
        if length < width and not (shared or kv.width or prompt.media):
            warnings.warn(
                f"the prompt has nothing in common with the {width} cached tokens, which are "
                "dropped: to go on from a cache, pass the whole prompt",
                stacklevel=2,
            )
        return common

    def _stops(
        self, call: Generation, cache: Any, prompt: Prompt, kept: int, common: int, most: int
    ) -> dict[int, bool]:
        """The columns at which the prefill pauses, each with whether it makes a checkpoint."""
        width, stops = prompt.ids.shape[1], {}
        if generation.after_chunk.get() and not chunks.why_whole_is_better(self._setup):
            stops = {kept + x: False for x in chunks.chunk_starts(prompt.ids[:, kept:])[1:]}
        is_kept = call.is_cache_given or call.uses_prefixes or most == width
        if is_kept and self._has_unpaged_layers(cache):
            wanted = {common, width - _TAIL}
            if self._prefixes and call.uses_prefixes:
                wanted |= self._prefixes.last_resorts(width)
            stops |= {x: True for x in wanted if kept + _TAIL < x < width}
        return stops if stops and not call.whole_prefill and self._can_split(prompt) else {}

    def _feed(
        self,
        call: Generation,
        cache: Any,
        media: str,
        feed: Feed,
        stops: dict[int, bool],
        takes: bool,
    ) -> Any:
        """It also makes a checkpoint at the end. If it `takes` media, it feeds them."""
        for end, is_checkpoint in (*sorted(stops.items()), (None, True)):
            output = feed(end, takes)
            if (call.is_cache_returned or call.uses_prefixes) and (state := find_state(cache)):
                if is_checkpoint:
                    checkpoints.take_checkpoint(state.kv, cache.layers)
                self._media.note(state.kv, media if takes else "")
            if end is not None and (after_chunk := generation.after_chunk.get()):
                after_chunk()
        return output

    def _start_from_prefix(self, call: Generation, cache: Any, prompt: Prompt, most: int) -> int:
        assert self._prefixes is not None
        is_default = edits.stock_class(cache) is DynamicCache and not cache.offloading
        if not is_default or (prompt.media and len(prompt.ids) > 1):
            return 0  # A digest covers the media of all rows, and so cannot identify one row's.
        call.origin = call.origin or origin_of(self.owner, self._setup.config)
        call.uses_prefixes, key = True, (call.origin, attributes_of(self.owner))
        if (match := self._prefixes.find(key, prompt, most)) is None:
            return 0
        if match.kv.width:
            layers, numbers = convert.layers_of(cache, self._decoder.config)
            convert.wrap_layers(layers, numbers, match.kv)
            checkpoints.restore(self.owner, layers, match.state.by_row(), match.kv.width)
            edits.install(cache, layers)
        return match.common

    def _has_unpaged_layers(self, cache: Any) -> bool:
        layers, numbers = convert.layers_of(cache, self._decoder.config)
        return any(n not in numbers or hasattr(x, "conv_states") for n, x in enumerate(layers))

    def _can_split(self, prompt: Prompt) -> bool:
        size = len(self.owner.get_input_embeddings().weight)
        return not (
            prompt.media
            or not prompt.mask.all()
            or ((prompt.ids < 0) | (prompt.ids >= size)).any()  # It must fail before any is fed.
            or not shortcuts.rotates_alike(self._decoder.config, 1, prompt.ids.shape[1])
        )

    def _device(self, ids: Tensor) -> torch.device:
        device: torch.device = self.owner.device
        return ids.device if device.type == "meta" else device


def note_own_pass(model: Any, kv: LocalCache, layers: list[Any], tokens: int) -> None:
    """Notes what a later prompt, or `save_cache`, needs to know of a pass outside `generate`."""
    if tokens > 1:
        checkpoints.take_checkpoint(kv, layers)
    if tokens > 1 or kv.transcript.origin is None:
        kv.transcript = kv.transcript.filled_by(origin_of(model, kv.config, may_recall=True))
