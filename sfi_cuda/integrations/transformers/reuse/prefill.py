"""Reads a prompt from where the caller's cache, or an earlier call, has left off."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers.cache.convert import dress, find_adopted, layers_of
from sfi_cuda.integrations.transformers.generation import Generation, generation_of
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.reuse import checkpoints as _checkpoints
from sfi_cuda.integrations.transformers.reuse.identity import LONG_PROMPT, origin_of
from sfi_cuda.integrations.transformers.reuse.media import Media
from sfi_cuda.integrations.transformers.reuse.prefix_cache import PrefixCache
from sfi_cuda.integrations.transformers.reuse.rewind import (
    Prompt,
    rewind,
    rotates_alike,
    shared_width,
)
from sfi_cuda.integrations.transformers.shortcuts import behaviour_of, has_users_mode, users_code_in

# The next prompt often lacks the last few tokens of this one, such as the opening of a thought.
_TAIL = 16
_BY_TOKEN = ("position_ids", "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


class ReadPrompt(Override):
    """`generate` calls `_prefill` once it has checked and expanded its arguments."""

    def __init__(
        self, model: Any, decoder: Any, config: Config, media: Media, prefix_tokens: int
    ) -> None:
        super().__init__(model, "_prefill")
        self._decoder, self._config, self._media = decoder, config, media
        self.can_continue = True
        """Whether a pass of several tokens takes up the linear layers' states. Jamba's does not."""
        self._prefixes = (
            PrefixCache(prefix_tokens, decoder.config, media) if prefix_tokens else None
        )
        names = inspect.signature(model.forward).parameters
        self._keyword = "cache" if "cache" in names else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in names else {}

    def call(self, ids: Tensor, config: Any, kwargs: dict[str, Any], **options: Any) -> Any:
        cache, mask = kwargs.get(self._keyword), kwargs.get("attention_mask")
        generation = generation_of(self._decoder, cache)
        length = getattr(config, "_mask_length", None) if mask is None else mask.shape[1]
        is_whole = length == ids.shape[-1] and kwargs.get("inputs_embeds") is None
        if generation is None or cache is None or getattr(config, "is_assistant", False):
            return self.stock(ids, config, kwargs, **options)
        generation.hands_out |= bool(config.return_dict_in_generate)
        if not (generation.hands_out or self._prefixes):
            return self.stock(ids, config, kwargs, **options)
        mask = torch.ones_like(ids) if mask is None else mask
        media = self._media.digest(generation.arguments)
        device = self._device(ids)
        prompt = Prompt(ids.to(device), mask.to(device, torch.bool), media)

        def read(end: int | None, takes_media: bool) -> Any:
            own = options if takes_media or not media else options | {"is_first_iteration": False}
            if end is None:
                return self.stock(ids, config, kwargs, **own)
            part = {x: kwargs[x][..., :end] for x in _BY_TOKEN if kwargs.get(x) is not None}
            part["attention_mask"] = mask[:, :end]
            return self.stock(ids[:, :end], config, kwargs | part, **own)

        if not is_whole:
            return self._read(generation, cache, prompt, read, [], takes_media=True)
        # These want something of every token, or change what one computes.
        is_plain = not (config.output_hidden_states or kwargs.get("output_router_logits"))
        is_plain &= kwargs.get("logits_to_keep", 1) == 1
        is_plain &= generation.arguments.get("position_ids") is None
        return self._reuse(generation, cache, prompt, ids.shape[1] - 1, read, is_plain)

    def prefill(self, generation: Generation, ids: Tensor, cache: Any) -> None:
        """As `generate` would, but the cache may end up holding all of `ids` with no pass."""
        ids = ids.to(self._device(ids))

        def read(end: int | None, takes_media: bool) -> None:
            if (new := ids[:, int(cache.get_seq_length()) : end]).numel():
                self.owner(new, use_cache=True, **{self._keyword: cache}, **self._last_only)

        self._media.start_afresh()
        prompt = Prompt(ids, torch.ones_like(ids, dtype=torch.bool), "")
        self._reuse(generation, cache, prompt, ids.shape[1], read, is_plain=True)

    def finish(self, generation: Generation, owner: LocalCache, layers: list[Any]) -> None:
        """After the call, even if it was cancelled."""
        if generation.hands_out:
            origin = generation.origin or origin_of(
                self.owner, self._config, owner.width < LONG_PROMPT
            )
            owner.transcript = owner.transcript.filled_by(origin)
        is_alike = rotates_alike(self._decoder.config, generation.prompt_width, owner.width)
        if self._prefixes and generation.model and is_alike:
            self._prefixes.keep(generation.model, owner, layers)

    def _reuse(
        self,
        generation: Generation,
        cache: Any,
        prompt: Prompt,
        most: int,
        read: Callable[[int | None, bool], Any],
        is_plain: bool,
    ) -> Any:
        """At `most` columns are reused: `generate` needs the last for its logits, `prefill` not."""
        found, common, width = find_adopted(cache), 0, prompt.ids.shape[1]
        if found is not None:
            found.shared.owner.require_whole()
            if found.shared.owner.batch == len(prompt.ids):
                common = self._rewind(generation, found.shared.owner, cache, prompt, most)
        elif self._prefixes and is_plain and not generation.is_given and _is_usual(cache):
            common = self._start_from_prefix(generation, cache, prompt, most)
        found, kept = find_adopted(cache), 0
        if found is not None:
            owner, kept = found.shared.owner, found.shared.owner.width
            generation.reused = int(owner.mask.sum())
            if not prompt.media:
                self._media.resume(owner)
        takes_media = not kept or bool(self._media.places(prompt.ids)[:, kept:].any())
        takes_media |= found is not None and found.shared.owner.transcript.media != prompt.media

        stops: list[int] = []
        is_kept = generation.is_given or generation.model or most == width
        if is_plain and is_kept and self._may_stop(cache, prompt):
            stops = [x for x in sorted({common, width - _TAIL}) if kept + _TAIL < x < width]
        try:
            return self._read(generation, cache, prompt, read, stops, takes_media)
        except ValueError:
            # Stock takes media for the new tokens alone. It refuses those of the whole prompt.
            has_cached = prompt.media and self._media.places(prompt.ids)[:, :kept].any()
            if not (
                found and has_cached and takes_media and owner.is_whole and owner.width == kept
            ):
                raise
        rewind(self.owner, self._media, owner, cache.layers, prompt, most=0)
        generation.reused = 0
        return self._read(generation, cache, prompt, read, [], takes_media=True)

    def _rewind(
        self, generation: Generation, owner: LocalCache, cache: Any, prompt: Prompt, most: int
    ) -> int:
        width, length = owner.width, prompt.ids.shape[1]
        generation.origin = origin_of(
            self.owner, self._config, may_recall=length - width < LONG_PROMPT
        )
        if owner.transcript.origin not in (None, generation.origin):
            most = 0
        if not self.can_continue and (
            length > width + 1 or shared_width(owner.ids, prompt.ids) < width
        ):
            most = 0
        common = rewind(self.owner, self._media, owner, cache.layers, prompt, most)
        if length < width and most and not (common or prompt.media):
            warnings.warn(
                f"the prompt has nothing in common with the {width} cached tokens, which are "
                "dropped: to go on from a cache, pass the whole prompt",
                stacklevel=2,
            )
        return common

    def _read(
        self,
        generation: Generation,
        cache: Any,
        prompt: Prompt,
        read: Callable[[int | None, bool], Any],
        stops: list[int],
        takes_media: bool,
    ) -> Any:
        """Takes a checkpoint at each stop, and at the end."""
        for end in (*stops, None):
            output = read(end, takes_media)
            if (generation.hands_out or generation.model) and (found := find_adopted(cache)):
                _checkpoints.take_checkpoint(found.shared.owner, cache.layers)
                self._media.note(found.shared.owner, prompt.media if takes_media else "")
        return output

    def _start_from_prefix(
        self, generation: Generation, cache: Any, prompt: Prompt, most: int
    ) -> int:
        assert self._prefixes is not None
        if not self.can_continue or (prompt.media and len(prompt.ids) > 1):
            return 0  # A digest is of all the rows' media, and so cannot tell one row's.
        generation.origin = origin_of(self.owner, self._config)
        generation.model = generation.origin, behaviour_of(self.owner)
        if (match := self._prefixes.find(generation.model, prompt, most)) is None:
            return 0
        if match.owner.width:
            layers, numbers = layers_of(cache, self._decoder.config)
            dress(layers, numbers, match.owner)
            _checkpoints.restore(self.owner, layers, match.state.by_row(), match.owner.width)
            cache.layers[:] = layers
        return match.common

    def _may_stop(self, cache: Any, prompt: Prompt) -> bool:
        """Whether the cache needs checkpoints, and a prompt in several passes goes unnoticed."""
        layers, numbers = layers_of(cache, self._decoder.config)
        is_paged = all(n in numbers and not hasattr(x, "conv_states") for n, x in enumerate(layers))
        size = len(self.owner.get_input_embeddings().weight)
        return not (
            is_paged
            or not self.can_continue
            or prompt.media
            or not prompt.mask.all()
            or ((prompt.ids < 0) | (prompt.ids >= size)).any()  # It must fail before any is read.
            or not rotates_alike(self._decoder.config, 1, prompt.ids.shape[1])
            or users_code_in(self._decoder, cache)
        )

    def _device(self, ids: Tensor) -> torch.device:
        device: torch.device = self.owner.device
        return ids.device if device.type == "meta" else device


def _is_usual(cache: Any) -> bool:
    """Whether it is the cache that `generate` makes by default, and no mode watches the ops."""
    return type(cache) is DynamicCache and not (cache.offloading or has_users_mode())
