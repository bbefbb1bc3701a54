"""Images, sound and any other input that changes what a token's id stands for."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.integrations.transformers.reuse.identity import digest_of, settings_of

_TEXT = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"}
_TEXT |= {"labels", "logits_to_keep", "cache", "past_key_values"}
_PLACEHOLDER = re.compile(r"(^|\.)(image|video|audio)_token_(id|index)$")
_SEVERAL = "those of several passes"


class Media:
    def __init__(self, model: Any) -> None:
        settings = settings_of(model.config).items()
        self._placeholders = [x for name, x in settings if _PLACEHOLDER.search(name) and x]
        self._parameters = list(inspect.signature(model.forward).parameters)
        names = {*self._parameters, *MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL} - _TEXT
        # Where there are placeholders, the tokens' types only say again where they are.
        self._names = {x for x in names if not (self._placeholders and "token_type_ids" in x)}
        self._shifted: Any = next((x for x in model.modules() if hasattr(x, "rope_deltas")), None)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of the model's forward pass."""
        return dict(zip(self._parameters, args, strict=False)) | kwargs

    def among(self, kwargs: dict[str, Any]) -> list[Tensor]:
        given = [kwargs[name] for name in sorted(self._names & kwargs.keys())]
        return [x for x in tree_leaves(given) if isinstance(x, Tensor)]

    def names_in(self, kwargs: dict[str, Any]) -> list[str]:
        """The arguments that `digest` covers whole."""
        leaves = {name: tree_leaves(kwargs[name]) for name in self._names & kwargs.keys()}
        return [n for n in leaves if all(isinstance(x, Tensor | None) for x in leaves[n])]

    def digest(self, kwargs: dict[str, Any]) -> str:
        """Empty for text alone."""
        return digest_of(given) if (given := self.among(kwargs)) else ""

    def places(self, ids: Tensor) -> Tensor:
        """True where a token may stand for a medium: everywhere, if the model names no such id."""
        if not self._placeholders:
            return torch.ones_like(ids, dtype=torch.bool)
        return torch.isin(ids, ids.new_tensor(self._placeholders))

    def note(self, kv: LocalCache, digest: str) -> None:
        """After a pass that has read these media."""
        if not digest or (earlier := kv.transcript.media) is None:
            return
        shifts = getattr(self._shifted, "rope_deltas", None)
        if shifts is not None:
            shifts = shifts.repeat_interleave(kv.batch // len(shifts), 0).view(-1, 1)
        media = _SEVERAL if earlier else digest
        kv.transcript = kv.transcript._replace(media=media, shifts=shifts)

    def resume(self, kv: LocalCache) -> None:
        """Qwen keeps the shift of the positions on the model, for whichever cache it saw last."""
        transcript = kv.transcript
        if self._shifted is None or transcript.media is None:
            return
        if transcript.media:
            self._shifted.rope_deltas = transcript.shifts
        elif (stale := self._shifted.rope_deltas) is not None:
            self._shifted.rope_deltas = stale.new_zeros(kv.batch, 1)

    def start_afresh(self) -> None:
        """Makes the model work out the positions of a whole prompt."""
        if self._shifted is not None:
            self._shifted.rope_deltas = None
