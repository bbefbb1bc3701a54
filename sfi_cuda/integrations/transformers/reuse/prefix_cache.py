"""Keeps the rows of earlier `generate` calls, so that a later one starts from its best match."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sfi_cuda._core.layout import PAGE_SIZE, pages_for
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.transcript import UNKNOWN, Checkpoint, least_useful
from sfi_cuda.integrations.transformers.reuse import checkpoints as _checkpoints
from sfi_cuda.integrations.transformers.reuse.media import Media
from sfi_cuda.integrations.transformers.reuse.rewind import Prompt, rotates_alike, shared_width


class _Entry(NamedTuple):
    owner: LocalCache
    """One row without padding. The state of its other layers is its last checkpoint."""
    ids: Tensor
    """On the host."""


class Match(NamedTuple):
    owner: LocalCache
    state: Checkpoint
    common: int
    """The columns that were equal. `owner` has fewer if it had to go back to a checkpoint."""


class PrefixCache:
    """Entries share their pages with each other and with the calls that start from them."""

    def __init__(self, tokens: int, model_config: Any, media: Media) -> None:
        self._tokens, self._model_config, self._media = tokens, model_config, media
        self._entries: list[_Entry] = []
        """The least recently used comes first."""
        self._model: object = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PrefixCache, (self._tokens, self._model_config, self._media)

    def find(self, model: object, prompt: Prompt, most: int) -> Match | None:
        """`model` is equal to an earlier one only if it computes the same."""
        with self._lock:
            if model != self._model:
                self._model, self._entries = model, []
            on_host = prompt._replace(ids=prompt.ids.cpu(), mask=prompt.mask.cpu())
            reaches = [self._reach(entry, on_host, most) for entry in self._entries]
            best = max(range(len(reaches)), key=lambda i: reaches[i][0], default=None)
            if best is None or not reaches[best][2]:
                return None
            self._entries.append(entry := self._entries.pop(best))
            (width, state, common), rows = reaches[best], [0] * len(prompt.ids)
            owner = entry.owner.branch(rows, prompt.mask[:, :width])
        if not prompt.media:
            owner.transcript = owner.transcript._replace(media="", shifts=None)
        return Match(owner, state._replace(rows=state.rows * len(rows)), common)

    def keep(self, model: object, owner: LocalCache, layers: list[Any]) -> None:
        host, mask = _checkpoints.host_tensors(layers, owner.width), owner.mask
        with self._lock:
            for row in range(owner.batch) if model == self._model else ():
                if host and not mask[row].all():  # Its windows and states have seen the padding.
                    continue
                held = owner.transcript.take_rows([row]).checkpoints
                checkpoints = {width: _alone(x) for width, x in held.items()}
                if host:
                    checkpoints[owner.width] = _checkpoints.checkpoint_of(host, slice(row, row + 1))
                self._add(owner, row, int(mask[row].sum()), checkpoints)
            self._evict()
            for entry in self._entries:
                entry.owner.layers.shrink(2 * pages_for(self._tokens))
            self._evict()  # Those that have moved share no pages any more.

    def _evict(self) -> None:
        while self._entries and self._pages() > pages_for(self._tokens):
            del self._entries[0]

    def _reach(self, entry: _Entry, prompt: Prompt, common: int) -> tuple[int, Checkpoint, int]:
        """The width that all rows can start from, the state there, and the common width."""
        transcript, (ids, mask), nothing = entry.owner.transcript, prompt[:2], Checkpoint({}, [])
        for row, real in zip(ids, mask, strict=True):
            columns = real.nonzero()[:, 0]
            if (count := shared_width(entry.ids[None], row[None, real])) < len(columns):
                common = min(common, int(columns[count]))
        if prompt.media or transcript.media:
            places = self._media.places(ids)
            if prompt.media != transcript.media or places[:, common:].any():
                common = 0 if prompt.media or places.any() else common
        if not rotates_alike(self._model_config, len(entry.ids), int(mask.sum(1).max())):
            common = 0
        if not transcript.checkpoints:
            return common, nothing, common
        width, state = _checkpoints.nearest(transcript.checkpoints, common)
        if not mask.all() or (prompt.media and self._media.places(ids)[:, width:].any()):
            return 0, nothing, 0
        return width, state, common

    def _add(
        self, owner: LocalCache, row: int, length: int, checkpoints: dict[int, Checkpoint]
    ) -> None:
        """Of a row that is too large, it keeps the start."""
        room, page = pages_for(self._tokens), owner.layers.lease.page_bytes()
        length, is_hybrid = min(length, room * PAGE_SIZE), bool(checkpoints)
        checkpoints = {width: x for width, x in checkpoints.items() if width <= length}
        while checkpoints:
            length = max(checkpoints)
            if pages_for(length) + sum(x.nbytes for x in checkpoints.values()) / page <= room:
                break
            del checkpoints[least_useful(sorted(checkpoints))]
        if not length or (is_hybrid and not checkpoints):
            return
        new = owner.branch([row], owner.mask.new_ones(1, length))
        new.transcript = new.transcript._replace(checkpoints=checkpoints)
        ids = new.ids.cpu()
        if (ids == UNKNOWN).any():
            return
        kept = []
        for old in self._entries:
            is_covered = old.owner.transcript.media == new.transcript.media
            is_covered &= old.owner.transcript.checkpoints.keys() <= checkpoints.keys()
            if not (is_covered and shared_width(old.ids[None], ids) == len(old.ids)):
                kept.append(old)
        self._entries = [*kept, _Entry(new, ids[0])]

    def _pages(self) -> float:
        """What the entries take, with a checkpoint counted as the pages that would be as large."""
        tables: dict[int, list[Any]] = {}
        sizes: Counter[int] = Counter()
        for owner, _ in self._entries:
            lease = owner.layers.lease
            tables.setdefault(id(lease.layers), []).append(lease.table[0])
            for x in owner.transcript.checkpoints.values():
                sizes[id(x.tensors)] = x.nbytes
        page = self._entries[0].owner.layers.lease.page_bytes()
        return (
            sum(len(np.unique(np.concatenate(x))) for x in tables.values()) + sizes.total() / page
        )


def _alone(checkpoint: Checkpoint) -> Checkpoint:
    """It has one row, but its tensors may still hold the rest of a batch."""
    is_alone = all(len(x) == 1 for x in checkpoint.tensors.values())
    return checkpoint if is_alone else Checkpoint(checkpoint.by_row(), [0])
